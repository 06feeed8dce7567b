"""Builds a whole graph, step by step, finding each stage's partitions as it goes. No stock Dagster command does."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field

from capprov.graph.graph import Built, Graph
from capprov.graph.planner import Failure, Planner, Step
from capprov.messages import CapprovError
from capprov.store.migration import ChangedDefaults

_POLL_SECONDS = 2
_MOST_TRIES = 3


class Launcher(ABC):
    """Where a walk's partitions are built, and who hears of them."""

    @abstractmethod
    def launch(self, name: str, step: Step) -> None:
        """Starts on `step.todo`, which may be empty. It may move there stored keys that it finds damaged."""

    @abstractmethod
    def causes(self, name: str) -> dict[str, str] | None:
        """None while the stage is being built. Then, why each key failed that did."""

    @abstractmethod
    def say(self, message: str) -> None: ...

    @abstractmethod
    def announce(self, name: str, outputs: list[Built], seconds: float) -> None:
        """Hears of a stage that has ended."""


@dataclass
class WalkResult:
    outputs: dict[str, list[Built]] = field(default_factory=dict)
    """Of each stage that was reached."""
    failures: list[Failure] = field(default_factory=list)
    complete: set[str] = field(default_factory=set)
    """Stages that are whole and passed their blocking checks."""
    blocked: dict[str, CapprovError] = field(default_factory=dict)
    """Stages that were not reached, and why."""


class Walk:
    """Builds what is missing. A failure stops only what depends on it."""

    def __init__(self, graph: Graph, launcher: Launcher, frozen: Collection[str] = ()) -> None:
        """The stages in `frozen` are taken as they are."""
        self.graph, self.launcher, self.frozen = graph, launcher, frozen
        self._made: set[str] = set()

    def build(self, until: str | None = None) -> WalkResult:
        graph = self.graph
        costly = [name for name in graph.order(until) if graph.stage(name).uses_gpu(graph.study)]
        if isinstance(graph.refusal, ChangedDefaults) and costly and not self.frozen:
            raise graph.refusal
        for _ in range(_MOST_TRIES):
            self.result = WalkResult()
            self._walk(self.graph.order(until))
            outputs = [built.output for stage in self.result.outputs.values() for built in stage]
            if self.result.failures and not all(output.exists for output in outputs):
                self.launcher.say("An input was damaged and is set aside. Building it again.")
            elif self._overtaken():
                self.launcher.say("More partitions were built meanwhile. Taking them in.")
            else:
                break
        for name in self.graph.ledger.stages() - set(self.graph.stages):  # turned off in the study
            self.graph.ledger.keep_only(name, [])
        return self.result

    def _overtaken(self) -> bool:
        """Whether other runs have added to an incomplete stage, and so moved the addresses of what follows it."""
        graph, reached = self.graph, self.result.outputs
        graph.refresh()
        try:
            grown = any(
                sum(output.exists for output in graph.outputs(name)) > len(reached[name])
                for name in reached.keys() - self.result.complete
                if graph.stage(name).partial
            )
        except CapprovError:
            return False
        moved = (not graph.find(name, built.output.key or "") for name in reached for built in reached[name])
        return grown and (bool(self.result.failures) or any(moved))

    def _walk(self, waiting: list[str]) -> None:
        result, started = self.result, dict[str, tuple[Step, float]]()
        self.graph.refresh()
        limits = [stage.limits for stage in map(self.graph.stage, waiting) if stage.limits]
        loops = [[name for name in waiting if self.graph.stage(name).partitions in own] for own in limits]
        self._walked_keys = {name: list[str]() for loop in loops for name in loop}
        while waiting or started:
            for name in list(started):
                if (causes := self.launcher.causes(name)) is not None:
                    self._finish(name, *started.pop(name), causes)
            if mistake := next((f for f in result.failures if self.graph.stage(f.stage).observes), None):
                result.blocked |= dict.fromkeys(waiting, CapprovError(mistake.cause))  # it should show at once
                waiting = []
            else:
                for loop in loops:
                    if {*waiting, *started}.isdisjoint(loop):
                        waiting[:0] = self._reopen_outgrown(loop)
            unfinished = {*waiting, *started}
            if name := next((name for name in waiting if unfinished.isdisjoint(self.graph.deps(name))), ""):
                waiting.remove(name)
                since = time.monotonic()
                if step := self._start(name):
                    started[name] = step, since
            elif started:
                time.sleep(_POLL_SECONDS)
        if result.blocked and not (result.failures or self.frozen):  # as when an input is lost during the walk
            result.failures += [Failure(name, "", str(cause)) for name, cause in result.blocked.items()][:1]

    def _reopen_outgrown(self, loop: list[str]) -> list[str]:
        """The stages along one stage's limited dimensions, if one has gained keys since it was walked."""
        if all(keys == self.graph.keys(name) for name in loop if (keys := self._walked_keys[name])):
            return []
        for name in loop:
            self._walked_keys[name] = []
            self.result.complete.discard(name)
            self.result.blocked.pop(name, None)
        return loop

    def _start(self, name: str) -> Step | None:
        try:
            step = Planner(self.graph, self.result.blocked).step(name)
        except CapprovError as error:
            step = Step(obstacle=error)
            self.result.failures.append(Failure(name, "", str(error)))
        if step.obstacle:
            self.result.blocked[name] = step.obstacle
            return None
        if name in self._walked_keys:
            self._walked_keys[name] = self.graph.keys(name)
        if name in self.frozen:
            step.todo, step.frozen = [], True
        if step.stored and not step.todo and self.graph.needs_checking(name):
            step.todo = list(step.stored)
        self.launcher.launch(name, step)
        return step

    def _finish(self, name: str, step: Step, since: float, causes: dict[str, str]) -> None:
        graph, done = self.graph, dict(step.stored)
        if step.todo:
            graph.refresh()
        for key in step.todo:
            # An observing stage that fails still has its earlier output.
            if output := None if graph.stage(name).observes and key in causes else graph.find(name, key):
                if key not in done or done[key].fingerprint != output.fingerprint:
                    self._made.add(output.fingerprint)
                done[key] = output
            else:
                done.pop(key, None)
                cause = causes.get(key, "the study or the store changed while this was built. Run again.")
                graph.note_failure(name, key, cause)
                self.result.failures.append(Failure(name, key, cause))
        graph.store.release_copies()
        keys = graph.keys(name)
        outputs = [Built(done[key], done[key].fingerprint not in self._made) for key in keys if key in done]
        self.result.outputs[name] = outputs
        self.launcher.announce(name, outputs, time.monotonic() - since)
        if len(done) == len(keys):
            graph.ledger.keep_only(name, graph.possible_keys(name))  # or `clean` would take waves that are wanted later
            self._run_checks(name, causes.get(""))

    def _run_checks(self, name: str, cause: str | None) -> None:
        """`cause` is why the stage's run failed, which is all there is to tell if it died during a check."""
        try:
            for check in self.graph.stage(name).checks:
                if not (result := self.graph.check(name, check)).passed:
                    if check.blocking:
                        verdict = f"failed the check {check.name}: {result.message}"
                        self.result.failures.append(Failure(name, "", verdict))
                        return
                    self.launcher.say(f"warning: {name}: {result.message}")
        except CapprovError as error:
            self.result.failures.append(Failure(name, "", cause or str(error)))
        else:
            self.result.complete.add(name)
