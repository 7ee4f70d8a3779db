import shutil

import numpy as np
import pytest

from histo_platform.errors import SettingsError, SheetError
from histo_platform.training.classifiers.labelled_files import read_labelled_files
from histo_platform.training.classifiers.labelled_set import find_classes, refuse_overlap
from histo_platform.training.classifiers.windows import cover, window_um
from histo_platform_tests.training.labelled_images import write_image, write_set


def table(folder, *lines):
    for seed, line in enumerate(lines[1:]):
        write_image(folder / line.split(",")[0], seed)
    (folder / "set.csv").write_text("\n".join(lines))
    return folder / "set.csv"


def test_a_table_and_its_class_folders_give_the_same_set(tmp_path):
    listed, found = (read_labelled_files(path) for path in (write_set(tmp_path), tmp_path))
    by_image = [
        sorted(zip(s.identities["image"], s.labels, np.bincount(s.groups)[s.groups], strict=True))
        for s in (listed, found)
    ]
    assert by_image[0] == by_image[1]
    assert len(set(found.groups)) == 10


def test_a_table_as_a_spreadsheet_saves_it_reads_the_same(tmp_path):
    clean = write_set(tmp_path, mpp=0.5)
    text = clean.read_text().replace(",", ";").replace("0.5", "0,5").replace("/", "\\")
    (tmp_path / "saved.csv").write_text(
        "\ufeffMy tiles;;;;\n\n" + text.replace("path;label", "Path;LABEL")
    )
    first, second = read_labelled_files(clean), read_labelled_files(tmp_path / "saved.csv")
    assert (first.groups == second.groups).all() and (first.mpp == second.mpp).all()


@pytest.mark.parametrize(
    "files, n_groups",
    [
        (["a/s1/0.jpg", "a/s1/1.jpg", "b/s1/0.jpg", "b/s2/0.jpg"], 2),
        (["a/P1_x0_y9.jpg", "a/P1_x9_y9.jpg", "b/P2_x0_y0.jpg", "b/P1_x5_y5.jpg"], 2),
        (["a/case_1_0.jpg", "a/case_1_1.jpg", "b/case_2_0.jpg", "b/case_3_0.jpg"], 3),
        (["a/12_0.jpg", "a/12_1.jpg", "b/13_0.jpg", "b/13_1.jpg"], 2),
        (["a/a_1_0.jpg", "a/a_1_1.jpg", "b/b_1_0.jpg", "b/b_2_0.jpg"], 3),
        (["a/tile_1.jpg", "a/tile_2.jpg", "b/tile_1.jpg", "b/tile_2.jpg"], 4),
        (["a/a_1.jpg", "a/a_2.jpg", "b/b_1.jpg", "b/b_2.jpg"], 4),
        (["a/s_1_0_0.jpg", "a/s_1_9_0.jpg", "b/s_2_0_0.jpg", "b/s_2_0_9.jpg"], 2),
        (["a/x0_y0.jpg", "a/x0_y9.jpg", "b/x9_y0.jpg", "b/x9_y9.jpg"], 4),
        (["a/0.jpg", "a/1.jpg", "b/0.jpg", "b/1.jpg"], 4),
    ],
)
def test_slides_are_told_from_subfolders_or_names_where_those_say_anything(
    tmp_path, files, n_groups
):
    for seed, file in enumerate(files):
        write_image(tmp_path / file, seed)
    (tmp_path / "a/._junk.jpg").write_bytes(b"junk")
    found = read_labelled_files(tmp_path)
    assert (len(set(found.groups)), list(found.failures)) == (n_groups, [])


def test_patients_and_copies_stay_together_whatever_group_is_asked_for(tmp_path):
    path = table(
        tmp_path,
        "path,label,block,Patient ID",
        *(f"{n}.jpg,a,b{n},{p}" for n, p in enumerate(["007", "007", "7", "8", "9"])),
    )
    shutil.copy(tmp_path / "3.jpg", tmp_path / "4.jpg")
    assert read_labelled_files(path, "block").groups.tolist() == [0, 0, 1, 2, 2]


def test_unreadable_images_are_named_and_the_rest_are_kept(tmp_path):
    path = write_set(tmp_path)
    (tmp_path / "benign/scan0x_0.jpg").unlink()
    cut = tmp_path / "cancer/scan1x_2.jpg"
    cut.write_bytes(cut.read_bytes()[:900])
    found = read_labelled_files(path)
    assert len(found) == len(found.groups) == 48
    assert (
        "scan0x_0.jpg: There is no such file" in found.failures[0] and cut.name in found.failures[1]
    )


@pytest.mark.parametrize(
    "lines, message",
    [
        (["path,label", "a.jpg,x", "b.jpg,"], "row 3: it has no label"),
        (["path,label,slide_id", "a.jpg,x,s", "b.jpg,y,NA"], "row 3: it has no slide_id"),
        (["path,label,mpp", "a.jpg,x,20x"], "row 2: mpp is '20x'"),
        (["path,class", "a.jpg,x"], "no column 'label'"),
    ],
)
def test_a_faulty_table_is_refused_by_row(tmp_path, lines, message):
    with pytest.raises(SheetError, match=message):
        read_labelled_files(table(tmp_path, *lines))


def test_classes_ignore_case_keep_signs_and_fold_around_the_negative(tmp_path):
    labels = ["Normal", "normal", "ER+", "ER-", "er+"]
    found = read_labelled_files(
        table(tmp_path, "path,label", *(f"{n}.jpg,{x}" for n, x in enumerate(labels)))
    )
    assert find_classes(found).numbers(found).tolist() == [0, 0, 1, 2, 1]
    assert find_classes(found, ["NORMAL"]).numbers(found).tolist() == [0, 0, 1, 1, 1]
    with pytest.raises(SettingsError, match="--negative benign: no set has that label"):
        find_classes(found, ["benign"])


def test_a_test_set_that_shares_a_slide_or_an_image_is_refused(tmp_path):
    train = read_labelled_files(write_set(tmp_path / "train", range(4)))
    refuse_overlap(train, read_labelled_files(write_set(tmp_path / "apart", range(4, 8))))
    path = write_set(tmp_path / "test", range(3, 6))
    with pytest.raises(SettingsError, match="the slide 's3'"):
        refuse_overlap(train, read_labelled_files(path))
    path.write_text(path.read_text().replace(",s3,", ",other,"))
    with pytest.raises(SettingsError, match="the same images"):
        refuse_overlap(train, read_labelled_files(path))


def test_a_test_set_of_another_scale_is_shown_at_the_training_scale(tmp_path):
    side_um = window_um(read_labelled_files(write_set(tmp_path / "a", [0], mpp=1)))

    def boxes(side, mpp):
        path = write_set(tmp_path / f"{side}-{mpp}", [0], tiles=1, side=side, mpp=mpp)
        return cover(read_labelled_files(path), side_um).boxes.tolist()

    assert boxes(128, 0.5) == boxes(128, 0.53) == boxes(128, None) == [[0, 0, 128, 128]]
    assert boxes(96, 1) == [[0, 0, 64, 64], [32, 0, 96, 64], [0, 32, 64, 96], [32, 32, 96, 96]]
    with pytest.raises(SettingsError, match="only 32 um across, but the classifier sees 64"):
        boxes(64, 0.5)


def test_a_large_region_is_scored_as_the_mean_of_its_windows(tmp_path):
    windows = cover(read_labelled_files(write_set(tmp_path, [0], tiles=2, side=1500)), None)
    assert len(windows) == 50 and windows.boxes[24].tolist() == [1200, 1200, 1500, 1500]
    assert windows.pool(np.arange(50.0)[:, None]).tolist() == [[12], [37]]
