"""The XML of ASAP and of Aperio ImageScope."""

import re
from collections.abc import Iterable
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from histo_platform.annotations.outlines import Drawing, Outline, polygon, tidy
from histo_platform.errors import HistoError

_ASAP_AREAS = ("polygon", "rectangle", "spline")
_FREEHAND, _RECTANGLE, _ELLIPSE = "0", "1", "2"


def read_xml(content: bytes) -> Drawing:
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise HistoError(f"It is not valid XML ({error}). Save the annotations again.") from None
    readers = {"ASAP_Annotations": _asap, "Annotations": _imagescope}
    if root.tag not in readers:
        raise HistoError("It is the XML of neither ASAP nor ImageScope. Export it as GeoJSON.")
    try:
        drawn = readers[root.tag](root)
    except (KeyError, ValueError, shapely.GEOSException):
        raise HistoError("One of its points has no sound X and Y. Save the file again.") from None
    outlines = [outline for outline in drawn if not outline.shape.is_empty]
    return Drawing(outlines, len(drawn) - len(outlines))


def _asap(root: Element) -> list[Outline]:
    annotations = list(root.iter("Annotation"))
    groups = [tidy(annotation.get("PartOfGroup")) for annotation in annotations]
    labels = [None if group == "None" else group for group in groups]
    if not any(labels):
        labels = [tidy(re.sub(r"^(Annotation |_)\d+$", "", a.get("Name", ""))) for a in annotations]
    outlines = []
    for annotation, label in zip(annotations, labels, strict=True):
        points = sorted(annotation.iter("Coordinate"), key=lambda point: int(point.get("Order", 0)))
        is_area = annotation.get("Type", "polygon").lower() in _ASAP_AREAS
        outlines.append(Outline(label, polygon(_coordinates(points if is_area else []))))
    return outlines


def _imagescope(root: Element) -> list[Outline]:
    drawn = []
    for layer in root.iter("Annotation"):
        regions = [(region, _region_shape(region)) for region in layer.iter("Region")]
        holes = shapely.STRtree([s for region, s in regions if region.get("NegativeROA") == "1"])
        attributes = (tidy(a.get("Name")) for a in layer.iterfind("Attributes/Attribute"))
        attribute = next((name for name in attributes if name != "Description"), None)
        for region, shape in regions:
            if region.get("NegativeROA") != "1":
                # An island drawn inside a hole stays.
                touching = holes.geometries[holes.query(shape)]
                cut = shapely.union_all([hole for hole in touching if not hole.covers(shape)])
                label = tidy(layer.get("Name")) or tidy(region.get("Text")) or attribute
                drawn.append((label, _colour(layer), shape.difference(cut)))
    # Where nothing is named, people tell the layers apart by their colours.
    by_name = any(label for label, _, shape in drawn if not shape.is_empty)
    return [Outline(label if by_name else colour, shape) for label, colour, shape in drawn]


def _colour(layer: Element) -> str | None:
    """As #rrggbb. Windows keeps red in the lowest byte."""
    number = layer.get("LineColor", "")
    return (
        f"#{(int(number) & 0xFFFFFF).to_bytes(3, 'little').hex()}" if number.isdecimal() else None
    )


def _region_shape(region: Element) -> shapely.Geometry:
    points, kind = _coordinates(region.iter("Vertex")), region.get("Type", _FREEHAND)
    if kind in (_RECTANGLE, _ELLIPSE) and len(points) == 2:  # opposite corners
        if kind == _RECTANGLE:
            return polygon(shapely.box(*points.ravel()).exterior.coords)
        angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        return polygon(points.mean(axis=0) + circle * (points[1] - points[0]) / 2)
    return polygon(points) if kind in (_FREEHAND, _RECTANGLE, _ELLIPSE) else polygon()


def _coordinates(points: Iterable[Element]) -> np.ndarray:
    """(n, 2). A computer set to a language with decimal commas writes them here too."""
    numbers = [float(point.attrib[axis].replace(",", ".")) for point in points for axis in "XY"]
    return np.reshape(numbers, (-1, 2))
