"""Which outputs of a study are done, failed or missing, and why those that were once built are out of date."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from capprov.graph.graph import Graph
from capprov.messages import CapprovError, NotBuilt, first_few
from capprov.store import DamagedOutput, Output, Store
from capprov.store.ledger import all_ledgers

_MOST_CHANGES = 3


@dataclass
class StageStatus:
    name: str
    done: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    keys_known: bool = True
    notes: dict[str, list[str]] = field(default_factory=dict)
    """Each cause of a failure or of being out of date, with its keys."""

    def add(self, state: list[str], key: str, note: str | None = None) -> None:
        state.append(key)
        if note:
            self.notes.setdefault(note, []).append(key)


def study_status(graph: Graph) -> list[StageStatus]:
    """Looks at the corpus files, benchmarks and models as a run would, but changes nothing in the store."""
    view = Graph(graph.study, Store(graph.store.files.url, read_only=True), graph.known_stages, graph.file)
    if not view.ledger.stages():  # the study file may have moved
        view.ledger = next((old for old in all_ledgers(view.store) if old.name == graph.study.name), view.ledger)
    survey = _Survey(view)
    return [survey.stage(name) for name in view.order()]


class _Survey:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.changed: dict[str, str] = {}
        """The stage of each fingerprint that replaces an earlier one."""
        self.outdated: set[str] = set()

    def stage(self, name: str) -> StageStatus:
        status = StageStatus(name)
        try:
            keys = self.graph.keys(name)
        except CapprovError as error:
            status.keys_known = False
            if self.graph.ledger.keys(name):
                status.notes[self._waiting(name, error)] = [""]
            return status
        for key in keys:
            if self.graph.stage(name).observes:
                self._observed(status, key)
            else:
                self._derived(status, key)
        if status.done == [""]:
            self._check(status)
        return status

    def _check(self, status: StageStatus) -> None:
        for check in self.graph.stage(status.name).checks:
            try:
                verdict = self.graph.check(status.name, check)
            except CapprovError:
                continue  # it reads another stage, whose line says what is wrong
            if not verdict.passed:
                kind = f"failed the check {check.name}" if check.blocking else "warning"
                status.notes[f"{kind}: {verdict.message}"] = [""]

    def _waiting(self, name: str, error: CapprovError) -> str:
        self.outdated.add(name)
        cause = next((dep for dep in self.graph.deps(name) if dep in self.outdated), None)
        if cause is None and not isinstance(error, NotBuilt):
            return str(error)
        return f"may be out of date: {cause or getattr(error, 'stage', '')} must be built first"

    def _observed(self, status: StageStatus, key: str) -> None:
        last = self._last_built(status.name, key)
        with TemporaryDirectory() as folder:
            try:
                seen, _ = self.graph.observe_into(status.name, key, Path(folder))
            except NotBuilt as error:
                status.add(status.missing, key, self._waiting(status.name, error) if last else None)
                return
            except CapprovError as error:
                status.add(status.failed, key, f"failed: {error}")
                return
            self.graph.adopt_observation(seen)
            changed = last and last.fingerprint != seen.fingerprint
            self._place(status, key, seen, self._changed_rows(last, Path(folder)) if last and changed else None)

    def _derived(self, status: StageStatus, key: str) -> None:
        last = self._last_built(status.name, key)
        try:
            output = self.graph.output(status.name, key)
        except CapprovError as error:
            if failure := self.graph.failure(status.name, key):
                status.add(status.failed, key, f"failed: {failure}")
            else:
                status.add(status.missing, key, self._waiting(status.name, error) if last else None)
            return
        why = None
        if last and last.fingerprint != output.fingerprint:
            why = first_few(list(dict.fromkeys(self._changes(last.recipe, output.recipe, ()))), _MOST_CHANGES)
        self._place(status, key, output, why)

    def _place(self, status: StageStatus, key: str, output: Output, why: str | None) -> None:
        if why:
            self.changed[output.fingerprint] = status.name
        try:
            if output.inspect():
                status.add(status.done, key)
                return
        except DamagedOutput as error:
            status.add(status.missing, key, str(error))
            return
        if failure := self.graph.failure(status.name, key):
            status.add(status.failed, key, f"failed: {failure}")
            return
        status.add(status.missing, key, why and f"out of date: {why}")
        if why:
            self.outdated.add(status.name)

    def _last_built(self, name: str, key: str) -> Output | None:
        address = self.graph.ledger.entry(name, key).built
        receipt = self.graph.store.read_receipt(name, address) if address else None
        return Output(self.graph.store, name, key, receipt["recipe"], address) if address and receipt else None

    def _changes(self, old: Any, new: Any, path: tuple[str, ...]) -> Iterator[str]:
        """How two recipes differ, with upstream stages in place of their fingerprints."""
        if old == new:
            return
        if isinstance(old, dict) and isinstance(new, dict):
            for name in {**old, **new}:
                yield from self._changes(old.get(name), new.get(name), (*path, name))
            return
        upstream = [self.changed[v] for v in (new if isinstance(new, list) else [new]) if str(v) in self.changed]
        setting = ".".join(path[1:])
        if path == ("version",):
            yield "this version of capprov computes it differently"
        elif upstream:
            yield from (f"{stage} changed" for stage in upstream)
        elif max(len(json.dumps(old)), len(json.dumps(new))) > 32:
            yield f"{setting} changed"
        else:
            yield f"{setting} was {json.dumps(old)} and is now {json.dumps(new)}"

    def _changed_rows(self, last: Output, folder: Path) -> str:
        """Names the files, items or models that differ from when the stage last looked."""
        table, schema = next(iter(self.graph.stage(last.stage).tables.items()), ("", pa.schema([])))
        try:
            old, new = last.table(table).to_pylist(), pq.read_table(folder / f"{table}.parquet").to_pylist()
        except (CapprovError, OSError, ValueError):
            return "its inputs or their settings changed"
        # The first text column that tells the rows apart names them.
        texts = [column.name for column in schema if pa.types.is_string(column.type)]
        label = max(texts or schema.names, key=lambda name: len({row[name] for row in old + new}) >= len(new))
        before, after = ({str(row[label]): row for row in rows} for rows in (old, new))
        kinds = {
            "added": [name for name in after if name not in before],
            "removed": [name for name in before if name not in after],
            "changed": [name for name in after if name in before and after[name] != before[name]],
        }
        parts = [f"{label} {first_few(names, _MOST_CHANGES)} {kind}" for kind, names in kinds.items() if names]
        return "; ".join(parts) or "its inputs or their settings changed"
