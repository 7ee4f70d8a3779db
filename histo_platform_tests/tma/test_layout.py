import re
import tomllib
from dataclasses import replace

import numpy as np
import pytest

from histo_platform.errors import SheetError
from histo_platform.settings.tiles import TileSettings
from histo_platform.settings.tma import TmaSettings
from histo_platform.slides.grid import plan_tiles
from histo_platform.slides.opening import open_slide
from histo_platform.tma.cores import Cores, core_of_tiles
from histo_platform.tma.layout import credit_cores
from histo_platform_tests.tma.arrays import (
    ORIENTATIONS,
    as_list,
    block,
    cores_in,
    cut,
    with_headers,
    with_marker,
    write_sheet,
    write_tma_cohort,
)

UPRIGHT = {"first_corner": "top-left", "rows_run": "across"}


@pytest.fixture
def credit(tmp_path):
    def credit(cells, section, shape=with_headers, cores=None, **stated):
        write_sheet(tmp_path / "layout.csv", shape(cells))
        settings = TmaSettings.model_validate({"slides": {"a.svs": stated}})
        cores = section.cores() if cores is None else cores
        return credit_cores(cores, "a.svs", tmp_path, settings, ["a.svs"])

    return credit


def patients(credits):
    return credits["patient_id"].to_list()


def row(index, columns=20):
    return [(index, column) for column in range(columns)]


@pytest.mark.parametrize("shape", [with_headers, as_list])
@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_a_marker_settles_any_orientation(credit, orientation, shape):
    cells = with_marker(block(3, 3, (2, 2), replicates=2))
    section = cut(cells, orientation, lost=[(1, 2), (6, 7)], gap=0.6, tilt_degrees=8, warp=0.2)
    credits = credit(cells, section, shape)
    assert patients(credits) == section.patients
    assert credits["kind"].to_list() == ["control"] + ["patient"] * 34
    assert credits["sector"].n_unique() == 4


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_a_symmetric_array_needs_its_orientation_stated(credit, orientation):
    cells = block(5, 5)
    section = cut(cells, orientation, lost=[(0, 1)])
    with pytest.raises(SheetError, match=r'a.svs.*8 orientations.*tma.slides."a.svs"'):
        credit(cells, section)
    corner, direction = orientation
    credits = credit(cells, section, first_corner=corner, rows_run=direction)
    assert patients(credits) == section.patients


def test_a_lost_marker_or_a_loss_that_mirrors_the_blanks_is_ambiguous(credit):
    marked, notched = with_marker(block(4, 6)), block(4, 6)
    notched[0, :2] = ""
    assert patients(credit(notched, cut(notched))) == cut(notched).patients
    for cells, lost in ((marked, [(0, 0)]), (notched, [(3, 4), (3, 5)])):
        with pytest.raises(SheetError, match="orientation is ambiguous"):
            credit(cells, cut(cells, lost=lost))


def test_one_blank_corner_does_not_settle_the_orientation(credit):
    cells = block(6, 8)
    cells[0, 0] = ""
    section = cut(cells, ("bottom-right", "down"), lost=[(2, 2)])
    stated = {"first_corner": "bottom-right", "rows_run": "down"}
    assert patients(credit(cells, section, **stated)) == section.patients
    # The blank really holds a marker, and the opposite corner has fallen off.
    section = cut(block(6, 8), lost=[(5, 7)])
    with pytest.raises(SheetError, match="orientation is ambiguous"):
        credit(cells, section)


def test_a_lost_inner_row_and_column_shift_nobody_once_confirmed(credit):
    cells = with_marker(block(6, 8))
    section = cut(cells, ("top-right", "down"), lost=row(2) + [(i, 4) for i in range(6)])
    with pytest.raises(SheetError, match="An empty line") as refusal:
        credit(cells, section)
    offer = re.search(r"(missing_rows = .*) and (.*)\.$", str(refusal.value)).groups()
    assert patients(credit(cells, section, **tomllib.loads("\n".join(offer)))) == section.patients


def test_a_gap_that_the_sheet_omits_is_not_taken_for_a_lost_row(credit):
    cells = block(3, 7, (2, 1))
    section = cut(cells, lost=row(6))
    with pytest.raises(SheetError, match="If it is a gap between sectors"):
        credit(np.delete(cells, 3, axis=0), section, **UPRIGHT)
    assert patients(credit(cells, section, **UPRIGHT)) == section.patients


def test_a_lost_edge_row_is_placed_by_a_marker_or_by_sectors(credit):
    for cells, lost in ((with_marker(block(5, 7)), row(4)), (block(3, 7, (2, 1)), row(0))):
        section = cut(cells, lost=lost)
        assert patients(credit(cells, section, **UPRIGHT)) == section.patients


@pytest.mark.parametrize(("lost", "choice"), [(row(0), "A"), (row(5), "F"), (row(5, 7), None)])
def test_otherwise_the_message_offers_the_setting_that_places_it(credit, lost, choice):
    cells = block(6, 8)
    section = cut(cells, lost=lost)
    with pytest.raises(SheetError, match="position is ambiguous") as refusal:
        credit(cells, section, **UPRIGHT)
    offers = re.findall(r"(missing_rows = \[.*?\]) and (.*?\])", str(refusal.value))
    stated = {"missing_rows": [choice] if choice else [], "missing_columns": []}
    assert stated in [tomllib.loads("\n".join(offer)) for offer in offers]
    assert patients(credit(cells, section, **UPRIGHT, **stated)) == section.patients


def test_an_unlisted_marker_does_not_stand_in_for_a_lost_edge_row(credit):
    cells = block(6, 8)
    with pytest.raises(SheetError, match="position is ambiguous"):
        credit(cells, cut(cells, lost=row(5), extra=[(-1, 0)]), **UPRIGHT)


def test_unlisted_markers_on_or_off_the_grid_are_nobodys(credit):
    cells = block(6, 8)
    section = cut(cells, extra=[(0, -2), (2.5, -1.5)])
    credits = credit(cells, section, **UPRIGHT)
    assert patients(credits) == section.patients
    assert credits.row(-1) == (49, None, None, None, None, None, "unlisted")


def test_cores_off_the_grid_may_be_the_row_that_seems_lost(credit):
    cells = block(6, 8)
    section = cut(cells, lost=row(2), extra=[(0.5, -2), (4.5, -2)])
    with pytest.raises(SheetError, match=r"2 of them off the grid.*state missing_rows"):
        credit(cells, section, **UPRIGHT)
    assert patients(credit(cells, section, **UPRIGHT, missing_rows=["C"])) == section.patients


def test_a_scrap_keeps_its_position_but_has_no_patient_and_no_say(credit):
    cells = with_marker(block(4, 6))
    section = cut(cells)
    tissue = np.ones(25)
    tissue[1] = 0.2
    credits = credit(cells, section, cores=replace(section.cores(), tissue=tissue))
    assert credits.select("position", "patient_id", "kind").row(1) == ("A2", None, "scrap")
    with pytest.raises(SheetError, match="orientation is ambiguous"):
        credit(cells, section, cores=replace(section.cores(), tissue=np.roll(tissue, -1)))


def test_a_complete_array_is_placed_though_its_sheet_leaves_out_the_gaps(credit):
    section = cut(block(3, 4, (2, 2)))
    assert patients(credit(block(6, 8), section, **UPRIGHT)) == section.patients


def test_a_stated_orientation_that_the_marker_contradicts_is_refused(credit):
    cells = with_marker(block(4, 6))
    with pytest.raises(SheetError, match='better with first_corner = "bottom-right"'):
        credit(cells, cut(cells, ("bottom-right", "across")), **UPRIGHT)


def test_a_core_where_the_sheet_is_blank_is_named(credit):
    cells = with_marker(block(5, 6))
    section = cut(cells)
    cells[2, 3] = ""
    with pytest.raises(SheetError, match=r"disagree.*none is expected: C4\."):
        credit(cells, section)


@pytest.mark.parametrize("shape", [(4, 6), (5, 5), (3, 3), (12, 12)])
def test_a_sheet_of_another_size_is_refused_with_both_sizes(credit, shape):
    sizes = f"31 cores in 5 rows and 7 columns.*in {shape[0]} rows and {shape[1] + 1} columns"
    with pytest.raises(SheetError, match=sizes):
        credit(with_marker(block(*shape)), cut(with_marker(block(5, 6))), **UPRIGHT)


@pytest.mark.parametrize("count", [0, 1, 3, 40, 900])
def test_scattered_tissue_is_no_array(credit, count):
    x, y = np.random.default_rng(count).uniform(0, 1e4, (2, count))
    with pytest.raises(SheetError, match="disagree"):
        credit(block(5, 8), None, cores=Cores(x, y, np.full(count, 300), np.ones(count)))


def test_corners_mean_nothing_on_a_diagonal_array(credit):
    with pytest.raises(SheetError, match="tilted by 40 degrees"):
        credit(block(4, 6), cut(block(4, 6), tilt_degrees=40), **UPRIGHT)


@pytest.mark.parametrize(
    ("stated", "message"),
    [(["Z"], "missing_rows names 'Z'"), ([], "More is lost"), (["a"], "gaps differ")],
)
def test_wrongly_stated_losses_are_refused(credit, stated, message):
    cells = block(5, 6)
    with pytest.raises(SheetError, match=message):
        credit(cells, cut(cells, lost=row(2)), **UPRIGHT, missing_rows=stated)


def test_a_slides_settings_override_the_cohorts_and_must_name_a_real_slide(tmp_path):
    cells = block(4, 6)
    write_sheet(tmp_path / "layout.csv", cells)
    section = cut(cells, ("bottom-right", "across"))
    own = {"slides": {"a.svs": {"first_corner": "bottom-right"}}}
    settings = TmaSettings.model_validate(UPRIGHT | own)
    credits = credit_cores(section.cores(), "a.svs", tmp_path, settings, ["a.svs"])
    assert patients(credits) == section.patients
    with pytest.raises(SheetError, match=r"name a slide 'a.svs' that the cohort does not have"):
        credit_cores(section.cores(), "x/a.svs", tmp_path, settings, ["x/a.svs"])


def test_tiles_of_slide_files_reach_the_patient_whose_tissue_they_show(tmp_path):
    sections = write_tma_cohort(tmp_path)
    for file, section in sections.items():
        with open_slide(tmp_path / "slides" / file) as slide:
            tiles = plan_tiles(slide, TileSettings(size=64))
        cores = cores_in(tiles.overview, tiles.overview_downsample)
        credited = patients(credit_cores(cores, file, tmp_path, TmaSettings(), list(sections)))
        core = core_of_tiles(cores, tiles.x, tiles.y, tiles.size)
        assert core.min() >= 0
        assert [credited[i] for i in core] == section.patients_at(tiles.x + 32, tiles.y + 32, 320)
        assert len(set(credited) - {None}) == 6
