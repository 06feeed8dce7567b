"""Runs a whole study in this process, without Dagster, and reads its tables."""

import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pyarrow as pa

from capprov.files.storage import DiskFull
from capprov.graph.graph import Built, Graph
from capprov.graph.planner import Failure, Planner, Step
from capprov.graph.stage import Reader, Stage
from capprov.messages import CapprovError, console, suggest
from capprov.messages.advice import on_this_study
from capprov.store import Output
from capprov.store.migration import ChangedDefaults

_MOST_TRIES = 3
StageListener = Callable[[Graph, str, list[Built], float], None]
"""A function that is called after each stage, with the graph, the stage's name, its outputs and the seconds taken."""


@dataclass
class WalkResult:
    outputs: dict[str, list[Built]] = field(default_factory=dict)
    """The outputs of each stage that was reached."""
    failures: list[Failure] = field(default_factory=list)
    errors: dict[str, Exception] = field(default_factory=dict)
    """For each stage that failed as a whole, the exception, so that a caller can catch it by its type."""
    complete: set[str] = field(default_factory=set)
    """The stages that have all their partitions and passed their blocking checks."""
    blocked: dict[str, CapprovError] = field(default_factory=dict)
    """The stages that could not start, each with the reason."""


class Walk:
    """One pass through the stages that builds what the store lacks. A failure stops only what depends on it."""

    def __init__(self, graph: Graph, frozen: Collection[str] = (), listener: StageListener | None = None) -> None:
        """The stages in `frozen` are never built. Later stages use whatever the store already has of them."""
        self.graph, self.frozen, self.listener = graph, frozen, listener
        self._made: set[str] = set()

    def build(self, until: str | None = None) -> WalkResult:
        graph = self.graph
        costly = [name for name in graph.order(until) if graph.stage(name).uses_gpu(graph.study)]
        if isinstance(graph.refusal, ChangedDefaults) and costly and not self.frozen:
            raise graph.refusal
        for _ in range(_MOST_TRIES):
            self.result = WalkResult()
            self._walk(graph.order(until))
            outputs = [built.output for stage in self.result.outputs.values() for built in stage]
            if self.result.failures and not all(output.exists for output in outputs):
                console.print("An input was damaged and is set aside. Building it again.")
            elif self._overtaken():
                console.print("More partitions were built meanwhile. Taking them in.")
            else:
                break
        graph.release_replaced(self.result.complete)
        return self.result

    def _overtaken(self) -> bool:
        """Whether another run has added partitions to a `partial` stage, so that later stages are out of date."""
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
        result, graph = self.result, self.graph
        graph.refresh()
        loops = graph.loops(waiting)
        self._walked_keys: dict[str, list[str]] = {}
        while waiting:
            self._build_stage(name := waiting.pop(0))
            if mistake := next((one for one in result.failures if graph.stage(one.stage).observes), None):
                result.blocked |= dict.fromkeys(waiting, CapprovError(mistake.cause))  # it should show at once
                break
            waiting[:0] = self._reopen_outgrown(loops.get(name, []))
        if result.blocked and not (result.failures or self.frozen):  # as when an input is lost during the walk
            result.failures += [Failure(name, "", str(cause)) for name, cause in result.blocked.items()][:1]

    def _reopen_outgrown(self, loop: list[str]) -> list[str]:
        """If a stage in `loop` has gained partitions, marks all its stages unfinished and gives them to build again."""
        if all(keys == self.graph.keys(name) for name in loop if (keys := self._walked_keys.get(name))):
            return []
        for name in loop:
            self._walked_keys.pop(name, None)
            self.result.complete.discard(name)
            self.result.blocked.pop(name, None)
        return loop

    def _build_stage(self, name: str) -> None:
        graph, start = self.graph, time.monotonic()
        try:
            step = Planner(graph, self.result.blocked).step(name)
        except CapprovError as error:
            step = Step(obstacle=error)
            self.result.failures.append(Failure(name, "", str(error)))
        if step.obstacle:
            self.result.blocked[name] = step.obstacle
            return
        self._walked_keys[name] = graph.keys(name)
        done = step.stored
        if step.todo and name not in self.frozen:
            done = {key: output for key, output in done.items() if key not in step.todo}
            for built in Planner(graph).build_each(name, step.todo, lambda key: self._build_partition(name, key)):
                if isinstance(built, Failure):
                    self.result.failures.append(built)
                elif output := graph.reuse(name, built.output.key or ""):  # the next run then need not read it
                    done[output.key or ""] = output
            graph.refresh()
        graph.store.release_copies()
        keys = graph.keys(name)
        outputs = [Built(done[key], done[key].fingerprint not in self._made) for key in keys if key in done]
        self.result.outputs[name] = outputs
        if self.listener:
            self.listener(graph, name, outputs, time.monotonic() - start)
        if len(outputs) == len(keys):
            self._run_checks(name)

    def _build_partition(self, name: str, key: str) -> Built:
        try:
            built = self.graph.build(name, key)
        except Exception as error:
            if len(self.graph.keys(name)) == 1 or isinstance(error, DiskFull):
                traceback.clear_frames(error.__traceback__)  # they would keep a model on the GPU
                self.result.errors[name] = error
            raise
        if not built.reused:
            self._made.add(built.output.fingerprint)
        return built

    def _run_checks(self, name: str) -> None:
        try:
            for check in self.graph.stage(name).checks:
                if not (result := self.graph.check(name, check)).passed:
                    if check.blocking:
                        raise CapprovError(f"failed the check {check.name}: {result.message}")
                    console.print(f"warning: {name}: {result.message}")
        except CapprovError as error:
            self.result.failures.append(Failure(name, "", str(error)))
        else:
            self.result.complete.add(name)


class Pipeline(Graph):
    def run(self, until: str | None = None) -> list[Built]:
        """Builds everything that is missing, in this process and without Dagster.

        After a failure it builds all that does not depend on it, and then raises an error with each cause.
        """
        result = Walk(self).build(until)
        for error in result.errors.values():
            if isinstance(error, DiskFull):
                raise error
        planner = Planner(self)
        fatal = [one for one in result.failures if not self.stage(one.stage).partial or planner.unusable(one.stage)]
        if len({one.cause for one in fatal}) == 1 and fatal[0].stage in result.errors:
            raise result.errors[fatal[0].stage]
        if fatal:
            raise CapprovError("\n".join(map(str, fatal)))
        for failure in result.failures:
            console.print(f"warning: going on without {failure}")
        return [built for stage in result.outputs.values() for built in stage]

    def table_files(self, table: str) -> list[Path]:
        """The Parquet files of a table, over all partitions. Refuses if any partition is missing."""
        return self._reader_of(table).table_files(table)

    def table(self, table: str, columns: list[str] | None = None) -> pa.Table:
        """A whole table in memory. Give DuckDB the `table_files` of one that grows with the corpus."""
        return self._reader_of(table).table(table, columns)

    def owner(self, table: str) -> str:
        """The name of the stage that writes this table."""
        owners = {own: name for name, stage in self.stages.items() for own in stage.tables}
        if table not in owners:
            raise CapprovError(f"this study has no table {table!r}. {suggest(table, owners)}")
        return owners[table]

    def _reader_of(self, table: str) -> Reader:
        graph = self.with_results_of(name := self.owner(table))
        if graph is not self and any(table not in output.receipt["rows"] for output in graph.outputs(name)):
            graph = self  # that release had no such table
        return Reader(graph, self.stage(name), whole=True)

    def with_results_of(self, name: str) -> Graph:
        """Gives this graph, or a view of an earlier capprov release's outputs if only those hold the whole stage."""
        if _has_all(self, name):
            return self
        earlier = self.cached("earlier", partial(_AsReleased, self.study, self.store, self.known_stages, self.file))
        if not _has_all(earlier, name):
            return self
        notice = "note: these are an earlier capprov's results, of the study as it was. `capprov run` renews them."
        self.cached("release notice", partial(console.print, on_this_study(notice, self.file, self.store.files.url)))
        return earlier


class _AsReleased(Graph):
    """A study whose addresses lead to the outputs that an earlier release built, until a run renews them."""

    def _address(self, stage: Stage) -> Output:
        ledger = self.cached("ledger", self.ledger.or_namesake)
        return ledger.released_output(stage.name, stage.key) or super()._address(stage)


def _has_all(graph: Graph, name: str) -> bool:
    try:
        return all(output.exists for output in graph.outputs(name))
    except CapprovError:
        return False
