"""Which outputs of a study are done, failed or missing, and why those that were once built are out of date."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from capprov.graph.graph import Graph
from capprov.messages import CapprovError, NotBuilt, first_few
from capprov.operations.inputs import MOST_CHANGES, look, quiet_unless_slow, read_only
from capprov.store import DamagedOutput, Output
from capprov.store.migration import LEFT_OUT


@dataclass
class StageStatus:
    name: str
    done: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    keys_known: bool = True
    notes: dict[str, list[str]] = field(default_factory=dict)
    """Each cause of a failure or of being out of date, with its keys."""

    @property
    def is_done(self) -> bool:
        return self.keys_known and not (self.failed or self.missing)

    def add(self, state: list[str], key: str, note: str | None = None) -> None:
        state.append(key)
        if note:
            self.notes.setdefault(note, []).append(key)


def study_status(graph: Graph) -> list[StageStatus]:
    """Looks at the corpus files, benchmarks and models as a run would, but changes nothing in the store."""
    return list(map(Survey(graph).stage, graph.order()))


def why_missing(graph: Graph, name: str) -> str:
    """A sentence, after a space, on the first thing that put a stage out of date. Empty if it was never built."""
    survey = Survey(graph)
    with quiet_unless_slow():
        for earlier in graph.order(name) if name in graph.stages and survey.graph.ledger.keys(name) else ():
            for note in survey.stage(earlier).notes:
                if note.startswith(("out of date", "failed")):
                    return f" {earlier}: {note.rstrip('.')}."
    return ""


class Survey:
    """Finds the status of stages, which must be asked for in order. Its `graph` sees the inputs as it found them."""

    def __init__(self, graph: Graph, look_at: Collection[str] | None = None) -> None:
        """With `look_at`, only those stages look at the inputs. The others are taken to see what they last saw."""
        self.look_at = graph.stages if look_at is None else look_at
        self.graph = view = read_only(graph)
        view.ledger = view.ledger.or_namesake()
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
            if self.graph.stage(name).observes and name in self.look_at:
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
        try:
            found = look(self.graph, status.name, key, last)
        except NotBuilt as error:
            status.add(status.missing, key, self._waiting(status.name, error) if last else None)
        except CapprovError as error:
            status.add(status.failed, key, f"failed: {error}")
        else:
            self.graph.adopt_observation(found.seen)
            self._place(status, key, found.seen, found.change)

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
            why = first_few(list(dict.fromkeys(self._changes(last.recipe, output.recipe, ()))), MOST_CHANGES)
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
                absent = LEFT_OUT.get(name)
                yield from self._changes(old.get(name, absent), new.get(name, absent), (*path, name))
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
