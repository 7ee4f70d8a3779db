"""Cox models, and honest tests of whether histology adds anything to a clinical baseline."""

from histo_platform.survival.cox import CoxFit, fit_cox
from histo_platform.survival.discrimination import concordance

__all__ = ["CoxFit", "concordance", "fit_cox"]
