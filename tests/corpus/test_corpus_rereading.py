"""A file is read three times, whole or in part, and each time it must give the same documents."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_support import build, jsonl, open_corpus, page, stored_documents, table, write_rows

from capprov import CapprovError

PAGES = [page(i) for i in range(40)]


def write(folder, data, name="a.jsonl"):
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data" / name).write_bytes(data)


def test_an_array_on_one_line_numbers_its_records(tmp_path, monkeypatch):
    monkeypatch.setattr("capprov.corpus.documents._CHUNK_ROWS", 2)
    rows = [page(0), page(0, text="again"), page(1, text="[REMOVED]"), *PAGES[2:7]]
    write(tmp_path, json.dumps(rows).encode(), "a.json")
    found = table(open_corpus(tmp_path), "working_set", "doc_id", "source_row")
    assert sorted(found) == [("d0", 1), *((f"d{i}", i + 2) for i in range(2, 7))]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b'{"id": "x", "text": "t", "title": "caf\xe9"}\n', "not UTF-8"),
        (b'{"id": "x", "text": "t"}{"id": "y", "text": "t"}\n\n', "not one whole JSON object"),
    ],
    ids=["windows-1252 in an unread field", "two records and a blank line"],
)
def test_a_bad_line_among_plain_ones_is_named_or_skipped(tmp_path, bad, message):
    write(tmp_path, jsonl(PAGES[:30]) + bad + jsonl(PAGES[30:]))
    with pytest.raises(CapprovError, match=rf"a\.jsonl:31: {message}"):
        build(open_corpus(tmp_path))
    assert len(table(open_corpus(tmp_path, {"skip_bad_rows": True}), "working_set", "doc_id")) == 40


def test_a_row_with_an_endless_number_is_named_and_not_dropped(tmp_path):
    write(tmp_path, jsonl(PAGES[:30]) + b'{"id": "x", "text": "t", "n": %s}\n' % (b"9" * 5000) + jsonl(PAGES[:31]))
    with pytest.raises(CapprovError, match=r"a\.jsonl:31: .*an endless number"):
        build(open_corpus(tmp_path))


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_line_limit_lowered_after_the_scan_stores_no_short_output(tmp_path, name):
    rows = [page(1, text="long " * 2**19)]
    write(tmp_path, jsonl(rows), name)
    labels = {"topic": "topic" if name == "a.jsonl" else "id", "taxonomy": {"topics": ["games", name]}}
    build(open_corpus(tmp_path, labels=labels), "dedup_manifest")
    with pytest.raises(CapprovError, match=rf"{name}:1: .*longer than the limit of 1 MiB"):
        build(open_corpus(tmp_path, {"max_line_mb": 1}, labels=labels))
    assert len(table(open_corpus(tmp_path, labels=labels), "working_set", "doc_id")) == 1


def test_half_a_character_in_a_url_is_replaced(tmp_path):
    write(tmp_path, json.dumps(page(0, url="http://a/\ud83d")).encode())
    pipeline = open_corpus(tmp_path)
    build(pipeline)
    assert [row["url"] for row in stored_documents(pipeline)] == ["http://a/\ufffd"]


def test_paths_lead_into_a_parquet_map(tmp_path):
    meta = pa.array([[("Topic", "health"), ("url", "http://a")]], pa.map_(pa.string(), pa.string()))
    (tmp_path / "data").mkdir()
    pq.write_table(pa.table({"id": ["a"], "text": ["t"], "meta": meta}), tmp_path / "data/a.parquet")
    pipeline = open_corpus(tmp_path, {"fields": {"url": "meta.url"}}, labels={"topic": "meta.topic", "format": None})
    assert table(pipeline, "working_set", "topic") == [("health",)]
    assert [row["url"] for row in stored_documents(pipeline)] == ["http://a"]


def test_a_long_integer_id_is_exact_at_any_depth(tmp_path):
    write_rows(tmp_path / "data/a.jsonl", [page(i, meta={"id": 2**100 + i}) for i in range(20)])
    found = table(open_corpus(tmp_path, {"fields": {"id": "meta.id"}}), "dedup_manifest", "doc_id")
    assert found == [(str(2**100 + i),) for i in range(20)]
