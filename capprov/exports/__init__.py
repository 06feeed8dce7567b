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


@dataclass(frozen=True)
class Export:
    write: Callable[[Pipeline, Path], list[Path]]
    description: str
    """For `capprov export --help`."""
    files: tuple[str, ...] = ()
    """Globs for the files that an earlier export of this kind may have left."""
    only_ours: bool = False
    """Whether no other tool gives files such names, so that they can be replaced whatever their origin."""


_TABLES = tuple(f"{table}.parquet" for stage in all_stages() for table in stage.tables)
EXPORTS = {
    "tables": Export(data.export_tables, "every finished table as Parquet", _TABLES),
    "adapters": Export(
        data.export_adapters, "each unlearning run's LoRA adapter, in peft's format", ("*/adapter_config.json",)
    ),
    "bins": Export(data.export_bins, "each map as a CSV in the published layout", ("zscored_*.csv",)),
    "figures": Export(data.export_figures, "every figure as PNG and PDF", ("*.png", "*.pdf")),
    "report": Export(data.export_report, "the HTML report"),
    "queries": Export(
        data.export_queries, "each benchmark's queries as JSONL that Bergson reads", ("queries_*.jsonl",)
    ),
    "scores": Export(
        data.export_scores,
        "one wide Parquet file: a row for each document, a score column for each benchmark",
        ("scores.parquet", "scores_partial.parquet"),
    ),
    "documents": Export(
        data.export_documents,
        "the working set as round-robin {id, text} JSONL shards",
        ("documents/shard_???_of_???.jsonl",),
        only_ours=True,
    ),
}


def export(pipeline: Pipeline, kind: str, out: Path) -> list[Path]:
    """Writes one kind of export into the folder `out`, which is made if need be, and returns the files.

    They appear only once all are written, and take the place of the study's earlier export of that kind.
    """
    if kind not in EXPORTS:
        raise CapprovError(f"unknown export {kind!r}. {suggest(kind, EXPORTS)}")
    require_apart_from_inputs(pipeline, [out])
    with reading(pipeline), draft_folder(out) as draft:
        names = [file.relative_to(draft).as_posix() for file in EXPORTS[kind].write(pipeline, draft)]
        require_apart_from_inputs(pipeline, [out / name for name in names])
        folder = _ExportFolder(pipeline.store, out)
        origin = _Origin(pipeline.study.name, kind, _scores_address(pipeline))
        outdated = folder.outdated(origin, draft, names)
        for name in names:
            publish(draft / name, out / name)
        for name in outdated:
            (out / name).unlink()
        folder.remember(origin, names)
    return [out / name for name in names]


class _Origin(NamedTuple):
    study: str
    kind: str
    scores: str | None
    """The address of the scores that the study then had."""

    def suits(self, other: "_Origin") -> bool:
        return self.study == other.study and (self.scores == other.scores or None in (self.scores, other.scores))


def _scores_address(pipeline: Pipeline) -> str | None:
    with suppress(CapprovError):
        return pipeline.output(DocumentScores.name).fingerprint
    return None


class _ExportFolder:
    """The store remembers which study and kind each exported file is of, so only those are ever deleted."""

    def __init__(self, store: Store, path: Path) -> None:
        self._store, self._path, self._ref = store, path, f"exports/{fingerprint(os.path.realpath(path))}"
        known = store.read_ref(self._ref) or {}
        self._origins = {name: _Origin(*own) for name, (own, stamp) in known.items() if stamp == self._stamp(name)}

    def _stamp(self, name: str) -> list[int] | None:
        """It changes when someone edits the file."""
        file = self._path / name
        return [file.stat().st_size, file.stat().st_mtime_ns] if file.is_file() else None

    def outdated(self, origin: _Origin, draft: Path, names: list[str]) -> set[str]:
        """The files of the earlier export that the new one lacks. Refuses to replace, or to mix with, any others."""
        own = {name for name, earlier in self._origins.items() if earlier[:2] == origin[:2]}
        alike = (file for glob in EXPORTS[origin.kind].files for file in self._path.glob(glob))
        others = {file.relative_to(self._path).as_posix() for file in alike}
        own |= others - self._origins.keys() if EXPORTS[origin.kind].only_ours else set()
        others |= {name for name in names if (self._path / name).exists()}
        others |= {name for name, earlier in self._origins.items() if not earlier.suits(origin)}
        same = filecmp.cmpfiles(draft, self._path, list((others - own).intersection(names)), shallow=False)[0]
        if strays := sorted(others - own - set(same)):
            raise CapprovError(
                f"{self._path} holds {first_few(strays)}, which this export would replace or be mixed with. Name "
                "another folder with --out, or remove them."
            )
        return own - set(names)

    def remember(self, origin: _Origin, names: list[str]) -> None:
        origins = self._origins | dict.fromkeys(names, origin)
        with suppress(OSError, CapprovError):  # the reader may have no right to write
            self._store.write_ref(self._ref, {name: [list(own), self._stamp(name)] for name, own in origins.items()})
