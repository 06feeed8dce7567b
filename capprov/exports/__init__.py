"""Files for other tools."""

import filecmp
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from capprov.exports import data
from capprov.exports.destinations import require_apart_from_inputs
from capprov.files.writing import draft_folder, publish
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, first_few, suggest
from capprov.operations.freshness import reading
from capprov.stages import all_stages
from capprov.stages.attribution.documents import DocumentScores
from capprov.store import Store, fingerprint


class Export(NamedTuple):
    write: Callable[[Pipeline, Path], None]
    description: str
    files: tuple[str, ...] = ()
    """Globs for the files that an earlier export of this kind may have left."""


_TABLES = tuple(f"{table}.parquet" for stage in all_stages() for table in stage.tables)
EXPORTS = {
    "tables": Export(data.export_tables, "every finished table as Parquet", _TABLES),
    "adapters": Export(data.export_adapters, "each unlearning run's LoRA adapter", ("*/adapter_config.json",)),
    "bins": Export(data.export_bins, "each map as a CSV in the published layout", ("zscored_*.csv",)),
    "figures": Export(data.export_figures, "every figure as PNG and PDF", ("*.png", "*.pdf")),
    "report": Export(data.export_report, "the HTML report"),
    "queries": Export(data.export_queries, "each benchmark's queries as JSONL for Bergson", ("queries_*.jsonl",)),
    "scores": Export(data.export_scores, "one wide Parquet file", ("scores.parquet", "scores_partial.parquet")),
    "documents": Export(data.export_documents, "the sample as JSONL shards", ("documents/shard_???_of_???.jsonl",)),
}


def export(pipeline: Pipeline, kind: str, out: Path) -> list[Path]:
    """Writes one kind of export into the folder `out`, which is made if need be, and returns the files.

    They appear only once all are written, and take the place of the study's earlier export of that kind.
    """
    if kind not in EXPORTS:
        raise CapprovError(f"unknown export {kind!r}. {suggest(kind, EXPORTS)}")
    require_apart_from_inputs(pipeline, [out])
    with reading(pipeline), draft_folder(out) as draft:
        EXPORTS[kind].write(pipeline, draft)
        names = sorted(file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file())
        require_apart_from_inputs(pipeline, [out / name for name in names])
        # The store remembers the origin of each exported file, so that only the study's own are ever deleted.
        ref = f"exports/{fingerprint(os.path.realpath(out))}"
        known = pipeline.store.read_ref(ref) or {}
        origins = {name: _Origin(*own) for name, (own, stamp) in known.items() if stamp == _stamp(out / name)}
        origin = _Origin(pipeline.study.name, kind, None)
        with suppress(CapprovError):
            origin = origin._replace(scores=pipeline.output(DocumentScores.name).fingerprint)
        earlier = _replaceable(origins, origin, draft, out, names)
        for name in names:
            publish(draft / name, out / name)
        for name in earlier - set(names):
            (out / name).unlink()
        origins |= dict.fromkeys(names, origin)
        with suppress(OSError, CapprovError):  # the reader may have no right to write
            pipeline.store.write_ref(ref, {name: [list(own), _stamp(out / name)] for name, own in origins.items()})
    return [out / name for name in names]


class _Origin(NamedTuple):
    study: str
    kind: str
    scores: str | None
    """The address of the scores that the study then had."""

    def suits(self, other: "_Origin") -> bool:
        return self.study == other.study and (self.scores == other.scores or None in (self.scores, other.scores))


def _stamp(file: Path) -> list[int] | None:
    """A value that changes when someone edits the file."""
    return [file.stat().st_size, file.stat().st_mtime_ns] if file.is_file() else None


def _replaceable(origins: dict[str, _Origin], origin: _Origin, draft: Path, out: Path, names: list[str]) -> set[str]:
    """The files of the study's earlier export of this kind. It refuses to replace, or to mix with, any others."""
    own = {name for name, earlier in origins.items() if earlier[:2] == origin[:2]}
    others = {file.relative_to(out).as_posix() for glob in EXPORTS[origin.kind].files for file in out.glob(glob)}
    if origin.kind == "documents":  # no other tool gives its files such names
        own |= others - origins.keys()
    others |= {name for name in names if (out / name).exists()}
    others |= {name for name, earlier in origins.items() if not earlier.suits(origin)}
    same = filecmp.cmpfiles(draft, out, list((others - own).intersection(names)), shallow=False)[0]
    if strays := sorted(others - own - set(same)):
        raise CapprovError(
            f"{out} holds {first_few(strays)}, which this export would replace or be mixed with. Name another folder "
            "with --out, or remove them."
        )
    return own
