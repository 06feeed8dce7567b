"""One study on one store: addresses of its outputs, and building those that are missing."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from capprov.errors import CapprovError, NotBuilt, suggest
from capprov.progress import quiet_libraries
from capprov.recipes import fingerprint, plain
from capprov.stage import Check, Stage, Verdict
from capprov.store import Output, Store, describe_files, table_files
from capprov.study import Study

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Built:
    output: Output
    reused: bool


class Pipeline:
    """Make one with `capprov.open_study`."""

    def __init__(self, study: Study, store: Store, stages: Iterable[Stage]) -> None:
        self.study, self.store = study, store
        self.stages = {stage.name: stage for stage in stages if stage.enabled(study)}
        self._memo: dict[Any, Any] = {}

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

    def build(self, name: str, key: str = "") -> Built:
        """Builds one partition unless the store has it. Its dependencies must be there."""
        stage = self.stage(name)
        if stage.observes:
            return self._observe(stage, key)
        output = self.output(name, key)
        reused = output.exists
        if not reused:
            with self.store.scratch() as folder:
                self.store.publish(output, folder, self._make(stage, key, folder))
        return Built(output, reused)

    def check(self, name: str, check: Check) -> Verdict:
        """Runs a check, or recalls that this very output passed it."""
        ref = f"checks/{name}-{self.output(name).fingerprint}-{check.name}"
        if message := self.store.read_ref(ref):
            return Verdict(True, message)
        verdict = check.test(self)
        if verdict.passed:
            self.store.write_ref(ref, verdict.message)
        return verdict

    def run(self, until: str | None = None) -> list[Built]:
        """Builds everything that is missing, in this process and without Dagster."""
        built = []
        for name in self.order(until):
            built += [self.build(name, key) for key in self.keys(name)]
            for check in self.stage(name).checks:
                verdict = self.check(name, check)
                if check.blocking and not verdict.passed:
                    raise CapprovError(f"{name} failed the check {check.name}: {verdict.message}")
        return built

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

    def _observe(self, stage: Stage, key: str) -> Built:
        with self.store.scratch() as folder:
            notes = self._make(stage, key, folder)
            content = fingerprint(describe_files(folder))
            output = self._output(stage, key, {"content": content})
            reused = output.exists
            if not reused:
                self.store.publish(output, folder, notes)
        self.store.write_ref(self._observation_ref(stage, key), content)
        self._memo.clear()
        return Built(output, reused)

    def _make(self, stage: Stage, key: str, folder: Path) -> dict[str, Any]:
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
