import numpy as np
import pytest
from PIL import Image

from histo_platform.tma.grid import fit_grid
from histo_platform_tests.shared_data import shared
from histo_platform_tests.tma.arrays import block, cores_in, cut


@pytest.mark.parametrize(
    "strain", [{"tilt_degrees": -35}, {"stretch": 1.4}, {"shear": 0.15}, {"warp": 0.6}]
)
def test_rows_and_columns_survive_a_strained_section(strain):
    grid = fit_grid(cut(block(9, 12), jitter=0.03, **strain).cores())
    rows, columns = np.divmod(np.arange(108), 12)
    assert grid.rows.of_core.tolist() == rows.tolist()
    assert grid.columns.of_core.tolist() == columns.tolist()


def test_gaps_and_lost_rows_keep_their_width():
    lost = [(1, column) for column in range(7)]
    grid = fit_grid(cut(block(3, 3, (1, 2)), lost=lost, gap=0.5, tilt_degrees=10).cores())
    assert np.diff(grid.rows.places) == pytest.approx([2], abs=0.05)
    assert np.diff(grid.columns.places) == pytest.approx([1, 1, 1.5, 1, 1], abs=0.05)


def test_a_core_between_two_rows_is_off_the_grid():
    grid = fit_grid(cut(block(4, 5), extra=[(1.5, -1.5)]).cores())
    assert grid.on_grid.tolist() == [True] * 20 + [False]
    assert (len(grid.rows), len(grid.columns)) == (4, 5)


def test_two_cores_in_one_place_are_both_off_the_grid():
    grid = fit_grid(cut(block(4, 5), extra=[(0.2, 0.2)]).cores())
    assert np.flatnonzero(~grid.on_grid).tolist() == [0, 20]


def test_a_real_array_has_six_sectors_and_a_column_of_markers():
    grid = fit_grid(cores_in(np.array(Image.open(shared("data/images/tma_spots.jpeg")))))
    assert np.bincount(grid.rows.of_core).tolist() == [9, 8, 9, 9, 8, 8, 8, 7, 4, 8, 8, 8]
    assert np.bincount(grid.columns.of_core).tolist() == [4, 12, 12, 12, 12, 11, 10, 11, 10]
    assert np.flatnonzero(np.diff(grid.rows.places) > 1.5).tolist() == [3, 7]
    assert np.flatnonzero(np.diff(grid.columns.places) > 1.5).tolist() == [0, 4]
