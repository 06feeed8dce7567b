"""One Dagster asset for each stage."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import dagster as dg

from capprov import CapprovError, Pipeline
from capprov.files.storage import DiskFull, Unreachable
from capprov.graph.pipeline import describe_error
from capprov.graph.stage import Stage
from capprov.messages.progress import console, progress
from capprov.operations.summary import REPORT, copy_report
from capprov.store import Output
from capprov.study.operations import PodSettings
from capprov_assets.metadata import check_fields, materialization, output_metadata, table_schema
from capprov_assets.partitions import partition_mapping, partitions_definition, register_keys_found_by
from capprov_resources.pods import pod_config

CAUSES = "causes"
"""The metadata of a failed step that maps each failed partition to its cause."""
_GROUPS = {"preflight": "models", "planted_ranks": "analysis"}
"""Stages that would draw a cycle between groups if they were shown in their own module's."""


def pod_settings(pipeline: Pipeline, name: str) -> PodSettings:
    compute = pipeline.study.compute
    return compute.gpu if pipeline.stage(name).uses_gpu(pipeline.study) else compute.cpu


def build_asset(pipeline: Pipeline, name: str, retries: bool = True) -> dg.AssetsDefinition:
    stage, pod = pipeline.stage(name), pod_settings(pipeline, name)
    on_gpu = stage.uses_gpu(pipeline.study)
    schema = next(iter(stage.tables.values()), None)

    @dg.asset(
        name=name,
        description=inspect.getdoc(stage),
        group_name=_group(stage),
        deps=[
            dg.AssetDep(dep, partition_mapping=partition_mapping(pipeline, name, dep)) for dep in pipeline.deps(name)
        ],
        partitions_def=partitions_definition(pipeline, name),
        check_specs=[
            dg.AssetCheckSpec(check.name, asset=name, description=check.description, blocking=check.blocking)
            for check in stage.checks
        ],
        metadata={"dagster/column_schema": table_schema(schema)} if schema else None,
        kinds={"gpu"} if on_gpu else None,
        code_version=str(stage.version),
        pool=pipeline.study.compute.gpu.pool if on_gpu else None,
        op_tags={"dagster-k8s/config": pod_config(pod)},
        retry_policy=dg.RetryPolicy(pod.retries, delay=5, backoff=dg.Backoff.EXPONENTIAL) if retries else None,
        required_resource_keys={"study", "models", "compute"},
        output_required=stage.partitions is None,
    )
    def materialize(context: dg.AssetExecutionContext) -> Iterator[Any]:
        try:
            yield from _materialize(context, context.resources.study.open(), name)
        except (KeyboardInterrupt, dg.DagsterExecutionInterruptedError):
            if not context.resources.compute.is_cluster(context.instance):
                raise
            # The pod reports its own end before its Job fails, so the executor never looks up the cause.
            raise dg.DagsterExecutionInterruptedError(
                f"The pod was told to stop. It was evicted, passed the study's deadline_seconds "
                f"({pod.deadline_seconds}, with the wait for a node), or its run was terminated."
            ) from None

    return materialize


def _group(stage: Stage) -> str:
    return _GROUPS.get(stage.name) or type(stage).__module__.removeprefix("capprov.stages.").split(".")[0]


def _materialize(context: dg.AssetExecutionContext, pipeline: Pipeline, name: str) -> Iterator[Any]:
    """Builds the run's partitions in turn. One that fails does not stop the rest."""
    keys = list(context.partition_keys) if name in pipeline.stages and pipeline.stage(name).partitions else [""]
    causes: dict[str, str] = {}  # not the exceptions, whose tracebacks would keep a model on the GPU
    crashed = unreachable = False
    with progress(name, len(keys), "partitions") if len(keys) > 1 else nullcontext(lambda _: None) as advance:
        for key in keys:
            try:
                events = _events(pipeline, _build(context, pipeline, name, key), alone=len(keys) == 1)
            except Exception as error:
                _raise_if_interrupted(error)
                if not isinstance(error, CapprovError):
                    context.log.error(traceback.format_exc())
                    if not crashed:
                        console.print(traceback.format_exc())
                    crashed = True
                unreachable |= isinstance(error, Unreachable)
                causes[key] = describe_error(error)
                if isinstance(error, DiskFull):
                    break
            else:
                yield from events
            advance(1)
    if causes:
        raise dg.Failure(
            "\n".join(f"{name}[{key}]: {cause}" if key else cause for key, cause in causes.items()),
            metadata={CAUSES: dg.MetadataValue.json(causes)},
            allow_retries=crashed or unreachable,
        )


def _build(context: dg.AssetExecutionContext, pipeline: Pipeline, name: str, key: str) -> Output:
    if key not in pipeline.keys(name):
        raise CapprovError(f"the study no longer has the partition {key!r}. Launch run_study to renew the list.")
    needs_gpu = pipeline.stage(name).uses_gpu(pipeline.study) and not pipeline.study.compute.gpu.allow_cpu
    try:
        # Dagster's blocking checks only stop steps of the same run.
        for dep in pipeline.deps(name):
            pipeline.require_checks(dep)
        if needs_gpu and context.resources.compute.is_cluster(context.instance):
            context.resources.models.require_gpu()
    except CapprovError as error:
        pipeline.note_failure(name, key, str(error))
        raise
    output = pipeline.build(name, key).output
    register_keys_found_by(pipeline, context.instance, name)
    if name == REPORT:
        copy_report(pipeline)
    return output


def _events(pipeline: Pipeline, output: Output, alone: bool) -> list[Any]:
    if not alone:  # a result would mark the whole range as done, with one data version
        return [materialization(pipeline, output)]
    version = dg.DataVersion(output.fingerprint)
    checks = pipeline.stage(output.stage).checks
    return [
        dg.MaterializeResult(metadata=output_metadata(pipeline, output), data_version=version),
        *(dg.AssetCheckResult(**check_fields(pipeline, output.stage, check)) for check in checks),
    ]


def _raise_if_interrupted(error: BaseException | None) -> None:
    """Some libraries wrap Ctrl-C in an ordinary exception."""
    while error is not None:
        if isinstance(error, KeyboardInterrupt | dg.DagsterExecutionInterruptedError):
            raise error
        error = error.__cause__ or error.__context__
