"""One study on one store. It works out the address of each output, and builds one output at a time."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import pyarrow.parquet as pq

from capprov.files.storage import explaining_full_disk
from capprov.graph.declarations import look_up
from capprov.graph.lineage import Lineage
from capprov.graph.stage import Check, CheckResult, Reader, Stage
from capprov.messages import CapprovError, NotBuilt, WiringError, console, progress, quiet_libraries
from capprov.store import DamagedOutput, Output, Store, fingerprint, plain, table_files
from capprov.store.ledger import Ledger
from capprov.store.migration import ChangedDefaults, as_stored, observed_content
from capprov.study import Study
from capprov.study.base import require_few_partitions

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Built:
    output: Output
    reused: bool


class Graph(Lineage):
    def __init__(
        self,
        study: Study,
        store: Store,
        stages: Sequence[type[Stage]],
        file: Path | None = None,
        refusal: CapprovError | None = None,
    ) -> None:
        """`refusal` is an error from opening the study. It is held until GPU work, so old results can still be read."""
        super().__init__(study, stages)
        self.store, self.file, self.refusal = store, file, refusal
        self.runs_checks = True
        """False in a process with too little memory to run checks. It then only reads their stored verdicts."""
        self._memo: dict[Any, Any] = {}

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.store, self.study.name, str(self.file) if self.file else None)

    def refresh(self) -> None:
        """Forgets every cached value. Call it when another process may have built something."""
        self._memo.clear()

    def cached(self, key: Any, compute: Callable[[], _Value]) -> _Value:
        """Computes a value from the study and the store once, and remembers it until the next `refresh`."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def keys(self, name: str) -> list[str]:
        """A stage's partition keys, or `[""]` if it has no partitions. Raises NotBuilt until they can be known."""
        keys, partitions = self.possible_keys(name), self.stage(name).partitions
        limiter = next((stage for stage in self.stages.values() if partitions in stage.limits), None)
        return self.cached(("wanted", partitions), lambda: limiter(self).needed_keys(keys)) if limiter else keys

    def possible_keys(self, name: str) -> list[str]:
        """A stage's partition keys, including those that the study may need only in a later round, or never."""
        if not (partitions := self.stage(name).partitions):
            return [""]
        source = Reader(self, partitions.found_by) if partitions.found_by else self.study
        keys = self.cached(("keys", partitions.name), lambda: partitions.keys(source))
        require_few_partitions(partitions.name, len(keys))
        return keys

    def usable_keys(self, name: str) -> list[str]:
        """The partitions that later stages may read. They are cached, so a build reads just those in its recipe."""

        def find() -> list[str]:
            missing = [key for key in self.keys(name) if not self.output(name, key).exists]
            return self.stage(name)(self).usable(missing) if missing else self.keys(name)

        return self.cached(("usable", name), find) if self.stage(name).partial else self.keys(name)

    def output(self, name: str, key: str = "") -> Output:
        """The address of an output. Raises NotBuilt if that depends on something not yet built."""
        return self.cached(("output", name, key), lambda: self._address(self.stage(name)(self, key)))

    def outputs(self, name: str) -> list[Output]:
        return [self.output(name, key) for key in self.keys(name)]

    def reuse(self, name: str, key: str = "") -> Output | None:
        """The output, if the store has it whole. From then on `capprov clean` keeps it for this study."""
        if not self._is_stored(output := self.output(name, key)):
            return None
        if not self.stage(name).observes:  # having an old listing does not undo a failure to make a new one
            self._note_built(output)
        return output

    def find(self, name: str, key: str = "") -> Output | None:
        """Does what `reuse` does, but gives None instead of an error while the address cannot be known."""
        try:
            return self.reuse(name, key)
        except CapprovError:
            return None

    def build(self, name: str, key: str = "") -> Built:
        """Builds one partition unless the store has it. Its dependencies must be there."""
        stage = self.stage(name)(self, key)
        try:
            with explaining_full_disk(self.store.root):
                return self._observe(stage) if stage.observes else self._build(stage)
        finally:
            self.store.release_copies()

    def note_failure(self, name: str, key: str, cause: str) -> None:
        """Records why a build failed, for `capprov status`, unless the store cannot be written."""
        with suppress(OSError, CapprovError):
            self.ledger.update(name, key, wanted=self._attempt(name, key), failure=cause)

    def failure(self, name: str, key: str) -> str | None:
        """Why the last try at this partition failed, unless its settings or inputs have changed since."""
        entry = self.ledger.entry(name, key)
        return entry.failure if entry.failure and entry.wanted == self._attempt(name, key) else None

    def observe_into(self, name: str, key: str, folder: Path) -> tuple[Output, dict[str, Any]]:
        """Runs an observing stage into `folder`. Gives the address of what it saw, and the notes for its receipt."""
        stage = self.stage(name)(self, key)
        notes = self._make(stage, folder)
        return self._output(stage, {"content": observed_content(self.store, name, folder)}), notes

    def adopt_observation(self, seen: Output) -> None:
        """Makes the output that `observe_into` gave the stage's current one, which later stages then read."""
        ref = self._observation_ref(self.stage(seen.stage)(self, seen.key or ""))
        if self.store.read_ref(ref) != (content := seen.recipe["inputs"]["content"]):
            self.store.write_ref(ref, content)
        self.refresh()

    def check(self, name: str, check: Check) -> CheckResult:
        """Runs a check, unless this output has already passed it with the same values of the keys that it reads."""
        stage = self.stage(name)(self)
        ref = f"checks/{name}-{check.name}-{stage.own.fingerprint}"
        verdicts = self.store.read_ref(ref) or []
        known = next((one for one in verdicts if one["values"] == self.digest_of(one["keys"])), None)
        if known and (known["passed"] or not self.runs_checks):
            return CheckResult(known["passed"], known["message"])
        if not self.runs_checks:
            raise CapprovError(f"the check {check.name} of {name} has not run. Materialize {name}.")
        with progress(f"Checking {name}"):
            result = check.run(stage)
        keys, passed = sorted(map(list, set(stage.keys_read()))), bool(result.passed)
        verdict = {"keys": keys, "values": self.digest_of(keys), "passed": passed, "message": result.message}
        if verdict != known:
            self.store.write_ref(ref, [verdict, *(one for one in verdicts if one is not known)])
        return result

    def release_replaced(self, complete: Iterable[str]) -> None:
        """Lets `capprov clean` remove the partitions that these stages no longer have, and stages that are off."""
        for name in complete:
            self.ledger.keep_only(name, self.possible_keys(name))  # with the waves that may be wanted later
        for name in self.ledger.stages() - set(self.stages):
            self.ledger.keep_only(name, [])

    def digest_of(self, keys: Iterable[Sequence[str]]) -> str | None:
        """A fingerprint of the values that the study gives these keys."""
        with suppress(AttributeError):  # a key of another version
            return fingerprint([look_up(self.study, tuple(key)) for key in keys])
        return None

    def _is_stored(self, output: Output) -> bool:
        try:
            return output.inspect()
        except DamagedOutput as error:
            console.print(f"warning: {error}")
            return False

    def _attempt(self, name: str, key: str) -> str:
        stage = self.stage(name)(self, key)
        try:
            return self._observation_ref(stage) if stage.observes else stage.own.fingerprint
        except Exception as error:  # the recipe itself may be what failed
            return fingerprint(str(error))

    def _address(self, stage: Stage) -> Output:
        if not stage.observes:
            return self._output(stage, stage.recipe())
        content = self.store.read_ref(self._observation_ref(stage))
        if content is None:
            raise NotBuilt(stage.name, stage.key or None)
        return self._output(stage, {"content": content})

    def _output(self, stage: Stage, recipe: Any) -> Output:
        recipe = {"stage": stage.name, "version": stage.version, "inputs": as_stored(stage.name, plain(recipe))}
        return Output(self.store, stage.name, stage.key or None, recipe, fingerprint(recipe))

    def _observation_ref(self, stage: Stage) -> str:
        return f"observed/{stage.name}-{fingerprint([stage.version, as_stored(stage.name, plain(stage.recipe()))])}"

    def _note_built(self, output: Output) -> None:
        built = {"built": output.fingerprint, "renewed": not isinstance(self.refusal, ChangedDefaults)}
        self.ledger.update(output.stage, output.key or "", **built, wanted=None, failure=None)

    def _build(self, stage: Stage) -> Built:
        if found := self.reuse(stage.name, stage.key):
            return Built(found, reused=True)
        if self.refusal and stage.uses_gpu(self.study):
            raise self.refusal
        output = stage.own
        self.ledger.update(stage.name, stage.key, wanted=output.fingerprint, failure=None)
        with self.store.building(output):
            reused = output.exists
            if not reused:
                with self.store.scratch() as folder:
                    self.store.publish(output, folder, self._make(stage, folder))
        self._note_built(output)
        if stage.limits:
            self.refresh()
        return Built(output, reused)

    def _observe(self, stage: Stage) -> Built:
        with self.store.scratch() as folder:
            output, notes = self.observe_into(stage.name, stage.key, folder)
            if not (reused := self._is_stored(output)):
                self.store.publish(output, folder, notes)
        self._note_built(output)
        self.adopt_observation(output)
        return Built(output, reused)

    def _make(self, stage: Stage, folder: Path) -> dict[str, Any]:
        for name, other in self.stages.items():
            if other.named_by_path and name != stage.name:
                self.output(name).folder()
        quiet_libraries()
        start = time.perf_counter()
        if not isinstance(facts := stage.build(folder), dict):
            raise WiringError(f"{stage.name} must return a dict of facts from `build`, not {facts!r}")
        seconds = round(time.perf_counter() - start, 3)
        return {"facts": plain(facts), "rows": _count_rows(stage, folder), "seconds": seconds}


def _count_rows(stage: Stage, folder: Path) -> dict[str, int]:
    """Counts the rows of each table that a stage declares. Raises if one is missing or differs from its schema."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*.parquet")]
    rows = dict.fromkeys(stage.tables, 0)
    for table, schema in stage.tables.items():
        if not (files := table_files(names, table)):
            raise WiringError(f"{stage.name} wrote no table {table}")
        for name in files:
            with pq.ParquetFile(folder / name) as file:
                found = file.schema_arrow
                if found.names != schema.names or found.types != schema.types:
                    raise WiringError(f"{stage.name} wrote {name} as\n{found}\nbut declares\n{schema}")
                rows[table] += file.metadata.num_rows
    return rows
