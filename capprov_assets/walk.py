"""Runs the whole graph, finding each stage's partitions as it goes. No stock Dagster command does."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import dagster as dg

from capprov import CapprovError, Pipeline
from capprov.operations.summary import Failure, Outcome, stage_line
from capprov.store import Output
from capprov_assets.launchers import Launcher, failure_causes
from capprov_assets.partitions import register_keys
from capprov_assets.records import record, record_as_found

_POLL_SECONDS = 2
_MOST_REPAIRS = 3


@dataclass
class _Started:
    """A stage whose runs are launched."""

    keys: list[str]
    before: dict[str, Output]
    runs: dict[str, list[str]] = field(default_factory=dict)
    since: float = field(default_factory=time.monotonic)


class Walk:
    """Builds what is missing. A failure stops only what depends on it."""

    def __init__(
        self, pipeline: Pipeline, instance: dg.DagsterInstance, launcher: Launcher, say: Callable[[str], None]
    ) -> None:
        self.run, self.instance, self.launcher, self.say = pipeline, instance, launcher, say
        self.outcome = Outcome()
        self._started: dict[str, _Started] = {}
        self._done: dict[str, dict[str, Output]] = {}

    def go(self, names: list[str], leave: Collection[str] = ()) -> Outcome:
        """Walks `names`, each after its dependencies. The stages in `leave` are taken as they are."""
        built = 0
        for _ in range(_MOST_REPAIRS):
            self.outcome, self._done = Outcome(built=built), {}
            self._walk(names, leave)
            built = self.outcome.built
            if self.outcome.failures and not all(out.exists for done in self._done.values() for out in done.values()):
                self.say("An input was damaged and is set aside. Building it again.")
            elif self._overtaken():
                self.say("More shards were scored meanwhile. Taking them in.")
            else:
                break
        for name in self.run.stages:
            if name not in self._done:
                record_as_found(self.run, self.instance, name)
        for name in self.run.ledger.stages() - set(self.run.stages):  # turned off in the study
            self.run.ledger.keep_only(name, [])
        return self.outcome

    def _overtaken(self) -> bool:
        """Whether other runs have added to an incomplete stage, and so moved the addresses of what follows it."""
        pipeline = self.run
        partial = [name for name in self._done if pipeline.may_be_incomplete(name)]
        try:
            if not any(
                pipeline.find(name, key)
                for name in partial
                for key in pipeline.keys(name)
                if key not in self._done[name]
            ):
                return False
        except CapprovError:
            return False
        pipeline.refresh()
        moved = (not pipeline.find(name, key) for name, done in self._done.items() for key in done)
        return bool(self.outcome.failures) or any(moved)

    def _walk(self, names: list[str], leave: Collection[str]) -> None:
        waiting = list(names)
        while waiting or self._started:
            for name in [name for name, started in self._started.items() if self._has_ended(started)]:
                self._finish(name, self._started.pop(name), left=name in leave)
            if any(self.run.stage(failure.stage).observes for failure in self.outcome.failures):
                self.outcome.blocked += waiting  # a mistake in the inputs should show before any long work
                waiting = []
            unfinished = {*waiting, *self._started}
            if name := next((name for name in waiting if unfinished.isdisjoint(self.run.deps(name))), ""):
                waiting.remove(name)
                self._start(name, left=name in leave)
            elif self._started:
                time.sleep(_POLL_SECONDS)

    def _has_ended(self, started: _Started) -> bool:
        runs = self.instance.get_runs(dg.RunsFilter(run_ids=list(started.runs))) if started.runs else []
        return all(run.is_finished for run in runs)

    def _ready_keys(self, name: str) -> list[str] | None:
        """The keys whose inputs are there, or None if that is none of them."""
        partitions, lacking = self.run.stage(name).partitions, []
        for dep in self.run.deps(name):
            if dep in self.outcome.complete or (self.run.may_be_incomplete(dep) and self._done.get(dep)):
                continue
            if partitions is None or self.run.stage(dep).partitions != partitions or not self._done.get(dep):
                return None
            lacking.append(dep)
        return [key for key in self.run.keys(name) if all(key in self._done[dep] for dep in lacking)]

    def _start(self, name: str, left: bool) -> None:
        pipeline, stage = self.run, self.run.stage(name)
        pipeline.refresh()
        try:
            keys = self._ready_keys(name)
        except CapprovError as error:
            self.outcome.failures.append(Failure(name, "", str(error)))
            return
        if keys is None:
            self.outcome.blocked.append(name)
            return
        order = register_keys(pipeline, self.instance, name)
        failed_before = [key for key in keys if pipeline.ledger.entry(name, key).failure]
        before = {key: output for key in keys if (output := pipeline.find(name, key))}
        # An unpartitioned asset keeps its history, since its new result or failure takes the old one's place.
        missing = [key for key in order if key not in before and (stage.partitions or left)]
        kept = {} if stage.observes and not left else before
        for damaged in record(pipeline, self.instance, name, kept, missing, again=failed_before):
            del before[damaged]
        todo = [] if left else [key for key in keys if stage.observes or key not in before]
        self._started[name] = started = _Started(keys, before)
        if todo:
            started.runs = self.launcher.launch(name, order, todo)

    def _finish(self, name: str, started: _Started, left: bool) -> None:
        pipeline = self.run
        pipeline.refresh()
        done = dict(started.before)
        for run_id, keys in started.runs.items():
            # An observing stage that fails still has its earlier output.
            noted = [key for key in keys if pipeline.failure(name, key)] if pipeline.stage(name).observes else []
            found = {key: output for key in keys if key not in noted and (output := pipeline.find(name, key))}
            recorded = self.instance.get_run_by_id(run_id)
            if pipeline.stage(name).observes and not noted and recorded and not recorded.is_success:
                found = {}
            done |= found
            if failed := [key for key in keys if key not in found]:
                for key, cause in failure_causes(self.instance, run_id, failed).items():
                    done.pop(key, None)
                    pipeline.note_failure(name, key, cause)
                    self.outcome.failures.append(Failure(name, key, cause))
        earlier = {key: output.fingerprint for key, output in started.before.items()}
        built = [output for key, output in done.items() if output.fingerprint != earlier.get(key)]
        self.outcome.built += len(built)
        self.outcome.reused += len(done) - len(built)
        self._done[name] = done
        if built:
            self.say(stage_line(name, built, len(done) - len(built), time.monotonic() - started.since))
        if len(done) == len(pipeline.keys(name)):
            pipeline.ledger.keep_only(name, pipeline.keys(name))
            if self._passes_checks(name):
                self.outcome.complete.add(name)
        elif left and not pipeline.may_be_incomplete(name):
            self.outcome.blocked.append(name)

    def _passes_checks(self, name: str) -> bool:
        for check in self.run.stage(name).checks:
            try:
                verdict = self.run.check(name, check)
            except CapprovError as error:
                self.outcome.failures.append(Failure(name, "", str(error)))
                return False
            if not verdict.passed and check.blocking:
                self.outcome.failures.append(Failure(name, "", f"failed the check {check.name}: {verdict.message}"))
                return False
            if not verdict.passed:
                self.say(f"warning: {name}: {verdict.message}")
        return True
