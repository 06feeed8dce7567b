"""Two ways to materialize some partitions of an asset: here and now, or through the cluster's run queue."""

import uuid
from functools import cached_property
from typing import Any, Protocol

import dagster as dg
from dagster._core.run_coordinator import SubmitRunContext

from capprov import Pipeline
from capprov_assets.assets import CAUSES, build_asset, pod_settings
from capprov_assets.partitions import range_tags, ranges
from capprov_resources import ComputeResource, ModelsResource, OpenStudy
from capprov_resources.instance import process_tags

STUDY_TAG = "capprov/study"
_PARENT_TAG = "capprov/launched_by"
_OWN_ID_TAG = "capprov/launched_as"
"""A run that a user launches again from the UI inherits the tags. This one tells it from the walk's own."""
UNDER_WAY = [dg.DagsterRunStatus[name] for name in ("QUEUED", "STARTING", "STARTED")]
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


class Launcher(Protocol):
    def launch(self, name: str, order: list[str], keys: list[str]) -> dict[str, list[str]]:
        """Starts runs for `keys`, out of all the asset's keys in `order`. Gives each run's id and its keys."""


class InProcess:
    """One run for each stretch of keys, all in this process, so that the model loads once."""

    def __init__(self, pipeline: Pipeline, instance: dg.DagsterInstance) -> None:
        self.run, self.instance = pipeline, instance

    @cached_property
    def _assets(self) -> dict[str, dg.AssetsDefinition]:
        # With a retry policy Dagster would answer Ctrl-C by trying again.
        return {name: build_asset(self.run, name, retries=False) for name in self.run.stages}

    def _job(self, name: str) -> dg.JobDefinition:
        """A job of this asset alone, which is much quicker to record than a subset of the whole graph."""
        definitions = dg.Definitions(
            assets=[self._assets[name], *(self._assets[dep].get_asset_spec() for dep in self.run.deps(name))],
            resources={"study": OpenStudy(self.run), "models": ModelsResource(), "compute": ComputeResource()},
        )
        return definitions.resolve_implicit_global_asset_job_def()

    def launch(self, name: str, order: list[str], keys: list[str]) -> dict[str, list[str]]:
        job, runs = self._job(name), {}
        for stretch in ranges(order, keys, len(keys)):
            run_id = str(uuid.uuid4())
            tags = {STUDY_TAG: self.run.study.name, **process_tags(run_id), **range_tags(stretch)}
            try:
                job.execute_in_process(_QUIET, instance=self.instance, run_id=run_id, tags=tags)
            except dg.DagsterExecutionInterruptedError:
                raise KeyboardInterrupt from None
            except Exception:
                recorded = self.instance.get_run_by_id(run_id)
                if recorded is None or not recorded.is_finished:  # Dagster failed, not the step
                    raise
            runs[run_id] = stretch
        return runs


class Queued:
    """Submits runs from inside a run on the cluster. They use the same code location and image."""

    def __init__(self, pipeline: Pipeline, context: dg.OpExecutionContext) -> None:
        self.run, self.instance, self.parent = pipeline, context.instance, context.run
        self.job = context.repository_def.get_implicit_global_asset_job_def()

    def launch(self, name: str, order: list[str], keys: list[str]) -> dict[str, list[str]]:
        most = pod_settings(self.run, name).partitions_per_pod
        return {self._submit(name, stretch): stretch for stretch in ranges(order, keys, most)}

    def _submit(self, name: str, keys: list[str]) -> str:
        tags = {STUDY_TAG: self.run.study.name, "capprov/asset": name, **range_tags(keys)}
        if under_way := self.instance.get_runs(dg.RunsFilter(tags=tags, statuses=UNDER_WAY), limit=1):
            return under_way[0].run_id  # another walk's; a second pod would only wait for it
        location: Any = self.parent.remote_job_origin
        code: Any = self.parent.job_code_origin
        run_id = str(uuid.uuid4())
        child = self.instance.create_run_for_job(
            self.job,
            run_id=run_id,
            asset_selection={dg.AssetKey(name)},
            tags={**tags, **child_tags(self.parent.run_id, run_id)},
            remote_job_origin=type(location)(repository_origin=location.repository_origin, job_name=self.job.name),
            job_code_origin=type(code)(job_name=self.job.name, repository_origin=code.repository_origin),
        )
        no_workspace: Any = None  # the queue needs none
        self.instance.run_coordinator.submit_run(SubmitRunContext(child, no_workspace))
        return child.run_id


def child_tags(parent_id: str, run_id: str) -> dict[str, str]:
    return {_PARENT_TAG: parent_id, _OWN_ID_TAG: run_id}


def cancel_abandoned_runs(instance: dg.DagsterInstance, ending: str | None = None) -> list[str]:
    """Cancels the runs that a walk submitted if that walk is over, deleted or has the id `ending`, and names them."""
    under_way = instance.get_runs(dg.RunsFilter(statuses=UNDER_WAY))
    runs = [run for run in under_way if run.tags.get(_OWN_ID_TAG) == run.run_id]
    parents = [instance.get_run_by_id(parent) for parent in {run.tags[_PARENT_TAG] for run in runs} - {ending}]
    alive = {parent.run_id for parent in parents if parent and not parent.is_finished}
    abandoned = [run for run in runs if run.tags[_PARENT_TAG] not in alive]
    # The queued ones first, or they would start on the GPUs that the others give up.
    for run in sorted(abandoned, key=lambda run: run.status != dg.DagsterRunStatus.QUEUED):
        instance.run_coordinator.cancel_run(run.run_id)
    return [run.run_id for run in abandoned]


def failure_causes(instance: dg.DagsterInstance, run_id: str, keys: list[str]) -> dict[str, str]:
    """Why a finished run did not build each of these keys."""
    kinds = {dg.DagsterEventType[name] for name in ("STEP_FAILURE", "PIPELINE_FAILURE", "PIPELINE_CANCELED")}
    events = [entry.dagster_event for entry in instance.all_logs(run_id, of_type=kinds) if entry.dagster_event]
    if not events:
        return dict.fromkeys(keys, "the study or the store changed while this was built. Run again.")
    cause = events[0].message or "the run failed"
    if events[0].is_step_failure:
        failure = events[0].step_failure_data
        if failure.user_failure_data and CAUSES in failure.user_failure_data.metadata:
            causes: Any = failure.user_failure_data.metadata[CAUSES].value
            return {key: causes.get(key, list(causes.values())[-1]) for key in keys}
        error = failure.error
        while error is not None:
            cause, error = error.message.strip(), error.cause
    return dict.fromkeys(keys, cause)
