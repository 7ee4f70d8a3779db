"""The published catalog, and the clients that hold it open."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import duckdb
import pytest

from histo_platform.steps.registry import TABLES
from histo_platform.store.snapshots import snapshots
from histo_platform_tests.studies import TILES_PER_SLIDE, SmallStudy

CLIENT = """
import duckdb, sys
connection = duckdb.connect(sys.argv[1], read_only=sys.argv[2] == "read")
print("open", flush=True)
for line in sys.stdin:
    print(connection.execute(line).fetchall(), flush=True)
"""


@contextmanager
def client(study, mode="write", killed=False):
    command = [sys.executable, "-c", CLIENT, study.root / "histo.duckdb", mode]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "open\n"

        def ask(query):
            print(query, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, "the client has died"
            return answer.strip()

        yield ask
        if killed:
            process.kill()


def publish_again(study):
    study.add_slides(1, first_seed=len(study.statuses()))
    study.update()


def test_tables_exist_typed_and_commented_before_they_have_rows(tmp_path):
    from click.testing import CliRunner

    from histo_platform.cli.main import main

    assert CliRunner().invoke(main, ["init", str(tmp_path)]).exit_code == 0
    with duckdb.connect(tmp_path / "histo.duckdb", read_only=True) as catalog:
        found = catalog.execute(
            "SELECT table_name, column_name, data_type, comment FROM duckdb_columns() "
            "WHERE NOT internal"
        ).fetchall()
        assert {catalog.execute(f"SELECT count(*) FROM {t}").fetchall()[0][0] for t in TABLES} == {
            0
        }
        (tags,) = catalog.execute(
            "SELECT tags FROM duckdb_databases() WHERE NOT internal"
        ).fetchall()[0]
    assert set(found) == {
        (table.name, column.name, column.type.replace("[n]", "[384]"), column.comment)
        for table in TABLES.values()
        for column in table.columns
    }
    assert tags["storage_version"].startswith("v1.0.0")


@pytest.mark.parametrize("mode", ["read", "write"])
def test_an_open_client_blocks_nothing_and_keeps_its_snapshot(done, mode):
    with client(done, mode) as ask:
        assert done.cli("sql", "SELECT count(*) FROM slides").exit_code == 0
        done.set(tiles={"overlap": 0.5})
        for _ in range(4):
            publish_again(done)
        done.cli("gc")
        assert len(done.statuses()) == 10
        assert ask("SELECT count(embedding) FROM embeddings") == f"[({6 * TILES_PER_SLIDE},)]"
    done.cli("gc")
    assert len(snapshots(done.open())) == 1


@pytest.mark.parametrize("killed", [False, True])
def test_what_an_analyst_made_is_in_the_next_snapshot(done, killed):
    with client(done, killed=killed) as ask:
        ask("CREATE TABLE notes (id INTEGER PRIMARY KEY, text VARCHAR)")
        ask("INSERT INTO notes VALUES (1, 'mine')")
        ask("CREATE VIEW counted AS SELECT count(*) FROM slides")
    publish_again(done)
    done.cli("gc")
    assert (done.sql("FROM notes"), done.sql("FROM counted")) == ([(1, "mine")], [(7,)])


def test_the_log_that_a_killed_older_client_left_beside_the_link_is_taken_in(done):
    with client(done, killed=True) as ask:
        ask("CREATE TABLE notes AS SELECT 'mine' AS text")
    snapshots(done.open())[-1].log.rename(done.root / "histo.duckdb.wal")
    publish_again(done)
    assert done.one("FROM notes") == "mine" and not (done.root / "histo.duckdb.wal").exists()


def test_what_an_analyst_makes_while_the_study_moves_on_arrives_when_they_let_go(done):
    with client(done) as ask:
        ask("CREATE TABLE early AS SELECT 1 AS n")
    publish_again(done)
    with client(done) as ask:
        publish_again(done)
        assert done.sql("FROM early") == [(1,)]
        ask("INSERT INTO early VALUES (2)")
        ask('CREATE SCHEMA work; CREATE TABLE work."my table" AS SELECT 3 AS t')
        ask("CREATE MACRO twice(x) AS 2 * x")
        ask("CREATE VIEW doubled AS SELECT twice(count(*)) FROM slides")
        done.cli("gc")
    done.update()
    done.cli("gc")
    assert done.sql("FROM early") == [(1,), (2,)]
    assert (done.one('FROM work."my table"'), done.one("FROM doubled")) == (3, 16)
    assert len(snapshots(done.open())) == 1


def test_an_analysts_macro_may_hide_a_function_that_the_views_use(done):
    with client(done) as ask:
        ask("CREATE MACRO replace(x) AS x; CREATE MACRO string_split(x) AS x")
    done.add_slide("new.tiff", 50)
    done.update()
    assert done.one("SELECT count(*) FROM tiles") == done.one("SELECT sum(n_tiles) FROM slides")


def test_two_analysts_tables_of_one_name_are_both_kept(done):
    with client(done) as first:
        first("CREATE TABLE notes AS SELECT 'first' AS who")
        publish_again(done)
        with client(done) as second:
            second("CREATE TABLE notes AS SELECT 'second' AS who")
    done.update()
    assert (done.one("FROM notes"), done.one("FROM notes_2")) == ("second", "first")


def test_a_dropped_table_stays_dropped(done):
    for query in ("CREATE TABLE notes AS SELECT 1", "DROP TABLE notes"):
        with client(done) as ask:
            ask(query)
        publish_again(done)
    publish_again(done)
    assert done.sql("FROM duckdb_tables() WHERE table_name = 'notes'") == []


def test_a_study_works_after_it_moved_to_an_awkward_place(done, tmp_path):
    moved = SmallStudy(shutil.move(done.root, tmp_path / "Åsa's [2024] study*"))
    result = moved.cli("sql", "SELECT count(*) AS n FROM embeddings", "--format", "json")
    assert json.loads(result.stdout) == [{"n": 6 * TILES_PER_SLIDE}]
    assert moved.update() == []


def test_a_copy_that_lost_its_link_and_file_times_keeps_everything(done, tmp_path):
    copy = SmallStudy(shutil.copytree(done.root, tmp_path / "copy", copy_function=shutil.copy))
    shutil.rmtree(done.root)
    with client(copy) as ask:
        ask("CREATE TABLE notes AS SELECT 'mine' AS text")
    assert copy.update() == []
    assert (copy.root / "histo.duckdb").is_symlink()
    assert (copy.one("FROM notes"), copy.one("SELECT count(*) FROM tiles")) == ("mine", 72)


def test_a_deleted_catalog_is_published_again(done):
    (done.root / "histo.duckdb").unlink()
    assert done.update() == []
    with client(done, "read") as ask:
        assert ask("SELECT count(*) FROM slides") == "[(6,)]"


def test_a_study_of_a_newer_format_is_refused_untouched(done):
    (done.root / ".histo/format.json").write_text('{"format": 99}')
    for command in ("run", "status", "gc"):
        result = done.cli(command)
        assert result.exit_code == 2 and "format 99" in result.output and "Upgrade" in result.output


def test_a_late_update_is_carried_over_whatever_the_columns_are_called(done):
    with client(done) as ask:
        ask("CREATE TABLE notes AS SELECT 1 AS t, 'before' AS text")
    publish_again(done)
    with client(done) as ask:
        publish_again(done)
        ask("UPDATE notes SET text = 'after'")
    done.update()
    assert done.sql("FROM notes") == [(1, "after")]


def test_what_cannot_be_carried_over_keeps_its_snapshot_and_is_tried_once(done, tmp_path):
    (source := tmp_path / "gone.csv").write_text("n\n1\n")
    with client(done) as ask:
        publish_again(done)
        ask(f"CREATE VIEW mine AS FROM '{source}'")
    source.unlink()
    done.update()
    done.cli("gc")
    assert not done.plan().needs_publishing() and len(snapshots(done.open())) == 2


def test_an_analysts_table_that_bears_one_of_our_names_is_moved_aside(done):
    with client(done) as ask:
        ask("DROP VIEW tile_labels; CREATE TABLE tile_labels AS SELECT 'mine'")
    publish_again(done)
    assert (done.sql("FROM tile_labels"), done.sql("FROM tile_labels_2")) == ([], [("mine",)])
