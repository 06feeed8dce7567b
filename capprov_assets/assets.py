"""A study's assets: its sources, and a graph of steps for each of the others."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from capprov.graph.pipeline import WalkResult
from capprov.graph.planner import Failure
from capprov.operations.summary import closing_words, problems
from capprov_assets import records
from capprov_assets.layout import Asset
from capprov_assets.metadata import asset_metadata, column_metadata
from capprov_assets.steps import Steps
from capprov_resources import ComputeResource, StudyResource

_PARTITION_TAGS = ("dagster/partition", "dagster/asset_partition_range_start")


def build_source(steps: Steps, asset: Asset) -> dg.SourceAsset:
    tags = steps.options(asset.main)["tags"]

    @dg.observable_source_asset(name=asset.name, description=asset.description, op_tags=tags)
    def observe(context: dg.OpExecutionContext, study: StudyResource, compute: ComputeResource) -> dg.DataVersion:
        survey = records.StudySurvey(compute.recalling_checks(study), context.instance, look_at=asset.stages)
        return dg.DataVersion(survey.version_of(asset))

    return observe


def finishing_op(steps: Steps, asset: Asset) -> dg.OpDefinition:
    ins, out = {name: dg.In(dg.Nothing) for name in asset.stages}, dg.Out(dg.Nothing, is_required=False)

    @dg.op(name=f"finish_{asset.name}", ins=ins, out=out, **steps.options())
    def finish(context: dg.OpExecutionContext, study: StudyResource) -> Iterator[Any]:
        """Makes sure that the store has all of the asset, and records it."""
        pipeline, selection = study.pipeline, context.run.asset_selection or ()
        pipeline.refresh()
        chosen = context.partition_keys if context.has_assets_def and asset.partitions else asset.partitions
        for name in asset.stages:
            if missing := [key for key in asset.keys(pipeline, name, chosen) if not pipeline.output(name, key).exists]:
                failures = [Failure(name, key, pipeline.failure(name, key) or "is not built") for key in missing]
                raise dg.Failure(problems(WalkResult(failures=failures)), allow_retries=False)
        pipeline.release_replaced(complete := asset.stages if chosen == asset.partitions else [])
        words = "\n".join(closing_words(pipeline, complete))
        if not context.has_assets_def:
            yield from records.unrecorded(pipeline, context.instance, asset, asset.partitions or [""])
            yield dg.Output(None, metadata={"result": words})  # which `capprov run --cluster` prints
        elif not asset.partitions or len(selection) != 1:  # each partition is already recorded, with its own metadata
            version = dg.DataVersion(records.data_version(pipeline, asset, chosen))
            yield dg.Output(None, metadata=asset_metadata(pipeline, asset, chosen), data_version=version)

    return finish


def build_asset(steps: Steps, asset: Asset, finish: dg.OpDefinition) -> dg.AssetsDefinition:
    pipeline = steps.pipeline
    mapping = dg.AllPartitionMapping() if asset.partitions else None

    @dg.graph_asset(
        name=asset.name,
        description=f"{asset.description}\n\nIts steps: {', '.join(f'`{name}`' for name in asset.stages)}.",
        ins={dep.name: dg.AssetIn(dagster_type=dg.Nothing, partition_mapping=mapping) for dep in asset.deps},
        partitions_def=asset.partitions_def,
        backfill_policy=dg.BackfillPolicy.single_run(),
        code_version=asset.code_version,
        automation_condition=_following_backfills(steps, asset),
        metadata=column_metadata(pipeline.stage(asset.main)),
        kinds={"gpu"} if any(pipeline.stage(name).uses_gpu(pipeline.study) for name in asset.stages) else None,
    )
    def steps_of_asset(**upstream: Any) -> Any:
        return finish(**steps.wire(asset.stages, list(upstream.values())))

    return steps_of_asset


def _following_backfills(steps: Steps, asset: Asset) -> dg.AutomationCondition | None:
    """What joins the shards is built as soon as a run of some of them has left all up to date."""
    if not (joined := [dep.name for dep in asset.deps if steps.pipeline.stage(dep.main).partial]):
        return None
    when = dg.AutomationCondition
    alone, by_range = (when.any_new_update_has_run_tags(tag_keys={tag}) for tag in _PARTITION_TAGS)
    backfilled = when.any_deps_match(by_range | alone).allow(dg.AssetSelection.assets(*joined))
    busy, incomplete = when.in_progress(), when.missing() | when.any_checks_match(~when.check_passed())
    unready = when.any_deps_match(busy if steps.pipeline.study.attribution.allow_partial else busy | incomplete)
    return (backfilled.since_last_handled() & ~unready & ~busy).with_label("follow a backfill")


def build_checks(steps: Steps, asset: Asset) -> dg.AssetsDefinition:
    options = steps.options()
    specs = [dg.AssetCheckSpec(records.UP_TO_DATE, asset=asset.name, description="The store has it for today's study.")]
    for name, (_, check) in records.stage_checks(steps.pipeline, asset).items():
        specs.append(dg.AssetCheckSpec(name, asset=asset.name, description=check.description))

    @dg.multi_asset_check(
        name=f"check_{asset.name}", specs=specs, op_tags=options["tags"], retry_policy=options["retry_policy"]
    )
    def checks(
        context: dg.AssetCheckExecutionContext, study: StudyResource, compute: ComputeResource
    ) -> Iterator[dg.AssetCheckResult]:
        survey = records.StudySurvey(compute.recalling_checks(study), context.instance)
        yield from (dg.AssetCheckResult(**fields) for fields in survey.check_results(asset))

    return checks
