"""The kinds of object that QuPath's releases write."""

import pytest

from histo_platform.annotations.tile_labels import read_outlines
from histo_platform_tests.annotations.drawings import feature, square, write_geojson

DRAWN = feature("benign", square(0, 0, 300), objectType="annotation")
SMALL = square(100, 100, 100)


def labels_in(tmp_path, *features):
    drawing = read_outlines(write_geojson(tmp_path / "a.geojson", *features))
    return [outline.label for outline in drawing.outlines]


@pytest.mark.parametrize(
    "made",
    [
        feature("tumour", SMALL, objectType="tile"),
        feature("tumour", SMALL, object_type="tma_core"),
        feature("tumour", SMALL) | {"id": "TMACoreObject"},
        feature("tumour", SMALL) | {"id": "PathTileObject"},
    ],
)
def test_what_qupath_made_does_not_overrule_what_was_drawn(tmp_path, made):
    assert labels_in(tmp_path, DRAWN, made) == ["benign"]


def test_annotations_nested_in_a_hierarchy_are_all_read(tmp_path):
    gland = feature("cancer", SMALL, childObjects=[feature("cell", SMALL, objectType="cell")])
    section = feature("benign", square(0, 0, 300), childObjects=[gland])
    properties = {"objectType": "root", "childObjects": [section]}
    root = {"type": "Feature", "geometry": {}, "properties": properties}
    assert labels_in(tmp_path, root) == ["benign", "cancer"]
