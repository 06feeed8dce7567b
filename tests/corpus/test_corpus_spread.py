"""Dedup and sampling give the same results however many partitions share them."""

import random

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_support import build, open_corpus, page, table, write_rows

from capprov.corpus.dedup import BloomFilter
from capprov.corpus.writing import pieces_of
from capprov.files.database import connect
from capprov.stages.corpus import dedup

FILES, ROWS = 20, 3000


def numbered_corpus(folder, spread):
    """Gives its rows in order, as id, text, file and row."""
    rng, rows = random.Random(0), []
    (folder / "data").mkdir()
    for file in range(FILES):
        ids, texts = [str(rng.randrange(spread)) for _ in range(ROWS)], rng.choices("ab", [20, 1], k=ROWS)
        pq.write_table(pa.table({"id": ids, "text": texts}), folder / f"data/{file:02d}.parquet")
        rows += [(*row, f"{file:02d}.parquet", number) for number, row in enumerate(zip(ids, texts, strict=True), 1)]
    return rows


def test_copies_meet_across_batches_and_buckets(tmp_path):
    found = {}
    for doc_id, text, file, row in numbered_corpus(tmp_path, 30_000):
        found.setdefault(doc_id, (file, row, []))[2].append(text)
    expected = [(doc_id, file, row, len(texts), len(set(texts)) > 1) for doc_id, (file, row, texts) in found.items()]
    pipeline = open_corpus(tmp_path, {"files_per_batch": 1})
    manifest = table(pipeline, "dedup_manifest", "doc_id", "source_file", "source_row", "copies", "text_conflict")
    assert sorted(manifest) == sorted(expected)
    sizes = [output.facts["ids"] for output in pipeline.outputs("first_copies")]
    assert len(sizes) == 8 and max(sizes) < 1.1 * len(expected) / 8


def test_the_slices_of_a_bloom_filter_lose_what_the_whole_loses(tmp_path):
    ids = [doc_id for doc_id, *_ in numbered_corpus(tmp_path, 10**12)]
    expected = [doc_id for doc_id, new in zip(ids, BloomFilter(len(ids)).add(ids), strict=True) if new]
    pipeline = open_corpus(tmp_path, {"files_per_batch": 1, "dedup": "bloom"})
    assert sorted(doc_id for (doc_id,) in table(pipeline, "dedup_manifest", "doc_id")) == sorted(expected)
    assert len(pipeline.keys("bloom_slices")) == 2
    assert pipeline.output("dedup_manifest").facts["lost_to_bloom"] == len(ids) - len(expected) > 0


def test_a_stopped_manifest_goes_on_from_its_last_batch(tmp_path, monkeypatch):
    numbered_corpus(tmp_path, 30_000)
    (tmp_path / "whole").mkdir()
    whole = open_corpus(tmp_path / "whole", {"files_per_batch": 1, "paths": ["../data"]})
    build(whole, "dedup_manifest")
    written, write = [], dedup.write_manifest

    def stopping_once(scan, number, *rest):
        written.append(number)
        if len(written) == 8:
            raise KeyboardInterrupt
        return write(scan, number, *rest)

    monkeypatch.setattr(dedup, "write_manifest", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        build(open_corpus(tmp_path, {"files_per_batch": 1}), "dedup_manifest")
    build(resumed := open_corpus(tmp_path, {"files_per_batch": 1}), "dedup_manifest")
    assert written == [*range(8), *range(7, FILES)]
    for part in ("files", "facts"):
        assert resumed.output("dedup_manifest").receipt[part] == whole.output("dedup_manifest").receipt[part]


@pytest.mark.parametrize("draw", [{"docs_per_bin": 9}, {"tokens_per_bin": 40}, {"proportional_docs": 33}])
def test_each_draw_is_the_same_from_one_part_and_from_four(tmp_path, draw):
    rows = [page(i, topic="games" if i % 3 else "health", format=None if i % 11 == 0 else "faq") for i in range(240)]
    for file in range(6):
        write_rows(tmp_path / f"data/{file}.jsonl", rows[40 * file : 40 * file + 45])
    plans = {}
    for files_per_batch in (1, 10**6):
        corpus, uniform = {"files_per_batch": files_per_batch}, {"preconditioner": {"docs": 25}}
        pipeline = open_corpus(tmp_path, corpus, draw | {"min_tokens": 4}, attribution=uniform)
        plan = table(pipeline, "sampling_plan", "sample", "bin_id", "rank", "doc_id", stage="working_set_manifest")
        plans[len(pipeline.keys("draw_candidates"))] = set(plan)
    assert plans[1] == plans[4] and len(plans[1]) > 35


@pytest.mark.parametrize(("memory", "pod_cores", "threads"), [("1GB", 64, 3), ("4GiB", 2, 2), ("100MB", 64, 1)])
def test_duckdb_keeps_to_its_memory_and_cores_on_a_large_node(monkeypatch, memory, pod_cores, threads):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "64")  # DuckDB takes this for the machine's cores
    monkeypatch.setenv("CAPPROV_DUCKDB_MEMORY", memory)
    monkeypatch.setattr(pa, "cpu_count", lambda: pod_cores)
    with duckdb.connect() as bare, connect() as ours:
        found = [db.execute("SELECT current_setting('threads')").fetchone()[0] for db in (bare, ours)]
    assert found == [64, threads]


def test_a_streamed_table_is_not_kept_in_memory(tmp_path):
    path, rng = tmp_path / "ids.parquet", random.Random(0)
    pq.write_table(pa.table({"id": [rng.randbytes(100) for _ in range(100_000)]}), path, row_group_size=2000)
    before = pa.total_allocated_bytes()
    held = max(pa.total_allocated_bytes() - before for _ in pieces_of(path, rows=2000))
    assert held < path.stat().st_size / 4
