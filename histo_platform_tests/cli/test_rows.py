from histo_platform.cli.rows import print_rows


def test_a_table_stays_aligned_past_characters_that_take_two_cells(capsys):
    print_rows(("label", "n"), [("前立腺癌", 1), ("stroma", 20)], "table")
    assert capsys.readouterr().out.splitlines() == [
        "label      n",
        "--------  --",
        "前立腺癌   1",
        "stroma    20",
    ]
