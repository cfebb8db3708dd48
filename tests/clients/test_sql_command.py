"""`quire sql` and `quire demo` without a terminal."""

import csv
import io
import os
import subprocess

import pytest

from program import PATIENCE_SECONDS


def test_a_table_ends_with_its_row_count_and_access_path(quire):
    quire("sql", "-c", "DEFINE TABLE t (id int PRIMARY KEY, word string); INSERT INTO t VALUES (1, 'ash'), (2, NULL)")
    *table, summary = quire("sql", "-c", "SELECT * FROM t").splitlines()
    assert summary == "2 rows via scan"
    assert all(text in "".join(table) for text in ("word", "ash", "NULL"))
    assert quire("sql", "-c", "SELECT * FROM t WHERE id = 2").splitlines()[-1].startswith("1 row via key")


def test_csv_reads_back_and_tells_null_from_empty_text(quire):
    awkward = 'a "b",\nc'
    printed = quire("sql", "--format=csv", "-c", f"SELECT '{awkward}' AS a, -1.5 AS b, NULL AS c, '' AS d")
    assert list(csv.reader(io.StringIO(printed))) == [["a", "b", "c", "d"], [awkward, "-1.5", "", ""]]
    assert printed.endswith(',,""\n')


def test_printed_text_is_no_formula_and_no_terminal_code(quire):
    assert quire("sql", "--format=csv", "-c", "SELECT '=1+1' AS a") == "a\n'=1+1\n"
    assert "\x1b" not in quire("sql", "-c", "SELECT chr(27) || '[2J' AS a")


def test_json_lines_keep_types(quire):
    assert quire.records(
        """SELECT 9007199254740993 AS n, true AS yes, NULL AS nothing, [1, 2] AS list,
                  '{"k": [1]}'::json AS object, DATE '2024-02-29' AS day"""
    ) == [{"n": 2**53 + 1, "yes": True, "nothing": None, "list": [1, 2], "object": {"k": [1]}, "day": "2024-02-29"}]


@pytest.mark.parametrize(
    ("given", "value"),
    [("5", 5), ("-0.5", -0.5), ('"it\'s a=b"', "it's a=b"), ("null", None), ("[1, 2]", [1, 2]), ('{"a": 1}', {"a": 1})],
)
def test_a_parameter_is_json(quire, given, value):
    assert quire.records("SELECT $v AS v", "--param", f"v={given}") == [{"v": value}]


def test_parameters_go_by_name_or_number_and_a_missing_one_is_named(quire):
    printed = quire.records("SELECT $b - $a AS n; SELECT $1 AS n", "--param=a=1", "--param=b=10", "--param=1=7")
    assert printed == [{"n": 9}, {"n": 7}]
    assert "$b" in quire.refusal("sql", "-c", "SELECT $a, $b", "--param=a=1")


def test_a_script_comes_from_a_file_or_a_pipe_and_splits_only_at_real_semicolons(quire):
    script = "-- one; two\nSELECT ';' AS a; /* ; */ SELECT 2 AS \"b;\""
    (quire.folder / "script.sql").write_text(script, encoding="utf-8-sig")
    assert quire("sql", "--format=csv", "-f", "script.sql") == "a\n;\nb;\n2\n"
    assert quire("sql", "--format=csv", stdin=script) == "a\n;\nb;\n2\n"


def test_a_script_stops_at_its_first_refusal(quire, db):
    message = quire.refusal("sql", "-c", "DEFINE TABLE early (n int); SELECT 1 / 0; DEFINE TABLE late (n int)")
    assert "[22012]" in message and "statement 2" in message
    assert db.tables() == ["early"]


def test_a_folder_needs_no_server_and_keeps_what_is_written(program):
    embedded = program.having(QUIRE_DATA="kept", QUIRE_PASSWORD=None)
    embedded("load", "-", "--into=t", "--create", stdin="n\n1\n")
    embedded("sql", "-c", "INSERT INTO t VALUES (2)")
    assert embedded.records("SELECT sum(n) AS n FROM t") == [{"n": 3}]


def test_the_demo_runs_the_tour_and_leaves_no_files(program):
    printed = program.having(TMPDIR=program.folder)("demo")
    assert "DEFINE TABLE" in printed and "via key" in printed
    assert list(program.folder.iterdir()) == []


def test_a_refused_login_starts_with_its_own_code(quire):
    assert "08P01" not in (message := quire.having(QUIRE_PASSWORD="wrong").refusal("sql", "-c", "SELECT 1"))
    assert "[28P01]" in message


def test_an_unused_parameter_is_refused_before_any_statement_runs(quire, db):
    message = quire.refusal("sql", "-c", "DEFINE TABLE t (n int); SELECT $a", "--param=a=1", "--param=b=2")
    assert "[42P02]" in message and '"b"' in message and db.tables() == []
    assert quire.having(QUIRE_PARAM="b=2").records("SELECT 1 AS n") == [{"n": 1}]


def test_a_command_whose_output_nobody_reads_does_all_its_work(quire, db):
    def status(*arguments):
        reading, writing = os.pipe()
        os.close(reading)
        with os.fdopen(writing, "w") as unread:
            how = {"cwd": quire.folder, "env": quire.environment, "stdout": unread, "stderr": unread}
            return subprocess.run([quire.binary, *arguments], timeout=PATIENCE_SECONDS, **how).returncode

    (quire.folder / "rows.csv").write_text("n\n1\n")
    assert status("load", "rows.csv", "--into=t", "--create") == 0
    assert status("sql", "-c", "SELECT * FROM t; INSERT INTO t VALUES (2)") == 0
    assert db.value("SELECT sum(n) FROM t") == 3
    assert status("cluster", "status") == 0
    assert status("sql", "-c", "SELEKT") == 1
