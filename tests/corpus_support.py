"""Corpus files in every format, studies over them, and an oracle for the sample."""

import csv
import gzip
import hashlib
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
import zstandard

import capprov

FORMATS = ["jsonl", "jsonl.gz", "jsonl.zst", "parquet", "csv", "tsv", "json"]
MODEL_STAGES = {"model_pins", "model_shapes", "benchmark_items"}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def write_rows(path, rows):
    """In the format that the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix in (".csv", ".tsv"):
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]), delimiter="," if path.suffix == ".csv" else "\t")
        writer.writeheader()
        writer.writerows(rows)
        path.write_bytes(text.getvalue().encode())
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        path.write_bytes({".gz": gzip.compress, ".zst": zstandard.compress}.get(path.suffix, bytes)(jsonl(rows)))
    return path


def page(number, **fields):
    text = f"page {number} " + "wörd " * (number % 7)
    return {"id": f"d{number}", "text": text, "topic": "games", "format": "faq"} | fields


def open_corpus(folder, corpus=None, sample=None, **sections):
    """A study over `folder`/data that needs no model."""
    is_drawn_otherwise = {"tokens_per_bin", "proportional_docs"} & set(sample or {})
    study = {
        "name": "corpus",
        "corpus": {"paths": ["data"], "token_count": "estimate"} | (corpus or {}),
        "labels": {"source": "fields"},
        "sample": {"min_tokens": 0} | ({} if is_drawn_otherwise else {"docs_per_bin": 500}) | (sample or {}),
        "model": {"documents": "unused"},
        "benchmarks": {"unused": {"kind": "jsonl", "path": "unused.jsonl"}},
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(study | sections))
    return capprov.open_study(folder / "study.yaml", folder / "store")


def build(pipeline, until="working_set"):
    """Builds the corpus stages and passes their checks. Returns the stage of each output that was new."""
    fresh = []
    for name in pipeline.order(until):
        if name not in MODEL_STAGES:
            done = set()
            while keys := [key for key in pipeline.keys(name) if key not in done]:  # a stage may add to its own
                fresh += [name for key in keys if not pipeline.build(name, key).reused]
                done.update(keys)
            assert all(pipeline.check(name, check).passed for check in pipeline.stage(name).checks)
    return fresh


def without_files(pipeline, folder, *stages):
    """Builds what follows the scan while the corpus is out of reach."""
    build(pipeline, "id_scan")
    (folder / "data").rename(folder / "gone")
    for name in dict.fromkeys(name for stage in stages for name in pipeline.order(stage)):
        if name not in {*MODEL_STAGES, "source_shards"}:
            for key in pipeline.keys(name):
                pipeline.build(name, key)
    (folder / "gone").rename(folder / "data")


def table(pipeline, name, *columns, stage=None):
    build(pipeline, stage or name)
    return [tuple(row.values()) for row in pipeline.table(name, list(columns)).to_pylist()]


def stored_documents(pipeline, stage="working_set"):
    lines = [line for out in pipeline.outputs(stage) for line in out.file("documents.jsonl").read_bytes().splitlines()]
    return [json.loads(line) for line in lines]


def by_priority(ids, key):
    def priority(doc_id):
        return int.from_bytes(hashlib.blake2b(doc_id.encode(), digest_size=8, key=key.encode()).digest(), "big")

    return sorted(ids, key=lambda doc_id: (priority(doc_id), doc_id))


def estimated_tokens(text):
    return round(1.35 * len(text.split()))
