"""Blocking checks of the corpus stages. Each reads what was stored, by another route than the stage that wrote it."""

from pathlib import Path

import pyarrow.parquet as pq
import xxhash

from capprov.files.database import connect
from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Check, CheckResult

_IDENTITY = ("doc_id", "text_hash", "source_file", "source_row")


def _first_row(pipeline: Pipeline, query: str, **views: list[Path]) -> tuple | None:
    with pipeline.store.scratch() as folder, connect(views, spill=folder) as db:
        return db.execute(query).fetchone()


def repeated_id(pipeline: Pipeline, files: list[Path]) -> str | None:
    """Grouping by a hash is cheaper, and the ids themselves need a look only if two hashes meet."""
    for grouping in ("hash(doc_id)", "doc_id"):
        row = _first_row(pipeline, f"SELECT {grouping} FROM ids GROUP BY ALL HAVING count(*) > 1 LIMIT 1", ids=files)
        if row is None:
            return None
    return str(row[0]) if row else None


def _ids_are_unique(pipeline: Pipeline) -> CheckResult:
    repeated = repeated_id(pipeline, pipeline.table_files("dedup_manifest"))
    return CheckResult(repeated is None, "every id has one row" if repeated is None else f"{repeated!r} has two rows")


def _identity(files: list[Path]) -> list[str]:
    """Digests of the identifying columns, which do not depend on how the rows are cut into files."""
    digests = {name: xxhash.xxh3_128() for name in _IDENTITY}
    for path in files:
        with pq.ParquetFile(path) as file:
            for piece in file.iter_batches(2**17, columns=list(_IDENTITY)):
                for name in ("doc_id", "source_file"):
                    digests[name].update(b"\xff".join([*piece[name].cast("string").cast("binary").to_pylist(), b""]))
                for name in ("text_hash", "source_row"):
                    digests[name].update(piece[name].to_numpy().tobytes())
    return [digest.hexdigest() for digest in digests.values()]


def _sidecars_match_sources(pipeline: Pipeline) -> CheckResult:
    manifest = pipeline.output("dedup_manifest")
    for batch in pipeline.keys("enriched_sidecars"):
        sidecars = pipeline.output("enriched_sidecars", batch).table_files("enriched_sidecars")
        expected, found = _identity([manifest.file(f"dedup_manifest/{batch}.parquet")]), _identity(sidecars)
        if differing := [name for name, a, b in zip(_IDENTITY, expected, found, strict=True) if a != b]:
            return CheckResult(False, f"the sidecars of {batch} differ from the scan of its files in {differing[0]}")
    return CheckResult(True, "every sidecar has the ids, texts and rows of its file's first copies")


def _sample_is_deduplicated(pipeline: Pipeline) -> CheckResult:
    stray = _first_row(
        pipeline,
        f"SELECT doc_id FROM plan ANTI JOIN firsts USING ({', '.join(_IDENTITY)}) LIMIT 1",
        plan=pipeline.table_files("sampling_plan"),
        firsts=pipeline.table_files("dedup_manifest"),
    )
    if stray:
        return CheckResult(False, f"{stray[0]!r} was sampled, but is not a first copy in the dedup manifest")
    return CheckResult(True, "every sampled document is a first copy in the dedup manifest")


IDS_ARE_UNIQUE = Check("ids_are_unique", "No id has two rows.", _ids_are_unique)
SIDECARS_MATCH_SOURCES = Check(
    "sidecars_match_sources", "Every sidecar lists exactly the first copies in its source.", _sidecars_match_sources
)
SAMPLE_IS_DEDUPLICATED = Check(
    "sample_is_deduplicated", "Every sampled document is in the dedup manifest.", _sample_is_deduplicated
)
