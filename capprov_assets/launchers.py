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
UNDER_WAY = [dg.DagsterRunStatus[name] for name in ("QUEUED", "STARTING", "STARTED")]
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


class Launcher(Protocol):
    def launch(self, name: str, order: list[str], keys: list[str]) -> dict[str, list[str]]:
        """Starts runs for `keys`, out of all the asset's keys in `order`. Gives each run's id and its keys."""


class InProcess:
    """One run for each stretch of keys, all in this process, so that the model loads once."""

    def __init__(self, run: Pipeline, instance: dg.DagsterInstance) -> None:
        self.run, self.instance = run, instance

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
            tags = {STUDY_TAG: self.run.study.name, **process_tags(), **range_tags(stretch)}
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

    def __init__(self, run: Pipeline, context: dg.OpExecutionContext) -> None:
        self.run, self.instance, self.parent = run, context.instance, context.run
        self.job = context.repository_def.get_implicit_global_asset_job_def()

    def launch(self, name: str, order: list[str], keys: list[str]) -> dict[str, list[str]]:
        most = pod_settings(self.run, name).partitions_per_pod
        return {self._submit(name, stretch): stretch for stretch in ranges(order, keys, most)}

    def _submit(self, name: str, keys: list[str]) -> str:
        tags = {STUDY_TAG: self.run.study.name, "capprov/asset": name, **range_tags(keys)}
        if under_way := self.instance.get_runs(dg.RunsFilter(tags=tags, statuses=UNDER_WAY), limit=1):
            return under_way[0].run_id  # left by a walk that died; a second pod would only wait for it
        location: Any = self.parent.remote_job_origin
        code: Any = self.parent.job_code_origin
        child = self.instance.create_run_for_job(
            self.job,
            asset_selection={dg.AssetKey(name)},
            tags={**tags, "capprov/launched_by": self.parent.run_id},
            remote_job_origin=type(location)(repository_origin=location.repository_origin, job_name=self.job.name),
            job_code_origin=type(code)(job_name=self.job.name, repository_origin=code.repository_origin),
        )
        no_workspace: Any = None  # the queue needs none
        self.instance.run_coordinator.submit_run(SubmitRunContext(child, no_workspace))
        return child.run_id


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
