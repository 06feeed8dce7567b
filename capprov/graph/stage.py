"""The base class of every stage, and the reader through which a stage sees the outputs of earlier stages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import pyarrow as pa

from capprov.graph.declarations import STUDY, Declaration, GraphView, Inputs, StandsFor, key_names, look_up
from capprov.messages import CapprovError, NotBuilt, WiringError, describe_error, raise_if_interrupted, suggest
from capprov.schemas import read_columns, write_table
from capprov.store import Output, Recipe
from capprov.study import Study

_Value = TypeVar("_Value")
Facts = dict[str, Any]
"""JSON values about a finished output, such as counts and rates. The UI shows them."""


@dataclass(frozen=True)
class Partitions:
    """One way of splitting stages into partitions. A partition's key holds only letters, digits, `_`, `-` and `.`."""

    name: str
    keys: Callable[[Any], list[str]]
    """Lists the keys. It is given a `Reader` of the stage `found_by`, or the study if there is no such stage."""
    found_by: type[Stage] | None = None
    planned: Callable[[Study], list[str]] | None = None
    """Lists the keys for the UI before `found_by` has run. Each is a whole key, or the part before its last `-`."""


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

    def run(self, stage: Stage) -> CheckResult:
        """Tests a stage's output. A crash of the test itself counts as a failure."""
        try:
            return self.test(stage)
        except CapprovError:
            raise
        except Exception as error:
            raise_if_interrupted(error)
            return CheckResult(False, f"the check itself failed: {describe_error(error)}")


def check(description: str, blocking: bool = True) -> Callable[[Callable[[Any], CheckResult]], Check]:
    """Makes a method a test of an unpartitioned stage's output. If a blocking test fails, later stages do not run."""
    if not isinstance(description, str):
        raise WiringError('write `@check("what it tests")`')
    return lambda test: Check(test.__name__, description, test, blocking)


class Stage(Inputs, ABC):
    """One step of a study. The class declares its inputs and tables, and an instance builds one partition.

    The UI shows a stage's docstring: a short first line on what the output holds, and then what a row is.
    Every command loads all stages, so import torch and other slow libraries inside `build`.
    """

    name: ClassVar[str] = ""
    asset: ClassVar[str] = ""
    """The Dagster asset that shows the stage in the UI. Without one, it runs inside the assets that need it."""
    version: ClassVar[int] = 1
    """Raise this number when the code starts to give other results for the same recipe."""
    tables: ClassVar[Mapping[str, pa.Schema]] = {}
    """The schema of each table that `build` must write. `capprov sql` reads them, and the UI previews the first."""
    refines: ClassVar[tuple[str, ...]] = ()
    """Tables of this stage that replace an earlier stage's tables of the same name, when this stage is on."""
    partitions: ClassVar[Partitions | None] = None
    after: ClassVar[tuple[type[Stage], ...]] = ()
    """Stages that must finish first if they are on, although this stage does not read them."""
    only_if: ClassVar[Any] = STUDY
    """A study key that must be set or true for the stage to be on."""
    gpu: ClassVar[bool] = False
    observes: ClassVar[bool] = False
    """True if the stage reads files or models outside the store. It always runs, and is addressed by what it saw."""
    interim: ClassVar[bool] = False
    """True if the stage only prepares work for later stages. The report's recipe leaves it out."""
    deferred: ClassVar[bool] = False
    """True if the stage is slow and the maps do not need it, so that a run builds the maps first."""
    partial: ClassVar[bool] = False
    """True if later stages may run while some partitions are missing, on those that `usable` names."""
    limits: ClassVar[tuple[Partitions, ...]] = ()
    """The splits, its own included, for which this stage decides how many partitions are needed, as with waves.
    The stages that have those splits are built round after round, until `needed_keys` adds no key."""
    named_by_path: ClassVar[bool] = False
    """True if the study file names paths inside this stage's output, so every other build fetches that first."""
    pages: ClassVar[tuple[str, ...]] = ()
    """Files of the output that are copied to `reports/<study>/`, so that users find them at a fixed path."""
    announces: ClassVar[bool] = False
    """True if a run ends by printing the output's `summary.txt`, or else its `summary.md`."""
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

    def __init__(self, graph: GraphView, key: str = "") -> None:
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
        """The partitions that later stages may read while those in `missing` are not built. Raises NotBuilt if none."""
        raise NotBuilt(self.name, missing[0])

    def needed_keys(self, keys: list[str]) -> list[str]:
        """Which of these partitions the study needs so far. It is asked only of a stage that has `limits`."""
        return keys

    @classmethod
    def most_rounds(cls, study: Study) -> int:
        """The largest number of rounds in which a stage that has `limits` may ask for more partitions."""
        return 1

    def recipe(self, without: Collection[Declaration[Any]] = ()) -> dict[str, Any]:
        told_apart = not self.partitions or any(
            isinstance(part, StandsFor) or (isinstance(part, Input) and part.stage.partitions is self.partitions)
            for part in self.all_declarations(self._graph.study)
        )
        return super().recipe(without) | ({} if told_apart else {"key": self.key})

    @property
    def own(self) -> Output:
        """This partition's own output, which holds its checkpoints and which its checks read."""
        return self.sibling(self.key)

    def sibling(self, key: str) -> Output:
        """The output of another partition of this stage."""
        return self._graph.output(self.name, key)

    def upstream_addresses(self) -> Iterator[tuple[type[Stage], list[str]]]:
        """Each stage that this one depends on, with its outputs' addresses. Interim stages are left out."""
        graph = self._graph
        for name in (name for name in graph.order(self.name)[:-1] if not graph.stages[name].interim):
            yield graph.stages[name], [graph.output(name, key).fingerprint for key in graph.keys(name)]

    def write_tables(self, out: Path, /, **tables: Any) -> None:
        """Writes declared tables into `out`. Give each as a list of rows or as a mapping of columns."""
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
    """Reads the stored outputs of one stage. If that stage is off, it has no outputs and its tables are empty."""

    def __init__(self, graph: GraphView, stage: type[Stage], only: str | None = None, whole: bool = False) -> None:
        """`only` limits the reader to one partition. `whole` requires every partition, even of a `partial` stage."""
        self._graph, self.stage, self._only, self._whole = graph, stage, only, whole
        self.on = stage.name in graph.stages

    @property
    def keys(self) -> list[str]:
        if not self.on or self._only is not None:
            return [self._only] if self.on and self._only else []
        return self.all_keys if self._whole else self._graph.usable_keys(self.stage.name)

    @property
    def all_keys(self) -> list[str]:
        """The keys of all the stage's partitions, including those that a `partial` stage has not built yet."""
        return self._graph.keys(self.stage.name)

    def __getitem__(self, key: str) -> Output:
        if self._only not in (None, key):
            raise WiringError(f"the partition {self._only!r} cannot read {self.stage.name}[{key}]")
        if bool(key) != bool(self.stage.partitions):
            raise WiringError(f"{self.stage.name} has {'no ' if key else ''}partitions, and was asked for {key!r}")
        return self._graph.output(self.stage.name, key)

    @property
    def output(self) -> Output:
        """The stage's only output, or the output of the one partition that this reader is limited to."""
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
        """Computes a value from this stage once, and shares it among all the partitions that read the stage."""
        return self._graph.cached((self.stage.name, name), compute)

    def recipe(self, key: str = "", without: Collection[Declaration[Any]] = ()) -> dict[str, Any]:
        """The stage's recipe and version, less the declarations in `without`, for use in another stage's recipe."""
        return self.stage(self._graph, key).recipe(without) | {"code": self.stage.version}


class Input(Declaration[Reader]):
    """Declares that a stage reads an earlier stage. If both are split alike, a partition sees only its counterpart."""

    def __init__(self, stage: type[Stage], through: Declaration[Any] | None = None, optional: bool = False) -> None:
        """If the earlier stage is off, so is the stage that reads it, unless the input is `optional`."""
        super().__init__(through)
        _require_stage(stage)
        self.source = self.stage = stage
        self.optional = optional

    def _matches(self, inputs: Inputs) -> bool:
        return self.stage.partitions is not None and self.stage.partitions is inputs._partitions

    def read(self, inputs: Inputs) -> Reader:
        return Reader(inputs._graph, self.stage, inputs.key if self._matches(inputs) else None)

    def entries(self, inputs: Inputs) -> Recipe:
        reader = self.read(inputs)
        if not reader.on:
            return {}
        if not self.stage.partitions or self._matches(inputs):
            return {self.name: reader.output}
        return {self.name: {key: reader[key] for key in reader.keys} if self.stage.partial else reader.outputs}
