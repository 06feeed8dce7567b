import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_support import build, open_corpus, page, table, write_rows

from capprov.corpus.dedup import BloomFilter

COLUMNS = ("doc_id", "copies", "text_conflict", "source_file", "source_row")


@pytest.mark.parametrize("method", ["exact", "bloom"])
def test_one_id_twice_within_and_across_files(tmp_path, method):
    write_rows(tmp_path / "data/b.jsonl", [page(1), page(2, text="changed"), page(7, id="7"), page(4)])
    write_rows(tmp_path / "data/a.jsonl", [page(1), page(1), page(2), page(3), page(3, text="other"), page(7, id=7)])
    pipeline = open_corpus(tmp_path, {"dedup": method, "files_per_batch": 1})
    assert sorted(table(pipeline, "dedup_manifest", *COLUMNS)) == [
        ("7", 2, False, "a.jsonl", 6),
        ("d1", 3, False, "a.jsonl", 1),
        ("d2", 2, True, "a.jsonl", 3),
        ("d3", 2, True, "a.jsonl", 4),
        ("d4", 1, False, "b.jsonl", 4),
    ]
    facts = pipeline.output("dedup_manifest").facts
    assert (facts["rows"], facts["documents"], facts["repeated_ids"], facts["text_conflicts"]) == (10, 5, 4, 2)


def test_many_rows_against_a_dictionary(tmp_path):
    numbers = random.Random(0).choices(range(200_000), k=300_000)
    (tmp_path / "data").mkdir()
    expected = {}
    for name, part in {"a.parquet": numbers[:280_000], "b.parquet": numbers[280_000:]}.items():
        pq.write_table(pa.table({"id": part, "text": ["t"] * len(part)}), tmp_path / "data" / name)
        for row, number in enumerate(part, 1):
            expected.setdefault(number, [str(number), 0, False, name, row])[1] += 1
    found = table(open_corpus(tmp_path, {"files_per_batch": 1}), "dedup_manifest", *COLUMNS)
    assert found == [tuple(row) for row in expected.values()]


def test_bloom_loses_unique_ids_within_its_rate_and_the_same_each_time(tmp_path):
    (tmp_path / "data").mkdir()
    pq.write_table(pa.table({"id": range(60_000), "text": ["t"] * 60_000}), tmp_path / "data/a.parquet")
    kept = []
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        pipeline = open_corpus(tmp_path / name, {"dedup": "bloom", "paths": ["../data"]})
        kept.append(table(pipeline, "dedup_manifest", "doc_id"))
    assert kept[0] == kept[1]
    assert 0 < 60_000 - len(kept[0]) == pipeline.output("dedup_manifest").facts["lost_to_bloom"] <= 60


def test_bloom_in_bulk_equals_one_by_one():
    ids = [str(number) for number in random.Random(0).choices(range(4000), k=4000)]  # overfull, so that ids collide
    single = BloomFilter(1000)
    assert np.array_equal(BloomFilter(1000).add(ids), np.concatenate([single.add([text]) for text in ids]))


@pytest.mark.parametrize(
    ("stage", "checked", "name", "column", "value", "message"),
    [
        ("dedup_manifest", "dedup_manifest", "dedup_manifest", "doc_id", "d1", "'d1' has two rows"),
        ("enriched_sidecars", "corpus_manifest", "enriched_sidecars", "text_hash", 1, "in text_hash"),
        ("enriched_sidecars", "corpus_manifest", "enriched_sidecars", "doc_id", "d1", "in doc_id"),
        ("working_set_manifest", "working_set_manifest", "sampling_plan", "doc_id", "x", "'x' was sampled"),
    ],
)
def test_checks_block_a_wrong_output(tmp_path, stage, checked, name, column, value, message):
    write_rows(tmp_path / "data/a.jsonl", [page(i) for i in range(5)])
    pipeline = open_corpus(tmp_path)
    build(pipeline, checked)
    [output] = pipeline.outputs(stage)
    [path], notes = output.table_files(name), {"facts": output.facts, "rows": output.receipt["rows"]}
    stored = pq.read_table(path)
    rows = stored.to_pylist()
    rows[0][column] = value
    pq.write_table(pa.Table.from_pylist(rows, stored.schema), path)
    (output.location / "receipt.json").unlink()
    pipeline.store.publish(output, output.location.rename(tmp_path / "faulty"), notes)  # as a faulty build would

    [check] = pipeline.stage(checked).checks
    verdict = check.test(pipeline.stage(checked)(open_corpus(tmp_path)))
    assert check.blocking and not verdict.passed and message in verdict.message
