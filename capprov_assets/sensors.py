"""Tidying up after runs that died, and after changes to the study."""

import dagster as dg

from capprov import CapprovError
from capprov.store import fingerprint
from capprov_assets.jobs import refresh_assets
from capprov_assets.launchers import UNDER_WAY, cancel_abandoned_runs
from capprov_resources import ComputeResource, StudyResource
from capprov_resources.instance import fail_dead_runs, find_runs


@dg.sensor(minimum_interval_seconds=30, default_status=dg.DefaultSensorStatus.RUNNING)
def housekeeping(context: dg.SensorEvaluationContext, compute: dg.ResourceParam[ComputeResource]) -> dg.SkipReason:
    """On a cluster, removes the pods of dead runs and sizes the GPU pool. Locally, fails runs that were killed."""
    if not compute.on_cluster:
        return dg.SkipReason(f"Failed {len(fail_dead_runs(context.instance))} runs whose process was killed.")
    from capprov_resources.cluster import remove_orphaned_steps

    removed = remove_orphaned_steps(context.instance)
    removed += [f"run {run_id}" for run_id in cancel_abandoned_runs(context.instance)]
    compute.size_gpu_pool()
    return dg.SkipReason(f"Removed {', '.join(removed)}." if removed else "No pod has outlived its run.")


@dg.sensor(job=refresh_assets, minimum_interval_seconds=30, default_status=dg.DefaultSensorStatus.RUNNING)
def study_changes(
    context: dg.SensorEvaluationContext, study: dg.ResourceParam[StudyResource]
) -> dg.RunRequest | dg.SkipReason:
    """Renews the asset pages when the study changes, so that old results neither show as done nor escape backfills."""
    try:
        pipeline = study.pipeline
    except CapprovError as error:
        return dg.SkipReason(str(error))
    settings = pipeline.study.model_dump(mode="json", exclude={"compute", "schedule"})
    versions = {name: stage.version for name, stage in pipeline.stages.items()}
    before, now = context.cursor, fingerprint([pipeline.store.files.url, settings, versions])
    if before in (None, now):
        context.update_cursor(now)
        return dg.SkipReason("The study has not changed.")
    if find_runs(context.instance, statuses=UNDER_WAY):  # it may still go by the old settings
        return dg.SkipReason("The study has changed. Waiting for the runs under way to end.")
    context.update_cursor(now)
    return dg.RunRequest()
