"""Dedup, enrichment from fields and sampling on generated rows, against a bare DuckDB `SELECT DISTINCT id`.

    python benchmarks/corpus_scale.py [--rows 1000000 10000000] [--json]
    python benchmarks/corpus_scale.py --tiny-files 65718

Each size runs in a fresh process that is held to one core, and so does DuckDB.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import yaml

import capprov
from capprov.study.taxonomy import WEB_ORGANIZER

ROWS_PER_FILE = 100_000
STAGES = [
    "source_shards",
    "id_scan",
    "dedup_manifest",
    "enriched_sidecars",
    "corpus_manifest",
    "working_set_manifest",
    "sampled_texts",
    "working_set",
]
# Four rows in five are first copies; the fifth repeats an earlier one from anywhere in the corpus.
_ROWS = """
SELECT md5(n::VARCHAR) AS id,
       repeat('word' || n % 9973 || ' and so on ', (6 + n % 9)::INT) AS text,
       'https://example.org/' || n AS url,
       $topics[(1 + least(hash(n, 1) % 24, hash(n, 2) % 24))::INT] AS topic,
       $formats[(1 + least(hash(n, 3) % 24, hash(n, 4) % 24))::INT] AS format
FROM (SELECT CASE WHEN i % 5 = 4 THEN (hash(i) % (i // 5 + 1))::BIGINT * 5 ELSE i END AS n
      FROM range($start, $end) t(i))
"""


def _duckdb() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1}).execute("SET enable_progress_bar = false")


def _rows(db: duckdb.DuckDBPyConnection, start: int, end: int, target: Path | None = None) -> Any:
    labels = {"topics": WEB_ORGANIZER.topics.slugs, "formats": WEB_ORGANIZER.formats.slugs}
    query = _ROWS if target is None else f"COPY ({_ROWS}) TO '{target}' (FORMAT json, COMPRESSION zstd)"
    return db.execute(query, labels | {"start": start, "end": end})


def generate(folder: Path, rows: int) -> None:
    with _duckdb() as db:
        for start in range(0, rows, ROWS_PER_FILE):
            _rows(db, start, min(start + ROWS_PER_FILE, rows), folder / f"shard_{start:012d}.jsonl.zst")


def generate_tiny_files(folder: Path, files: int) -> None:
    with _duckdb() as db:
        rows = _rows(db, 0, 2 * files).fetchall()
    for number in range(files):
        path = folder / f"folder_{number // 150:04d}" / f"shard_{number:08d}.jsonl.zst"
        path.parent.mkdir(exist_ok=True)
        records = [
            dict(zip(("id", "text", "url", "topic", "format"), rows[2 * number + i], strict=True)) for i in (0, 1)
        ]
        path.write_bytes(pa.compress("".join(json.dumps(r) + "\n" for r in records).encode(), "zstd", asbytes=True))


def _one_core() -> None:
    pa.set_cpu_count(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def run_duckdb(corpus: Path) -> dict[str, float]:
    """At its best: told the one column to read, with all the memory it wants, and writing nothing."""
    _one_core()
    source = f"read_json('{corpus}/**/*.zst', format = 'newline_delimited', columns = {{id: 'VARCHAR'}})"
    with _duckdb() as db:
        start = time.perf_counter()
        [(ids,)] = db.execute(f"SELECT count(*) FROM (SELECT DISTINCT id FROM {source})").fetchall()
        return {"seconds": time.perf_counter() - start, "ids": ids}


def run_capprov(corpus: Path, until: str) -> dict[str, Any]:
    _one_core()
    study = {
        "name": "scale",
        "corpus": {"paths": [str(corpus)], "token_count": "estimate"},
        "model": {"documents": "unused"},
        "sample": {"docs_per_bin": 500, "min_tokens": 40},
        "attribution": {"preconditioner": {"docs": 100_000}},
        "benchmarks": {"unused": {"kind": "jsonl", "path": "unused.jsonl"}},
    }
    with tempfile.TemporaryDirectory(dir=corpus.parent) as folder:
        (Path(folder) / "study.yaml").write_text(yaml.safe_dump(study))
        pipeline = capprov.open_study(Path(folder) / "study.yaml", Path(folder) / "store")
        pa.array([0]).to_pandas()  # Arrow imports pandas on first use, which is no part of any stage's work
        seconds = {}
        for stage in STAGES[: STAGES.index(until) + 1]:
            start = time.perf_counter()
            for key in pipeline.keys(stage):
                pipeline.build(stage, key)
            seconds[stage] = time.perf_counter() - start
            print(
                f"{stage}: {len(pipeline.keys(stage))} built, {time.process_time():.0f} CPU s so far", file=sys.stderr
            )
            for check in pipeline.stage(stage).checks:
                start = time.perf_counter()
                if not pipeline.check(stage, check).passed:
                    raise SystemExit(f"{stage} failed {check.name}")
                seconds[check.name] = time.perf_counter() - start
        return {
            "ids": pipeline.output("dedup_manifest").facts["documents"],
            "partitions": {stage: len(pipeline.keys(stage)) for stage in STAGES if stage in seconds},
            "seconds": seconds,
            "cpu_seconds": time.process_time(),
            "total_seconds": sum(seconds.values()),
            "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        }


def _in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(corpus: Path, until: str) -> dict[str, Any]:
    peer, ours = _in_fresh_process(run_duckdb, corpus), _in_fresh_process(run_capprov, corpus, until)
    if peer["ids"] != ours["ids"]:
        raise SystemExit(f"DuckDB found {peer['ids']} ids, and capprov {ours['ids']}")
    dedup = ours["seconds"]["id_scan"] + ours["seconds"]["dedup_manifest"]
    return ours | {"duckdb_seconds": peer["seconds"], "dedup_over_duckdb": dedup / peer["seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--tiny-files", type=int, help="instead, this many files of two rows each")
    parser.add_argument("--until", choices=STAGES[2:], default=STAGES[-1])
    parser.add_argument("--data", type=Path, help="keep the generated files in this folder, and reuse them")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    unit, make = ("files", generate_tiny_files) if options.tiny_files else ("rows", generate)
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for size in [options.tiny_files] if options.tiny_files else options.rows:
            corpus = (options.data or Path(scratch)).absolute() / f"{size}_{unit}"
            if not corpus.exists():
                partial = corpus.with_suffix(".partial")
                partial.mkdir(parents=True, exist_ok=True)
                _in_fresh_process(make, partial, size)
                partial.rename(corpus)
            results[f"{size} {unit}"] = measure(corpus, options.until)
    totals = [result["total_seconds"] for result in results.values()]
    results["last_over_first"] = totals[-1] / totals[0]
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 2))
    print(json.dumps(rounded) if options.json else yaml.safe_dump(rounded, sort_keys=False))


if __name__ == "__main__":
    main()
