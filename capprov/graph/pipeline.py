"""One study on one store: addresses of its outputs, and building those that are missing."""

import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from capprov.files.storage import DiskFull, explaining_full_disk
from capprov.graph.stage import Check, CheckResult, Stage
from capprov.messages.errors import CapprovError, NotBuilt, suggest
from capprov.messages.progress import console, quiet_libraries
from capprov.store import DamagedOutput, Output, Store, describe_files, table_files
from capprov.store.ledger import Ledger
from capprov.store.recipes import fingerprint, plain
from capprov.study import Study

_Value = TypeVar("_Value")
_EXAMPLE_INPUTS = "example_inputs"


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, CapprovError) else f"{type(error).__name__}: {error}"


@dataclass(frozen=True)
class Built:
    output: Output
    reused: bool


class Pipeline:
    """Make one with `capprov.open_study`."""

    def __init__(self, study: Study, store: Store, stages: Iterable[Stage], file: Path | None = None) -> None:
        self.study, self.store, self.file = study, store, file
        self.stages = {stage.name: stage for stage in stages if stage.enabled(study)}
        self._memo: dict[Any, Any] = {}

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.store, self.study.name, str(self.file) if self.file else None)

    def stage(self, name: str) -> Stage:
        if name not in self.stages:
            raise CapprovError(f"this study has no asset {name!r}. {suggest(name, self.stages)}")
        return self.stages[name]

    def deps(self, name: str) -> list[str]:
        return [dep for dep in self.stage(name).deps if dep in self.stages]

    def order(self, until: str | None = None) -> list[str]:
        """Stage names, each after its dependencies. With `until`, only that stage and what it needs."""
        ordered: dict[str, None] = {}

        def visit(name: str) -> None:
            if name not in ordered:
                for dep in self.deps(name):
                    visit(dep)
                ordered[name] = None

        for name in self.stages:
            visit(name)
        if until is None:
            return list(ordered)
        everything, ordered = list(ordered), {}
        visit(until)
        return [name for name in everything if name in ordered]

    def may_be_incomplete(self, name: str) -> bool:
        """Whether the stages after this one go on when some of its partitions are missing."""
        return name == "shard_scores" and getattr(self.study.attribution, "allow_partial", False)

    def refresh(self) -> None:
        """Forgets all that `cached` remembers, for when other processes may have built something."""
        self._memo.clear()

    def cached(self, key: Any, compute: Callable[[], _Value]) -> _Value:
        """Remembers a value derived from the study and the store, until a stage observes something new."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def keys(self, name: str) -> list[str]:
        """A stage's partition keys; `[""]` for an unpartitioned one. Raises NotBuilt until they can be known."""
        partitions = self.stage(name).partitions
        return self.cached(("keys", partitions.name), lambda: partitions.keys(self)) if partitions else [""]

    def output(self, name: str, key: str = "") -> Output:
        """The address of an output. Raises NotBuilt if that depends on something not yet built."""
        return self.cached(("output", name, key), lambda: self._address(self.stage(name), key))

    def outputs(self, name: str) -> list[Output]:
        return [self.output(name, key) for key in self.keys(name)]

    def table_files(self, table: str) -> list[Path]:
        """The Parquet files of a table, over all partitions. Refuses if any partition is missing."""
        owners = {name: stage for stage in self.stages.values() for name in stage.tables}
        if table not in owners:
            raise CapprovError(f"this study has no table {table!r}. {suggest(table, owners)}")
        return [path for output in self.outputs(owners[table].name) for path in output.table_files(table)]

    def table(self, table: str, columns: list[str] | None = None) -> pa.Table:
        """A whole table in memory. Give DuckDB the `table_files` of one that grows with the corpus."""
        parts = [pq.ParquetFile(path).read(columns) for path in self.table_files(table)]
        if parts:
            return pa.concat_tables(parts)
        empty = next(stage.tables[table] for stage in self.stages.values() if table in stage.tables).empty_table()
        return empty.select(columns) if columns else empty

    def reuse(self, name: str, key: str = "") -> Output | None:
        """The output, if the store has it whole. From then on `capprov clean` keeps it for this study."""
        output = self.output(name, key)
        try:
            if not output.inspect():
                return None
        except DamagedOutput as error:
            console.print(f"warning: {error}")
            return None
        if not self.stage(name).observes:  # having an old listing does not undo a failure to make a new one
            self._note_built(output)
        return output

    def find(self, name: str, key: str = "") -> Output | None:
        """Like `reuse`, but None also when the address cannot be known yet."""
        try:
            return self.reuse(name, key)
        except CapprovError:
            return None

    def build(self, name: str, key: str = "") -> Built:
        """Builds one partition unless the store has it. Its dependencies must be there."""
        stage = self.stage(name)
        try:
            with explaining_full_disk(self.store.root):
                return self._observe(stage, key) if stage.observes else self._build(stage, key)
        except NotBuilt:
            raise
        except Exception as error:
            self.note_failure(name, key, describe_error(error))
            raise

    def note_failure(self, name: str, key: str, cause: str) -> None:
        """Keeps the cause for `capprov status`, if the store can take it."""
        with suppress(OSError, CapprovError):
            self.ledger.update(name, key, wanted=self._attempt(name, key), failure=cause)

    def failure(self, name: str, key: str) -> str | None:
        """Why the last try at this partition failed, unless its settings or inputs have changed since."""
        entry = self.ledger.entry(name, key)
        return entry.failure if entry.failure and entry.wanted == self._attempt(name, key) else None

    def _attempt(self, name: str, key: str) -> str:
        stage = self.stage(name)
        try:
            return self._observation_ref(stage, key) if stage.observes else self.output(name, key).fingerprint
        except CapprovError as error:
            return fingerprint(str(error))

    def look(self, name: str, key: str, folder: Path) -> tuple[Output, dict[str, Any]]:
        """Runs an observing stage into `folder`, and gives the address of what it saw and its receipt's notes."""
        stage = self.stage(name)
        notes = self._make(stage, key, folder)
        return self._output(stage, key, {"content": fingerprint(describe_files(folder))}), notes

    def believe(self, seen: Output) -> None:
        """Makes what `look` saw the observing stage's current output."""
        ref, content = self._observation_ref(self.stage(seen.stage), seen.key or ""), seen.recipe["inputs"]["content"]
        if self.store.read_ref(ref) != content:
            self.store.write_ref(ref, content)
        self.refresh()

    def check(self, name: str, check: Check) -> CheckResult:
        """Runs a check, or recalls that this very output passed it under these very settings."""
        settings = self.study.model_dump(mode="json", exclude={"compute", "schedule"})
        ref = f"checks/{name}-{check.name}-{fingerprint([self.output(name), settings])}"
        if message := self.store.read_ref(ref):
            return CheckResult(True, message)
        verdict = check.test(self)
        if verdict.passed:
            self.store.write_ref(ref, verdict.message)
        return verdict

    def run(self, until: str | None = None) -> list[Built]:
        """Builds everything that is missing, in this process and without Dagster.

        After a partition fails it builds the rest of that stage, and then raises an error with each cause.
        """
        built = []
        for name in self.order(until):
            keys = self.keys(name)
            causes = []  # not the exceptions, whose tracebacks would keep a model on the GPU
            for key in keys:
                try:
                    built.append(self.build(name, key))
                except Exception as error:
                    if isinstance(error, DiskFull) or (len(keys) == 1 and not self.may_be_incomplete(name)):
                        raise
                    if not isinstance(error, CapprovError):
                        console.print(traceback.format_exc())
                    causes.append(f"{name}[{key}]: {describe_error(error)}")
                    console.print(f"warning: going on without {causes[-1]}")
            if causes and not self.may_be_incomplete(name):
                raise CapprovError("\n".join(causes))
            self.require_checks(name)
            self.refresh()
        return built

    def require_checks(self, name: str) -> None:
        for check in self.stage(name).checks:
            verdict = self.check(name, check)
            if check.blocking and not verdict.passed:
                raise CapprovError(f"{name} failed the check {check.name}: {verdict.message}")

    def _address(self, stage: Stage, key: str) -> Output:
        if not stage.observes:
            return self._output(stage, key, stage.recipe(self, key))
        content = self.store.read_ref(self._observation_ref(stage, key))
        if content is None:
            raise NotBuilt(stage.name, key or None)
        return self._output(stage, key, {"content": content})

    def _output(self, stage: Stage, key: str, recipe: Any) -> Output:
        recipe = plain({"stage": stage.name, "version": stage.version, "inputs": recipe})
        return Output(self.store, stage.name, key or None, recipe, fingerprint(recipe))

    def _observation_ref(self, stage: Stage, key: str) -> str:
        return f"observed/{stage.name}-{fingerprint([stage.version, stage.recipe(self, key)])}"

    def _note_built(self, output: Output) -> None:
        self.ledger.update(output.stage, output.key or "", built=output.fingerprint, wanted=None, failure=None)

    def _build(self, stage: Stage, key: str) -> Built:
        if found := self.reuse(stage.name, key):
            return Built(found, reused=True)
        output = self.output(stage.name, key)
        self.ledger.update(stage.name, key, wanted=output.fingerprint, failure=None)
        with self.store.building(output):
            reused = output.exists
            if not reused:
                with self.store.scratch() as folder:
                    self.store.publish(output, folder, self._make(stage, key, folder))
        self._note_built(output)
        return Built(output, reused)

    def _observe(self, stage: Stage, key: str) -> Built:
        with self.store.scratch() as folder:
            output, notes = self.look(stage.name, key, folder)
            reused = False
            with suppress(DamagedOutput):
                reused = output.inspect()
            if not reused:
                self.store.publish(output, folder, notes)
        self._note_built(output)
        self.believe(output)
        return Built(output, reused)

    def _make(self, stage: Stage, key: str, folder: Path) -> dict[str, Any]:
        if stage.name != _EXAMPLE_INPUTS and _EXAMPLE_INPUTS in self.stages:
            self.output(_EXAMPLE_INPUTS).folder()  # the study names these files by path, so fetch and check them
        quiet_libraries()
        start = time.perf_counter()
        facts = stage.build(self, key, folder)
        seconds = round(time.perf_counter() - start, 3)
        return {"facts": plain(facts), "rows": _count_rows(stage, folder), "seconds": seconds}


def _count_rows(stage: Stage, folder: Path) -> dict[str, int]:
    """Rows of each declared table, which must be there and match its schema."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*.parquet")]
    rows = {}
    for table, schema in stage.tables.items():
        files = table_files(names, table)
        if not files:
            raise RuntimeError(f"{stage.name} wrote no table {table}")
        rows[table] = 0
        for name in files:
            with pq.ParquetFile(folder / name) as file:
                found = file.schema_arrow
                if found.names != schema.names or found.types != schema.types:
                    raise RuntimeError(f"{stage.name} wrote {name} as\n{found}\nbut declares\n{schema}")
                rows[table] += file.metadata.num_rows
    return rows
