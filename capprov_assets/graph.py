"""A study as Dagster definitions."""

import dagster as dg

from capprov.graph.pipeline import Pipeline
from capprov_assets.assets import build_asset, build_checks, build_source, finishing_op
from capprov_assets.automation import build_schedule, build_sensor, housekeeping
from capprov_assets.jobs import build_jobs
from capprov_assets.steps import Steps
from capprov_assets.trials import build_trial_job
from capprov_resources import ComputeResource, StudyResource

# Browsers remember a launchpad's config, so with plain values they would go on launching a study served earlier.
_DEPLOYED = StudyResource(path=dg.EnvVar("CAPPROV_STUDY"), root=dg.EnvVar("CAPPROV_ROOT"))


def build_definitions(
    pipeline: Pipeline, pods: dg.ExecutorDefinition | None = None, study: StudyResource = _DEPLOYED
) -> dg.Definitions:
    """`pods` is the executor of a cluster. Without it a run's steps share one process, and so a loaded model."""
    steps, schedule = Steps(pipeline), pipeline.study.schedule
    sources = [build_source(steps, asset) for asset in steps.assets.values() if asset.is_source]
    built = [asset for asset in steps.assets.values() if not asset.is_source]
    finishers = {asset.name: finishing_op(steps, asset) for asset in built}
    jobs = build_jobs(steps, finishers)
    automation = dg.AutomationConditionSensorDefinition(
        "automation",
        target=dg.AssetSelection.all(),
        minimum_interval_seconds=15,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    return dg.Definitions(
        assets=[*sources, *(build_asset(steps, asset, finishers[asset.name]) for asset in built)],
        asset_checks=[build_checks(steps, asset) for asset in built],
        jobs=[*jobs.values(), *([build_trial_job(pipeline)] if pods else [])],
        schedules=[build_schedule(schedule, jobs)] if schedule.cron else [],
        sensors=[build_sensor(jobs["refresh_assets"], list(finishers)), automation, *([housekeeping] if pods else [])],
        resources={"study": study, "compute": ComputeResource(on_cluster=pods is not None)},
        executor=pods or dg.in_process_executor.configured({"retries": {"disabled": {}}}),
    )
