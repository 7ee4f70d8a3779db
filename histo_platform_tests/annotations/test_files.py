from histo_platform.annotations.files import NO_SLIDE, annotation_files


def matched(folder, slides, names):
    for name in names:
        path = folder / "annotations" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    stems = [(file, file.rpartition("/")[2].rpartition(".")[0]) for file in slides]
    return {
        path.relative_to(folder / "annotations").as_posix(): slide
        for slide, paths in annotation_files(folder, stems).items()
        for path in paths
    }


def test_files_mirror_the_slides_paths(tmp_path):
    expected = {
        "a/HE.geojson": "a/HE.svs",
        "b/HE.XML": "b/HE.svs",
        "c_mask.tiff": "c.tiff",
        "d.ndpi.json": "d.ndpi",
        "e.v2.geojson": "deep/e.v2.svs",
    }
    assert matched(tmp_path, expected.values(), expected) == expected


def test_a_file_that_could_be_two_slides_or_none_is_nobodys(tmp_path):
    names = ["HE.geojson", "other/c.xml", "c.qpdata"]
    found = matched(tmp_path, ["a/HE.svs", "b/HE.svs", "c.svs"], [*names, "._c.xml"])
    assert found == dict.fromkeys(names, NO_SLIDE)
