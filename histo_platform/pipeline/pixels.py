"""Reading squares of a study's slide at the size that the encoder takes."""

import numpy as np

from histo_platform.errors import SlideError
from histo_platform.pipeline.plan import Plan
from histo_platform.pipeline.planned_slide import PlannedSlide
from histo_platform.slides.opening import open_slide
from histo_platform.slides.slide import Slide


def open_planned(plan: Plan, slide: PlannedSlide) -> Slide:
    """Raises SlideError also for trouble that may pass, since the user is there to try again."""
    study = plan.study
    if not slide.found or slide.found.unsupported:
        raise SlideError(
            (slide.found and slide.found.unsupported)
            or f"Its pixels are needed, but it is not in {study.slides_folder(slide.cohort)}."
        )
    try:
        return open_slide(
            study.slides_folder(slide.cohort) / slide.file,
            mpp=slide.result.mpp if slide.result else slide.recipes[-1].mpp,
            fallback_mpp=study.settings.cohort(slide.cohort).mpp,
            srgb=study.settings.tiles.srgb,
        )
    except OSError as error:
        raise SlideError(
            f"It cannot be read ({error.strerror}). Check its share and permissions."
        ) from None


def read_square(slide: Slide, x: int, y: int, size: int, side_px: int) -> np.ndarray:
    """uint8 (side_px, side_px, 3), from a square given in level-0 pixels."""
    return slide.read(x, y, size, size, size / side_px)
