import pytest

from histo_platform_tests.tma.simulation import FALSE_SHEETS, TRUE_SHEETS, tally

ALL_SHEETS = TRUE_SHEETS | FALSE_SHEETS
ORDINARY = {
    "asymmetric",
    "symmetric, orientation stated",
    "inner line lost, that stated too",
    "edge line lost, that stated too",
    "unlisted markers, orientation stated",
}


@pytest.mark.parametrize("name", ALL_SHEETS)
def test_no_random_array_is_mapped_wrong_and_ordinary_ones_go_through(name):
    counts = tally(range(25), **ALL_SHEETS[name])
    counts += tally(range(25, 30), pixels=True, **ALL_SHEETS[name])
    assert counts["wrong"] == 0
    if name in ORDINARY:
        assert counts["right"] >= 26
        assert counts["credited"] >= 0.99 * counts["present"]


def test_the_simulation_notices_a_wrong_mapping(monkeypatch):
    monkeypatch.setattr("histo_platform.tma.layout.rivals", lambda *_: [])
    assert tally(range(10), **TRUE_SHEETS["symmetric, nothing stated"])["wrong"] >= 5
