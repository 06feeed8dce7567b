"""Decides which partitions are ready to build. Notebooks, the command line and Dagster all ask this one class."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from capprov.files.storage import DiskFull, Unreachable
from capprov.graph.graph import Graph
from capprov.messages import CapprovError, NotBuilt, console, describe_error, progress, raise_if_interrupted
from capprov.store import Output

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Failure:
    stage: str
    key: str
    cause: str
    trace: str = ""
    """The traceback of a crash, as text. The exception is not kept, since its frames would keep a model on the GPU."""
    transient: bool = False
    """Whether trying again may help."""

    def __str__(self) -> str:
        return f"{self.stage}{f'[{self.key}]' if self.key else ''}: {self.cause}"


@dataclass
class Step:
    """One stage's partitions that are already stored, and those that are ready to build."""

    stored: dict[str, Output] = field(default_factory=dict)
    todo: list[str] = field(default_factory=list)
    obstacle: CapprovError | None = None
    """The reason why none of the stage's partitions is ready, if none is."""


class Planner:
    """Says what is ready to build. It remembers what it finds in the store, so make a new one after a build."""

    def __init__(self, graph: Graph, blocked: Mapping[str, CapprovError] | None = None) -> None:
        """`blocked` holds stages that must not be used even though the store may have them."""
        self.graph = graph
        self._unusable: dict[str, CapprovError | None] = dict(blocked or {})

    def block(self, name: str, cause: CapprovError) -> None:
        self._unusable[name] = cause

    def unusable(self, name: str) -> CapprovError | None:
        """Why a stage that reads all of this one cannot start: it lacks partitions, or fails a blocking check."""
        if name not in self._unusable:
            try:
                self._unusable[name] = self._lacking(name, self.graph.usable_keys(name)) or self._failed_check(name)
            except CapprovError as error:
                self._unusable[name] = error
        return self._unusable[name]

    def obstacle(self, name: str, key: str | None = None) -> CapprovError | None:
        """Why a partition cannot be built now, or None if it can. Without a key, what holds up the whole stage."""
        partitions = self.graph.stage(name).partitions
        for dep in self.graph.deps(name):
            if partitions is None or self.graph.stage(dep).partitions is not partitions:
                problem = self.unusable(dep)
            else:
                problem = self._unusable.get(dep) if key is None else self._lacking(dep, [key])
            if problem:
                return problem
        return None

    def step(self, name: str) -> Step:
        if obstacle := self.obstacle(name):
            return Step(obstacle=obstacle)
        obstacles = {key: self.obstacle(name, key) for key in self.graph.keys(name)}
        ready = [key for key, obstacle in obstacles.items() if not obstacle]
        if obstacles and not ready:
            return Step(obstacle=next(iter(obstacles.values())))
        stored = {key: output for key in ready if (output := self.graph.find(name, key))}
        return Step(stored, [key for key in ready if self.graph.stage(name).observes or key not in stored])

    def build_each(self, name: str, keys: list[str], build: Callable[[str], _Result]) -> Iterator[_Result | Failure]:
        """Calls `build` for each key in turn. A partition that fails or is not ready does not stop the others."""
        crashed, full_disk = False, ""
        with progress(name, len(keys) if len(keys) > 1 else None, "partitions") as advance:
            for key in keys:
                result: _Result | Failure = Failure(name, key, full_disk)
                try:
                    if key not in self.graph.keys(name):
                        raise CapprovError(f"the study no longer has the partition {key!r}. Reload the definitions.")
                    if not full_disk:
                        if obstacle := self.obstacle(name, key):
                            raise obstacle
                        result = build(key)
                except Exception as error:
                    raise_if_interrupted(error)
                    trace = "" if isinstance(error, CapprovError) else traceback.format_exc()
                    if trace and not crashed:
                        console.print(trace)
                    crashed, full_disk = crashed or bool(trace), str(error) if isinstance(error, DiskFull) else ""
                    transient = bool(trace) or isinstance(error, Unreachable)
                    result = Failure(name, key, describe_error(error), trace, transient)
                    if not isinstance(error, NotBuilt):
                        self.graph.note_failure(name, key, result.cause)
                yield result
                advance(1)

    def _lacking(self, name: str, keys: list[str]) -> CapprovError | None:
        try:
            return next((NotBuilt(name, key or None) for key in keys if not self.graph.output(name, key).exists), None)
        except CapprovError as error:
            return error

    def _failed_check(self, name: str) -> CapprovError | None:
        for check in self.graph.stage(name).checks:
            if check.blocking and not (result := self.graph.check(name, check)).passed:
                return CapprovError(f"{name} failed the check {check.name}: {result.message}")
        return None
