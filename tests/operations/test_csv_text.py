"""Users' text stays text in the CSVs that we write, and comes back as it was."""

import csv
import io
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from operations_support import toy
from support import write_study

from capprov import open_study
from capprov.analysis.bin_files import read_bin_files, write_bin_file
from capprov.files.writing import CsvWriter, from_text_cell, table_file
from capprov_assets.cli import main

SIGNS = ("=", "+", "-", "@", "\t", "\r")
TEXTS = ["=1+1", "+games", "-games", "games", "@SUM(A1)", "-5", "'=x", "it's"]


def cells(text):
    return list(csv.reader(io.StringIO(text, newline="")))


@given(st.lists(st.tuples(st.text("=+-@'\t\r\n\",; a1", max_size=5), st.floats(allow_nan=False), st.integers())))
def test_no_text_starts_a_formula_and_every_cell_comes_back(rows):
    CsvWriter(file := io.StringIO(), ["=text", "real", "count"]).add(rows)
    header, *written = cells(file.getvalue())
    assert header == ["'=text", "real", "count"]
    assert not any(text.startswith(SIGNS) for text, _, _ in written)
    assert [(from_text_cell(text), float(real), int(count)) for text, real, count in written] == rows


def test_parquet_keeps_the_text_as_it_was(tmp_path):
    table = pa.table({"topic": TEXTS, "zscore": [-float(at) for at in range(len(TEXTS))]})
    for name in ("a.parquet", "b.csv"):
        with table_file(tmp_path / name, table.schema) as write:
            write(table)
        assert sorted(read_bin_files([str(tmp_path / name)]).bins.topics) == sorted(TEXTS)
    assert pq.read_table(tmp_path / "a.parquet") == table
    assert cells((tmp_path / "b.csv").read_text())[2] == ["'+games", "-1.0"]


def test_exported_maps_come_back_with_each_score_on_its_label(tmp_path):
    rows = [
        {"topic": t, "format": "-f", "mean_score": -at, "zscore": -at, "doc_count": 1} for at, t in enumerate(TEXTS)
    ]
    write_bin_file(tmp_path / "a.csv", rows)
    found = read_bin_files([str(tmp_path / "a.csv")])
    assert list(found.bins.topics[(-found.maps["a"]).argsort()]) == TEXTS
    assert set(found.bins.formats) == {"-f"}


def test_sql_guards_text_of_every_type_and_no_number(tmp_path, capfd, monkeypatch):
    query = """SELECT '=1' AS "@a", '-2', '+x'::ENUM('+x'), -INTERVAL 1 DAY, -2, -2.5, -2.5::DOUBLE, -2::HUGEINT"""
    study = toy(tmp_path).file
    monkeypatch.setattr(sys, "argv", ["capprov", "sql", str(study), "--root", str(tmp_path), "--csv", "--query", query])
    with pytest.raises(SystemExit, match="0"):
        main()
    header, row = cells(capfd.readouterr().out)
    assert header[0] == "'@a" and not any(name.startswith(SIGNS) for name in header)
    assert row == ["'=1", "'-2", "'+x", "'-1 day, 0:00:00", "-2", "-2.5", "-2.5", "-2"]


def test_a_corpus_and_a_benchmark_come_back_from_our_csv(tmp_path):
    with (tmp_path / "ours.csv").open("w", newline="") as file:
        CsvWriter(file, ["id", "text", "prompt", "completion"]).add([text] * 4 for text in TEXTS)
    mine = {"kind": "csv", "path": "ours.csv", "columns": {"prompt": "prompt", "completion": "completion"}}
    sections = {"corpus": {"paths": "ours.csv"}, "benchmarks": {"mine": mine}}
    pipeline = open_study(write_study(tmp_path, "no/model", **sections), tmp_path / "root")
    pipeline.run("dedup_manifest")
    pipeline.run("benchmark_items")
    assert sorted(pipeline.table("dedup_manifest")["doc_id"].to_pylist()) == sorted(TEXTS)
    assert pipeline.table("benchmark_items")["question"].to_pylist() == TEXTS
