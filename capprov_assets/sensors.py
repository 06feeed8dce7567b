"""Tidying up after runs that died."""

import dagster as dg

from capprov_resources.instance import fail_dead_runs


@dg.sensor(
    minimum_interval_seconds=30,
    default_status=dg.DefaultSensorStatus.RUNNING,
    required_resource_keys={"study", "compute"},
)
def housekeeping(context: dg.SensorEvaluationContext) -> dg.SkipReason:
    """On a cluster, removes the pods of dead runs and sizes the GPU pool. Locally, fails runs that were killed."""
    compute = context.resources.compute
    if not compute.is_cluster(context.instance):
        return dg.SkipReason(f"Failed {len(fail_dead_runs(context.instance))} runs whose process was killed.")
    from capprov_resources.cluster import remove_orphaned_steps

    removed = remove_orphaned_steps(context.instance)
    compute.size_gpu_pool(context.instance, context.resources.study.open().study.compute.gpu)
    return dg.SkipReason(f"Removed {', '.join(removed)}." if removed else "No pod has outlived its run.")
