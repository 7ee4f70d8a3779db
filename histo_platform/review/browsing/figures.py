"""Save galleries, slide overlays and the map as image files."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from histo_platform.errors import SlideError, storage_error
from histo_platform.review.browsing.collection import EmbeddedFile
from histo_platform.review.browsing.galleries import Gallery
from histo_platform.review.browsing.overlays import Overlay
from histo_platform.review.browsing.pictures import area_pixels, tile_pixels
from histo_platform.review.browsing.tile_map import Point

_TILES_A_ROW = 8
_SLIDE_SIDE_PX = 2000
_DPI = 170
_NO_GROUP = "#cfd4da"


def save_gallery(gallery: Gallery, path: Path) -> list[str]:
    """Save a gallery as an image, and return the errors of tiles that could not be read."""
    rows = [
        (kind, tiles[start : start + _TILES_A_ROW])
        for kind, tiles in gallery.rows.items()
        for start in range(0, len(tiles), _TILES_A_ROW)
    ]
    figure, errors = Figure((1.5 * _TILES_A_ROW, 1.5 * max(1, len(rows))), layout="compressed"), []
    for row, (kind, tiles) in enumerate(rows):
        for column, shown in enumerate(tiles):
            axes = figure.add_subplot(len(rows), _TILES_A_ROW, row * _TILES_A_ROW + column + 1)
            axes.set(xticks=[], yticks=[], ylabel="" if column else kind, frame_on=False)
            try:
                axes.imshow(tile_pixels(shown.tile))
            except SlideError as error:
                errors.append(str(error))
    _save(figure, path)
    return list(dict.fromkeys(errors))


def save_slide(slide: EmbeddedFile, overlay: Overlay, path: Path) -> None:
    """Save a slide with its overlay and legend as an image."""
    area = slide.extent
    downsample = max(1, max(area) / _SLIDE_SIDE_PX)
    picture = Image.fromarray(area_pixels(slide, area, downsample))
    picture.paste(drawn := Image.fromarray(overlay.draw(area, downsample)), mask=drawn)
    # Drawn at its own size: Matplotlib takes seconds to resample it.
    figure = Figure((picture.width / _DPI, picture.height / _DPI), _DPI)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(picture, interpolation="none")
    _add_legend(axes, overlay.colours)
    _save(figure, path)


def save_map(
    points: list[Point], groups: list[str | None], colours: dict[str, str], path: Path
) -> None:
    """Save the map as a scatter plot, coloured by each point's group."""
    figure = Figure((8, 8))
    axes = figure.add_subplot(aspect="equal")
    places = np.array([(point.x, point.y) for point in points])
    fills = np.array([colours.get(group or "", _NO_GROUP) for group in groups])
    order = np.argsort(fills != _NO_GROUP, kind="stable")
    axes.scatter(places[order, 0], places[order, 1], c=fills[order], s=6, linewidths=0)
    _add_legend(axes, colours)
    _save(figure, path)


def _add_legend(axes: Axes, colours: dict[str, str]) -> None:
    axes.set_axis_off()
    if colours:
        patches = [Patch(color=colour) for colour in colours.values()]
        columns = 1 + (len(colours) - 1) // 32
        legend = axes.legend(
            patches, ["name"] * len(patches), loc=(1.02, 0), ncols=columns, frameon=False
        )
        # Set afterwards, since Matplotlib would hide `_a` and read `$a$` as a formula.
        for text, name in zip(legend.get_texts(), colours, strict=True):
            text.set(text=name, parse_math=False)


def _save(figure: Figure, path: Path) -> None:
    with storage_error(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Tissue hardly compresses, however long it is tried.
        quick: Any = {"pil_kwargs": {"compress_level": 1}} if path.suffix.lower() == ".png" else {}
        figure.savefig(path, dpi=_DPI, bbox_inches="tight", **quick)
