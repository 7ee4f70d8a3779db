import pytest
from pydantic import ValidationError

from histo_platform.errors import SheetError
from histo_platform.settings.clinical import ClinicalSettings


def values(clinical, name):
    return [clinical.variables[name].get(patient) for patient in clinical.patient_ids]


@pytest.mark.parametrize(
    "events",
    [
        ["1", "0", ""],
        ["1.0", "0,0", "NA"],
        ["Yes", "no", "unknown"],
        ["TRUE", "FALSE", "?"],
        ["1:Recurred/Progressed", "0:DiseaseFree", "[Not Available]"],
    ],
)
def test_plain_events_need_no_mapping(read, events):
    assert values(read(time_years=[1, 2, 3], event=events), "event") == [1, 0, None]


@pytest.mark.parametrize("events", [[1, 2, 1], [0, 1, 2], [0, 1, -1], ["no", "yes", "Dead"]])
def test_other_events_are_refused_and_the_mapping_is_shown(read, events):
    with pytest.raises(SheetError, match=r"clinical.csv, row \d, column 'event'.*event_values"):
        read(time_years=[1, 2, 3], event=events)


def test_a_mapping_replaces_the_plain_meaning(read):
    table = {"time_years": [1, 2], "event": [1, 2]}
    both = {"event_values": [2], "censored_values": ["1"]}
    assert values(read(both, **table), "event") == [0, 1]
    with pytest.raises(SheetError, match="'1' does not say"):
        read({"event_values": [2]}, **table)
    with pytest.raises(SheetError, match="under both"):
        read({"event_values": [2], "censored_values": ["2"]}, **table)


def test_a_mapping_of_words_also_fits_cbioportals_coded_form(read):
    settings = {"event_values": ["Recurred/Progressed"], "censored_values": ["disease free"]}
    clinical = read(settings, time_years=[1, 2], event=["1:Recurred/Progressed", "0:DiseaseFree"])
    assert values(clinical, "event") == [1, 0]


def test_other_causes_of_death_are_competing_events(read):
    clinical = read({"competing_values": [2]}, time_years=[1, 2, 3], event=[0, 1, 2])
    assert values(clinical, "event") == [0, 1, 0]
    assert values(clinical, "competing_event") == [0, 0, 1]


def test_times_become_years(read):
    assert values(read(**{"Time (Months)": ["18,0"], "event": [1]}), "time_years") == [1.5]
    assert values(read(time_days=["730.5"], event=[1]), "time_years") == [2]
    assert values(read(time_years=["1,125"], event=[1]), "time_years") == [1.125]
    assert values(read({"time": "fu", "time_unit": "months"}, fu=[6], event=[1]), "time_years") == [
        0.5
    ]
    assert values(read({"time_months": "fu"}, fu=[6], event=[1]), "time_years") == [0.5]


def test_a_time_needs_its_unit(read):
    with pytest.raises(ValidationError, match="time_unit"):
        ClinicalSettings(time="follow_up")
    with pytest.raises(SheetError, match="time with a unit"):
        read(time=[3], event=[1])


@pytest.mark.parametrize(
    ("settings", "columns", "message"),
    [
        ({}, {"time_years": [1, -1]}, "row 3, column 'time_years'.*negative"),
        ({}, {"time_years": [1, 180]}, "row 3.*180 years.*really in years"),
        ({}, {"time_years": [1, ">5"]}, "row 3.*not a number"),
        ({}, {"time_days": [900, "1,234"]}, "row 3.*thousands"),
        ({}, {"time_days": [900, "1.234"]}, "row 3.*thousands"),
        ({}, {"time_days": [1, 2], "time_years": [1, 2]}, "Choose one"),
        ({"time": "OS_MONTHS", "time_unit": "days"}, {"OS_MONTHS": [1, 2]}, "named for months"),
        ({"time": "OS_MONTH", "time_unit": "months"}, {"OS_MONTHS": [1, 2]}, "nearest: 'OS_MONTHS"),
    ],
)
def test_a_doubtful_time_is_refused(read, settings, columns, message):
    with pytest.raises(SheetError, match=message):
        read(settings, event=[1, 0], **columns)


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("2001-02-03", "2002-02-23 00:00:00"),
        ("3.2.2001", "23.2.2002"),
        ("02/03/2001", "02/23/2002"),
        ("2/3/01", "2/23/02"),
        ("3-Feb-01", "February 23, 2002"),
        ("20010203", "23FEB2002"),
    ],
)
def test_follow_up_may_be_two_dates(read, start, end):
    clinical = read(start_date=[start, start], end_date=[end, "NA"], event=[1, 0])
    assert values(clinical, "time_years") == [385 / 365.25, None]


def test_the_order_of_day_and_month_is_never_guessed(read):
    table = {"surgery": ["01/02/2001"], "last": ["01/03/2001"], "event": [1]}
    settings = {"start_date": "surgery", "end_date": "last"}
    with pytest.raises(SheetError, match=r"row 2, column 'surgery'.*date_order"):
        read(settings, **table)
    for order, days in (("dmy", 28), ("mdy", 1)):
        clinical = read(settings | {"date_order": order}, **table)
        assert values(clinical, "time_years") == [days / 365.25]


@pytest.mark.parametrize(
    ("end", "message"),
    [("02/23/2002", "not a date"), ("37000", "not a date"), ("1999-01-01", "negative")],
)
def test_dates_that_do_not_fit_are_refused(read, end, message):
    with pytest.raises(SheetError, match=message):
        read(start_date=["23/02/2001"], end_date=[end], event=[1])


def test_a_table_without_follow_up_is_read_with_a_note(read):
    clinical = read(grade_group=[2])
    assert values(clinical, "grade_group") == [2]
    assert "No follow-up was found" in clinical.notes[0]


def test_a_column_filled_in_only_for_those_with_the_event_is_refused(read):
    ticked = {"time_years": [1, 7, 8, 9], "event": [1, "", "", ""]}
    with pytest.raises(SheetError, match=r"column 'event'.*b, c, d.*censored_values"):
        read(**ticked)
    assert values(read({"censored_values": [""]}, **ticked), "event") == [1, 0, 0, 0]
    with pytest.raises(SheetError, match=r"b, c, d.*last contact"):
        read(time_years=[1, "", "", ""], event=[1, 0, 0, 0])


def test_a_unit_that_contradicts_the_mapping_is_refused(read):
    with pytest.raises(SheetError, match="`time_months`, but `time_unit` says years"):
        read({"time_months": "fu", "time_unit": "years"}, fu=[24], event=[1])
