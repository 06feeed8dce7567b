"""Aggregation at the paper's scale against a bare DuckDB group-by, and the memory of 1,000 bootstrap draws.

    python -m benchmarks speed.aggregation [--documents N] [--json]

Each measurement has a process of its own.
"""

import argparse
import json
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capprov.analysis.distributions import distribution_tables, extreme_documents
from capprov.analysis.maps import Bins, aggregate_scores, map_columns
from capprov.analysis.noise import Evidence, read_blocks
from capprov.analysis.support import stability_tables
from capprov.files.opening import file_digest
from capprov.schemas.attribution import DOCUMENT_SCORES, EXACT_SCORES
from capprov.study.taxonomy import WEB_ORGANIZER

BENCHMARKS, PROJECTIONS, QUERIES, WAVE = ("a", "b", "c", "d"), 4, 10_000, 500
BINS = Bins.of(WEB_ORGANIZER)


def write_scores(path: Path, documents: int) -> None:
    """As `document_scores` does: one row group for each topic in each wave."""
    rng, per_bin = np.random.default_rng(0), -(-documents // len(BINS))
    topics, formats = pa.array(BINS.topics), pa.array(BINS.formats)
    with pq.ParquetWriter(path, DOCUMENT_SCORES, compression="zstd") as writer:
        for start in range(0, per_bin, WAVE):
            for own in np.arange(len(BINS)).reshape(24, 24):
                bins, ranks = (
                    axis.ravel() for axis in np.meshgrid(own, range(start, min(start + WAVE, per_bin)), indexing="ij")
                )
                shared = {
                    "doc_id": pa.array(bins * 10**7 + ranks).cast(pa.string()),
                    "topic": topics.take(bins),
                    "format": formats.take(bins),
                    "bin_id": bins + 1,
                    "token_count": rng.integers(512, 8192, len(bins)),
                    "rank": ranks,
                    "wave": ranks // WAVE,
                }
                tables = []
                for name in BENCHMARKS:
                    scores = rng.standard_normal((len(bins), PROJECTIONS), np.float32)
                    columns = {
                        "benchmark": pa.repeat(name, len(bins)),
                        "score": scores.mean(1),
                        "projection_scores": pa.FixedSizeListArray.from_arrays(scores.ravel(), PROJECTIONS),
                    }
                    tables.append(pa.table(shared | columns).select(DOCUMENT_SCORES.names).cast(DOCUMENT_SCORES))
                writer.write_table(pa.concat_tables(tables))


def bare_group_by(path: Path) -> None:
    duckdb.sql("SELECT benchmark, bin_id, avg(score) FROM read_parquet($1) GROUP BY ALL", params=[str(path)]).fetchall()


def aggregate(path: Path) -> None:
    for name, totals in aggregate_scores([path], len(BINS)).items():
        BINS.rows(map_columns(name, totals, BINS, np.ones(len(BINS))))


def bootstrap(path: Path) -> None:
    rng = np.random.default_rng(0)
    for name, blocks in read_blocks([path], len(BINS)).items():
        queries, projections = (rng.standard_normal((rows, len(BINS)), np.float32) for rows in (QUERIES, PROJECTIONS))
        stability_tables(name, Evidence(blocks, queries, projections), BINS, draws=1000)


def distributions(path: Path) -> None:
    distribution_tables([path])


def extremes(path: Path) -> None:
    extreme_documents([path], 3, EXACT_SCORES.empty_table())


def measure(work: Callable[[Path], object], path: Path, repeats: int) -> dict[str, float]:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work(path)
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
    return {"seconds": round(min(seconds), 3), "peak_gb": round(peak / 1e9, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=5_680_000)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    repeats = {bare_group_by: 3, aggregate: 3, file_digest: 1, bootstrap: 1, distributions: 1, extremes: 1}
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        path = Path(folder) / "document_scores.parquet"
        pool.submit(write_scores, path, arguments.documents).result()
        rows = pq.read_metadata(path).num_rows
        steps = {work.__name__: pool.submit(measure, work, path, times).result() for work, times in repeats.items()}
    ratio = round(steps["aggregate"]["seconds"] / steps["bare_group_by"]["seconds"], 2)
    if arguments.json:
        print(json.dumps({"rows": rows, "ratio": ratio, **steps}))
        return
    for name, found in steps.items():
        print(f"{name:15} {found['seconds']:7.2f} s {found['peak_gb']:5.2f} GB")
    print(f"{rows:,} rows: aggregation takes {ratio} times the bare group-by")


if __name__ == "__main__":
    main()
