"""Benchmarks write their tables to the performance page, and change nothing else in it."""

import argparse
import re

import pytest

import race
import tables
from support import ROOT

PAGE = """Before.
<!-- table: first -->
| Old | Table |
<!-- end of table -->
Between.
<!-- table: first-extra -->
<!-- end of table -->
<!-- table: second -->
Left alone.
<!-- end of table -->
"""


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "PAGE", tmp_path / "performance.md")
    tables.PAGE.write_text(PAGE)
    return tables.PAGE


def options(*words):
    parser = argparse.ArgumentParser()
    tables.add_options(parser)
    return parser.parse_args(words)


def table_of(*rows):
    table = tables.Table("Model", "Time")
    for row in rows:
        table.add(*row)
    return table


def test_recording_replaces_one_table_and_names_the_machine(page):
    args = options("--record", "first", "--hardware", "an abacus")
    tables.record(table_of(("stale", 9)), args)
    tables.record(table_of(("a", 1), ("b", "")), args, threads=1, others=["beads 2"])
    assert tables.read("first") == [{"Model": "a", "Time": "1"}, {"Model": "b", "Time": ""}]
    text = page.read_text()
    assert "Measured on an abacus, on one thread, with beads 2." in text
    assert text.startswith("Before.\n")
    assert text.endswith(PAGE[PAGE.index("Between.") :])


def test_nothing_is_written_without_the_option(page):
    tables.record(table_of(("a", 1)), options())
    assert page.read_text() == PAGE


def test_a_second_table_is_written_only_where_it_has_a_place(page):
    tables.record(table_of(("a", 1)), options("--record", "second"), part="extra")
    assert page.read_text() == PAGE
    tables.record(table_of(("a", 1)), options("--record", "first"), part="extra")
    assert tables.read("first-extra") == [{"Model": "a", "Time": "1"}]


def test_a_name_that_the_page_lacks_is_refused_before_measuring(page, capsys):
    with pytest.raises(SystemExit):
        options("--record", "third")
    assert "first-extra" in capsys.readouterr().err


def test_the_race_compares_with_the_faster_peer(page):
    def results(**times):
        return {engine: {"ms": ms, "error": 2e-6} for engine, ms in times.items()}

    races = {"a": results(tw=1, ort=2, ov=3), "b": results(tw=1, ort=9, ov=8)}
    tables.record(race.speed_table(races), options("--record", "first"))
    assert [row["Speed"][:-1] for row in tables.read("first")] == ["2.00", "8.00", "4.00"]


def test_every_table_of_the_performance_page_is_a_measured_one():
    assert len(tables.names()) == len(re.findall(r"^\| ---", tables.PAGE.read_text(), re.MULTILINE))


def test_each_measured_table_has_one_place_in_the_docs_and_the_makefile_records_only_those():
    places = [(name, page) for page in (ROOT / "docs").glob("*.md") for name in tables.names(page)]
    names = {name for name, _ in places}
    assert len(names) == len(places)
    assert all(tables.read(name, page) for name, page in places)
    assert set(re.findall(r"call record,([\w-]+)", (ROOT / "Makefile").read_text())) <= names
