"""`[survival]`: the Cox models and how they are compared."""

from pydantic import Field

from histo_platform.settings.section import Section


class SurvivalSettings(Section):
    clusters: int = Field(6, ge=1)
    """How many cluster fractions join the clinical baseline."""
    splits: int = Field(1000, ge=1, le=100_000)
    """Number of stratified training and test splits."""
    horizon_years: float = Field(15, gt=0)
    """Time at which risk, net benefit and calibration are judged."""
