"""Which outputs of a study are done, failed or missing, and why those that were once built are out of date."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from capprov.graph.graph import Graph
from capprov.messages import CapprovError, NotBuilt, first_few
from capprov.operations.inputs import MOST_CHANGES, look, quiet_unless_slow, read_only
from capprov.store import DamagedOutput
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
            state, note = self._partition(status, key)
            state.append(key)
            if note:
                status.notes.setdefault(note, []).append(key)
        for check in self.graph.stage(name).checks if status.done == [""] else ():
            with suppress(CapprovError):  # it reads another stage, whose line says what is wrong
                if not (verdict := self.graph.check(name, check)).passed:
                    kind = f"failed the check {check.name}" if check.blocking else "warning"
                    status.notes[f"{kind}: {verdict.message}"] = [""]
        return status

    def _waiting(self, name: str, error: CapprovError) -> str:
        self.outdated.add(name)
        cause = next((dep for dep in self.graph.deps(name) if dep in self.outdated), None)
        if cause is None and not isinstance(error, NotBuilt):
            return str(error)
        return f"may be out of date: {cause or getattr(error, 'stage', '')} must be built first"

    def _partition(self, status: StageStatus, key: str) -> tuple[list[str], str | None]:
        """Which of the status's lists a partition belongs in, and the cause if it failed or is out of date."""
        graph, name, why = self.graph, status.name, None
        last, looks = graph.ledger.last_output(name, key), graph.stage(name).observes and name in self.look_at
        try:
            if looks:
                graph.adopt_observation((found := look(graph, name, key, last)).seen)
            output = graph.output(name, key)
        except CapprovError as error:
            if failure := (not isinstance(error, NotBuilt) and str(error)) if looks else graph.failure(name, key):
                return status.failed, f"failed: {failure}"
            return status.missing, self._waiting(name, error) if last else None
        if last and last.fingerprint != output.fingerprint:
            changes = list(dict.fromkeys(self._changes(last.recipe, output.recipe, ())))
            why = found.change if looks else first_few(changes, MOST_CHANGES)
            self.changed[output.fingerprint] = name
        try:
            if output.inspect():
                return status.done, None
        except DamagedOutput as error:
            return status.missing, str(error)
        if failure := graph.failure(name, key):
            return status.failed, f"failed: {failure}"
        if why:
            self.outdated.add(name)
        return status.missing, why and f"out of date: {why}"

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
