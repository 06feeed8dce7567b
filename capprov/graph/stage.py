"""A stage, and its view of the stages before it. One class gives a Dagster step, SQL tables and a line of `status`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import pyarrow as pa

from capprov.graph.declarations import Addresses, Declaration, Inputs, Summary
from capprov.graph.keys import STUDY, key_names, look_up
from capprov.messages import NotBuilt, WiringError, suggest
from capprov.schemas import read_columns, write_table
from capprov.store import Output, Recipe
from capprov.study import Study

_Value = TypeVar("_Value")
Facts = dict[str, Any]
"""JSON values about a finished output, such as counts and rates. The UI shows them."""


@dataclass(frozen=True)
class Partitions:
    """One dimension that stages are split along. Keys hold only letters, digits, `_`, `-` and `.`."""

    name: str
    keys: Callable[[Any], list[str]]
    """It is given a `Reader` of the stage `found_by`, or without one the study."""
    found_by: type[Stage] | None = None
    planned: Callable[[Study], list[str]] | None = None
    """With `found_by`, the keys that the study file allows. Each is a whole key, or the part before its last `-`."""


@dataclass(frozen=True)
class CheckResult:
    passed: bool
    message: str


@dataclass(frozen=True)
class Check:
    name: str
    description: str
    test: Callable[[Any], CheckResult]
    blocking: bool


def check(description: str, blocking: bool = True) -> Callable[[Callable[[Any], CheckResult]], Check]:
    """Makes a method a test of an unpartitioned stage's output. A blocking one that fails stops all that follows."""
    if not isinstance(description, str):
        raise WiringError('write `@check("what it tests")`')
    return lambda test: Check(test.__name__, description, test, blocking)


class Stage(Inputs, ABC):
    """A step of the graph; an instance is one partition of it.

    The UI shows the docstring: a short first line on what it holds, and then what a row is.

    Modules that define stages load with the definitions, so they import torch and other slow libraries in `build`.
    """

    name: ClassVar[str] = ""
    asset: ClassVar[str] = ""
    """The asset that the UI shows it as part of. Without one it runs inside the assets that need it."""
    version: ClassVar[int] = 1
    """Raise it when the code gives other results for the same recipe."""
    tables: ClassVar[Mapping[str, pa.Schema]] = {}
    """Tables of `capprov sql`, checked before publishing. The first is the one that the UI previews."""
    refines: ClassVar[tuple[str, ...]] = ()
    """Those of its tables that, where it is on, take the place of an earlier stage's of the same name."""
    partitions: ClassVar[Partitions | None] = None
    after: ClassVar[tuple[type[Stage], ...]] = ()
    """Stages that it waits for, where they are on, but does not read."""
    only_if: ClassVar[Any] = STUDY
    """A key that must be set or true for it to be on. It is also off when an input that it requires is."""
    gpu: ClassVar[bool] = False
    observes: ClassVar[bool] = False
    """True for a stage that looks at the outside world. It runs every time and is addressed by the rows and files
    that it writes. Its recipe only names what it looks at."""
    interim: ClassVar[bool] = False
    """True if it only prepares work for later stages, and is in no recipe of a result: the report's neither."""
    partial: ClassVar[bool] = False
    """True if later stages may go on with the partitions that `usable` names."""
    limits: ClassVar[tuple[Partitions, ...]] = ()
    """Dimensions, its own among them, of which the study has only the keys that `wanted` names. Its outputs can add
    keys, so a walk repeats the stages along them until none is added. Stages that join those wait for it."""
    named_by_path: ClassVar[bool] = False
    """True if the study names its files by path, so that they are fetched and checked before any other build."""
    pages: ClassVar[tuple[str, ...]] = ()
    """Its files that are copied to `reports/<study>/`, a place that stays the same."""
    announces: ClassVar[bool] = False
    """True if a run ends by printing its `summary.txt`, or without one its `summary.md`."""
    checks: ClassVar[tuple[Check, ...]] = ()

    def __init_subclass__(cls) -> None:
        known = [name for name in vars(Stage) if not name.startswith("_")]
        for name, value in vars(cls).items():
            if not (name.startswith("_") or name in known or hasattr(type(value), "__get__") or type(value) is Check):
                raise WiringError(f"{cls.__name__}.{name} is neither a declaration nor known. {suggest(name, known)}")
            if isinstance(value, Declaration) and name in (*known, *vars(Inputs), "key", "store"):
                raise WiringError(f"{cls.__name__}.{name}: every stage has a {name!r}, so choose another name")
            if name not in known and (hooks := get_close_matches(name, ["enabled", "uses_gpu", "usable"], cutoff=0.85)):
                raise WiringError(f"{cls.__name__}.{name} would never be called. Did you mean {hooks[0]!r}?")
        if not (cls.name or cls.__name__.startswith("_")):
            raise WiringError(f"{cls.__name__} has no `name`. A base for other stages starts with an underscore.")
        if not isinstance(cls.after, tuple):
            raise WiringError(f"{cls.__name__}.after must be a tuple of stages")
        for earlier in cls.after:
            _require_stage(earlier)
        cls.checks += tuple(value for value in vars(cls).values() if isinstance(value, Check))
        if cls.checks and cls.partitions:
            raise WiringError(f"{cls.__name__} has partitions, so its checks belong on a stage that joins them")

    def __init__(self, graph: Addresses, key: str = "") -> None:
        super().__init__(graph, key, self.partitions)

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return bool(look_up(study, key_names(cls.only_if)))

    @classmethod
    def uses_gpu(cls, study: Study) -> bool:
        return cls.gpu

    @classmethod
    def waits_for(cls, study: Study) -> tuple[type[Stage], ...]:
        return cls.after

    @abstractmethod
    def build(self, out: Path) -> Facts:
        """Writes the output into the empty local folder `out`. The UI shows any `summary.md`."""

    def usable(self, missing: list[str]) -> list[str]:
        """The keys that later stages use while these are missing. It raises NotBuilt if there are none."""
        raise NotBuilt(self.name, missing[0])

    def wanted(self, keys: list[str]) -> list[str]:
        """Of a dimension that it `limits`."""
        return keys

    @classmethod
    def most_rounds(cls, study: Study) -> int:
        """How often a stage that `limits` a dimension may add partitions to it."""
        return 1

    def recipe(self, without: Collection[Declaration[Any]] = ()) -> dict[str, Any]:
        told_apart = not self.partitions or any(
            isinstance(part, Summary) or (isinstance(part, Input) and part.stage.partitions is self.partitions)
            for part in self.all_declarations(self._graph.study)
        )
        return super().recipe(without) | ({} if told_apart else {"key": self.key})

    @property
    def own(self) -> Output:
        """Its own output, for checkpoints and checks."""
        return self.sibling(self.key)

    def sibling(self, key: str) -> Output:
        """Another partition of this stage."""
        return self._graph.output(self.name, key)

    def upstream_addresses(self) -> Iterator[tuple[type[Stage], list[str]]]:
        """Every stage that it comes from, but for the interim ones."""
        graph = self._graph
        for name in (name for name in graph.order(self.name)[:-1] if not graph.stages[name].interim):
            addresses = [graph.output(name, key).fingerprint for key in graph.keys(name)]
            yield graph.stages[name], addresses

    def write_tables(self, out: Path, /, **tables: Any) -> None:
        """Each as a list of rows or a mapping of columns."""
        for table, data in tables.items():
            write_table(out / f"{table}.parquet", data, self.schema(table))

    @classmethod
    def schema(cls, table: str) -> pa.Schema:
        if table not in cls.tables:
            raise WiringError(f"{cls.name} has no table {table!r}. {suggest(table, cls.tables)}")
        return cls.tables[table]


def _require_stage(stage: Any) -> None:
    if not (isinstance(stage, type) and issubclass(stage, Stage) and stage.name):
        raise WiringError(f"expected the class of a stage, not {stage!r}")


class Reader:
    """The outputs of one stage. It has none if the stage is off."""

    def __init__(self, graph: Addresses, stage: type[Stage], only: str | None = None, whole: bool = False) -> None:
        """`only` limits it to one partition. `whole` asks for all partitions, where some would do."""
        self._graph, self.stage, self._only, self._whole = graph, stage, only, whole
        self.on = stage.name in graph.stages

    @property
    def keys(self) -> list[str]:
        if not self.on or self._only is not None:
            return [self._only] if self.on and self._only else []
        return self.all_keys if self._whole else self._graph.usable_keys(self.stage.name)

    @property
    def all_keys(self) -> list[str]:
        """Those that a `partial` stage lacks too."""
        return self._graph.keys(self.stage.name)

    def __getitem__(self, key: str) -> Output:
        if self._only not in (None, key):
            raise WiringError(f"the partition {self._only!r} cannot read {self.stage.name}[{key}]")
        if bool(key) != bool(self.stage.partitions):
            raise WiringError(f"{self.stage.name} has {'no ' if key else ''}partitions, and was asked for {key!r}")
        return self._graph.output(self.stage.name, key)

    @property
    def output(self) -> Output:
        """The only one, or that of the same partition."""
        return self[self._only or ""]

    @property
    def outputs(self) -> list[Output]:
        return [self[key] for key in self.keys]

    def table_files(self, table: str) -> list[Path]:
        self.stage.schema(table)
        return [path for output in self.outputs for path in output.table_files(table)]

    def table(self, table: str, columns: list[str] | None = None) -> pa.Table:
        """A whole table in memory. Give DuckDB the `table_files` of one that grows with the corpus."""
        empty = self.stage.schema(table).empty_table()
        parts = [read_columns(path, columns) for path in self.table_files(table)]
        return pa.concat_tables(parts or [empty.select(columns) if columns else empty])

    def rows(self, table: str, columns: list[str] | None = None) -> list[dict[str, Any]]:
        return self.table(table, columns).to_pylist()

    def cached(self, name: Any, compute: Callable[[], _Value]) -> _Value:
        """Remembers a value derived from this stage, for all partitions that read it."""
        return self._graph.cached((self.stage.name, name), compute)

    def recipe(self, key: str = "", without: Collection[Declaration[Any]] = ()) -> dict[str, Any]:
        """Part of the stage's recipe, with its version, for a reader on which the rest has no effect."""
        return self.stage(self._graph, key).recipe(without) | {"code": self.stage.version}


class Input(Declaration[Reader]):
    """An earlier stage. Where both have the same partitions, each partition sees only its own."""

    def __init__(self, stage: type[Stage], through: Declaration[Any] | None = None, optional: bool = False) -> None:
        """An optional one may be off."""
        super().__init__(through)
        _require_stage(stage)
        self.source = self.stage = stage
        self.optional = optional

    def _matches(self, inputs: Inputs) -> bool:
        return self.stage.partitions is not None and self.stage.partitions is inputs._dimension

    def read(self, inputs: Inputs) -> Reader:
        return Reader(inputs._graph, self.stage, inputs.key if self._matches(inputs) else None)

    def entries(self, inputs: Inputs) -> Recipe:
        reader = self.read(inputs)
        if not reader.on:
            return {}
        if not self.stage.partitions or self._matches(inputs):
            return {self.name: reader.output}
        return {self.name: {key: reader[key] for key in reader.keys} if self.stage.partial else reader.outputs}
