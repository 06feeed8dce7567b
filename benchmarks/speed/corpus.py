"""Dedup, enrichment from fields and sampling on generated rows, against a bare DuckDB `SELECT DISTINCT id`.

    python -m benchmarks speed.corpus [--rows 1000000 10000000] [--json]
    python -m benchmarks speed.corpus --rows 10000000 100000000 --cores 64
    python -m benchmarks speed.corpus --tiny-files 65718

Each size runs in a fresh process that is held to one core, and so does DuckDB. With `--cores`, the process is instead
like a pod on a large node: DuckDB and Arrow see that many cores, and it fails if it passes the default pod's memory.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import yaml

import capprov
from capprov.files.database import connect
from capprov.study.operations import PodSettings
from capprov.study.taxonomy import WEB_ORGANIZER

ROWS_PER_FILE = 100_000
_POD_BYTES = int(PodSettings().memory.removesuffix("Gi")) * 2**30
STAGES = [
    "source_shards",
    "id_scan",
    "id_buckets",
    "first_copies",
    "dedup_manifest",
    "enriched_sidecars",
    "corpus_manifest",
    "draw_candidates",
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


def _see_cores(cores: int) -> dict[str, int]:
    """Gives the threads that DuckDB would take, and those that it is given."""
    os.environ["SLURM_CPUS_ON_NODE"] = str(cores)  # DuckDB takes this for the machine's cores
    os.environ.setdefault("CAPPROV_DUCKDB_MEMORY", f"{_POD_BYTES // 2}B")  # as in a pod
    pa.set_cpu_count(cores)
    with duckdb.connect() as bare, connect() as ours:
        [(seen,)], [(used,)] = (db.execute("SELECT current_setting('threads')").fetchall() for db in (bare, ours))
    if seen != cores:
        raise SystemExit(f"DuckDB sees {seen} cores, and not {cores}")
    return {"duckdb_sees_cores": seen, "duckdb_threads": used}


def _bytes_under(folder: Path, pattern: str) -> int:
    with suppress(FileNotFoundError):  # a spill file can go at any moment
        return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())
    return 0


class _Meter:
    """By step: wall and CPU seconds, and the most that DuckDB had spilled at any of two looks a second."""

    def __init__(self, store: Path) -> None:
        self.store, self.seconds, self.cpu_seconds = store, dict[str, float](), dict[str, float]()
        self.spill_gb = dict[str, float]()

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        done, start, cpu_start = threading.Event(), time.perf_counter(), time.process_time()

        def watch() -> None:
            while not done.wait(0.5):
                if spilled := _bytes_under(self.store, "tmp/*/.spill*/*") / 1e9:
                    self.spill_gb[name] = max(spilled, self.spill_gb.get(name, 0))

        threading.Thread(target=watch, daemon=True).start()
        yield
        done.set()
        self.seconds[name], self.cpu_seconds[name] = time.perf_counter() - start, time.process_time() - cpu_start
        print(f"{name}: {self.cpu_seconds[name]:.0f} CPU s, and a peak of {_peak_gb():.2f} GB so far", file=sys.stderr)


def _peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def run_capprov(corpus: Path, until: str, cores: int | None) -> dict[str, Any]:
    threads = _see_cores(cores) if cores else {}
    if not cores:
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
        meter, stages = _Meter(pipeline.store.root), STAGES[: STAGES.index(until) + 1]
        for stage in stages:
            with meter.step(stage):
                for key in pipeline.keys(stage):
                    pipeline.build(stage, key)
            for check in pipeline.stage(stage).checks:
                with meter.step(check.name):
                    if not pipeline.check(stage, check).passed:
                        raise SystemExit(f"{stage} failed {check.name}")
        return threads | {
            "ids": pipeline.output("dedup_manifest").facts["documents"],
            "partitions": {stage: len(pipeline.keys(stage)) for stage in stages},
            "seconds": meter.seconds,
            "cpu_seconds_by_step": meter.cpu_seconds,
            "stored_gb": {stage: _bytes_under(meter.store, f"outputs/{stage}/**/*") / 1e9 for stage in stages},
            "spill_gb": meter.spill_gb,
            "cpu_seconds": sum(meter.cpu_seconds.values()),
            "total_seconds": sum(meter.seconds.values()),
            "peak_gb": _peak_gb(),
        }


def _in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_as_pod(corpus: Path, until: str, cores: int, rows: int) -> dict[str, Any]:
    """With no peer, whose ids would not fit. How the rows are made gives their number."""
    ours = _in_fresh_process(run_capprov, corpus, until, cores)
    if ours["ids"] != rows - rows // 5:
        raise SystemExit(f"the corpus has {rows - rows // 5} ids, and capprov found {ours['ids']}")
    if ours["peak_gb"] * 1e9 > _POD_BYTES:
        raise SystemExit(f"{rows} rows took {ours['peak_gb']:.1f} GB, and the default pod has {PodSettings().memory}")
    return ours


def measure(corpus: Path, until: str) -> dict[str, Any]:
    peer, ours = _in_fresh_process(run_duckdb, corpus), _in_fresh_process(run_capprov, corpus, until, None)
    if peer["ids"] != ours["ids"]:
        raise SystemExit(f"DuckDB found {peer['ids']} ids, and capprov {ours['ids']}")
    dedup = sum(ours["seconds"][stage] for stage in STAGES[1:5])
    return ours | {"duckdb_seconds": peer["seconds"], "dedup_over_duckdb": dedup / peer["seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--tiny-files", type=int, help="instead, this many files of two rows each")
    parser.add_argument("--until", choices=STAGES[4:], default=STAGES[-1])
    parser.add_argument("--cores", type=int, help="run as a pod on a node with this many cores, and with no peer")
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
            if options.cores:
                rows = 2 * size if options.tiny_files else size
                results[f"{size} {unit}"] = measure_as_pod(corpus, options.until, options.cores, rows)
            else:
                results[f"{size} {unit}"] = measure(corpus, options.until)
    first, last = (list(results.values())[place] for place in (0, -1))
    results["last_over_first"] = last["total_seconds"] / first["total_seconds"]
    results["last_over_first_cpu"] = last["cpu_seconds"] / first["cpu_seconds"]
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 2))
    print(json.dumps(rounded) if options.json else yaml.safe_dump(rounded, sort_keys=False))


if __name__ == "__main__":
    main()
