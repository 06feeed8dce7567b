"""The jobs that walk the graph: the whole study, re-aggregation, and renewing what the UI shows."""

import dagster as dg

from capprov import CapprovError, Pipeline
from capprov.operations.reaggregation import left_alone
from capprov.operations.summary import closing_words
from capprov_assets.launchers import InProcess, Queued, cancel_abandoned_runs
from capprov_assets.records import record_study
from capprov_assets.walk import Walk
from capprov_resources.compute import process_executor
from capprov_resources.instance import without_capture

RESULT = "result"
"""The metadata that holds what `capprov run` prints on stdout."""


class Extent(dg.Config):
    until: str | None = None
    """Builds only this asset and what it needs."""


def _walk(context: dg.OpExecutionContext, pipeline: Pipeline, names: list[str], leave: set[str]) -> None:
    compute = context.resources.compute
    if compute.is_cluster(context.instance):
        compute.size_gpu_pool(context.instance, pipeline.study.compute.gpu)
        cancel_abandoned_runs(context.instance)  # or this walk would wait for runs that are about to be cancelled
        try:
            outcome = Walk(pipeline, context.instance, Queued(pipeline, context), context.log.info).go(names, leave)
        finally:
            cancel_abandoned_runs(context.instance, ending=context.run.run_id)
    else:
        with without_capture(context.instance) as instance:
            outcome = Walk(pipeline, instance, InProcess(pipeline, instance), context.log.info).go(names, leave)
    result = closing_words(pipeline, outcome)
    if outcome.failures:
        context.log.info(result)
        raise dg.Failure(outcome.problems())
    context.add_output_metadata({RESULT: dg.MetadataValue.text(result)})


@dg.op(required_resource_keys={"study", "compute"}, out=dg.Out(dg.Nothing))
def walk_study(context: dg.OpExecutionContext, config: Extent) -> None:
    try:
        pipeline = context.resources.study.open()
        _walk(context, pipeline, pipeline.order(config.until), leave=set())
    except CapprovError as error:
        raise dg.Failure(str(error)) from None


@dg.op(required_resource_keys={"study", "compute"}, out=dg.Out(dg.Nothing))
def walk_without_gpu(context: dg.OpExecutionContext) -> None:
    try:
        pipeline = context.resources.study.open()
        _walk(context, pipeline, pipeline.order(), leave=left_alone(pipeline))
    except CapprovError as error:
        raise dg.Failure(str(error)) from None


@dg.op(required_resource_keys={"study"}, out=dg.Out(dg.Nothing))
def record_stored_outputs(context: dg.OpExecutionContext) -> None:
    try:
        record_study(context.resources.study.open(), context.instance)
    except CapprovError as error:
        raise dg.Failure(str(error)) from None


@dg.job(executor_def=process_executor)
def run_study() -> None:
    """Runs the whole study, finding its partitions as it goes. It builds only what failed or is missing."""
    walk_study()


@dg.job(executor_def=process_executor)
def reaggregate() -> None:
    """Rebuilds the matrices and the report from the scores that exist. It starts no GPU step."""
    walk_without_gpu()


@dg.job(executor_def=process_executor)
def refresh_assets() -> None:
    """Makes the asset pages show what the store holds for the study as it is now. It builds nothing."""
    record_stored_outputs()
