"""Whether a slide that could be read is also fit to use."""

from histo_platform.settings.tiles import TileSettings
from histo_platform.store.records import SlideResult

LEAST_TISSUE_MM2 = 0.25
MOST_BLURRED_SHARE = 0.2


def tissue_mm2(result: SlideResult, settings: TileSettings) -> float:
    """Area of the kept tiles, with their overlap counted once."""
    step_mm = settings.size * (1 - settings.overlap) * settings.mpp / 1000
    return result.n_tiles * step_mm**2


def quality_warnings(result: SlideResult, settings: TileSettings) -> list[str]:
    warnings = []
    if (area := tissue_mm2(result, settings)) < LEAST_TISSUE_MM2:
        warnings.append(f"Little tissue: {area:.2f} mm² in {result.n_tiles} tiles.")
    blurred = result.dropped.get("blur", 0)
    if blurred > MOST_BLURRED_SHARE * (blurred + result.n_tiles):
        share = blurred / (blurred + result.n_tiles)
        warnings.append(f"Much blur: {share:.0%} of its tiles were dropped. Scan it again.")
    return warnings
