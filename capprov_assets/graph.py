"""A study as Dagster definitions, with the jobs that are no selection of assets."""

from collections.abc import Mapping

import dagster as dg

from capprov.graph.pipeline import Pipeline, Walk
from capprov.operations.summary import closing_words, print_stage, problems, tally
from capprov_assets.assets import build_asset, build_checks, build_source, finishing_op
from capprov_assets.automation import build_schedule, build_sensor, frozen_stages
from capprov_assets.records import StudySurvey
from capprov_assets.steps import Steps
from capprov_resources import ComputeResource, StudyResource

# Browsers remember a launchpad's config, so with plain values they would go on launching a study served earlier.
_DEPLOYED = StudyResource(path=dg.EnvVar("CAPPROV_STUDY"), root=dg.EnvVar("CAPPROV_ROOT"))


def build_definitions(
    pipeline: Pipeline, pods: dg.ExecutorDefinition | None = None, study: StudyResource = _DEPLOYED
) -> dg.Definitions:
    """`pods` is the executor of a cluster. Without it a run's steps share one process, and so a loaded model."""
    steps, schedule = Steps(pipeline, on_cluster=pods is not None), pipeline.study.schedule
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
        jobs=jobs.values(),
        schedules=[build_schedule(schedule, jobs)] if schedule.cron else [],
        sensors=[build_sensor(jobs["refresh_assets"], list(finishers)), automation],
        resources={"study": study, "compute": ComputeResource(on_cluster=pods is not None)},
        executor=pods or dg.in_process_executor.configured({"retries": {"disabled": {}}}),
    )


def build_jobs(steps: Steps, finishers: Mapping[str, dg.OpDefinition]) -> dict[str, dg.JobDefinition]:
    pipeline, pods, frozen = steps.pipeline, steps.pipeline.study.compute, frozen_stages(steps.pipeline)
    analyses = [name for name in pipeline.stages if name not in frozen]
    largest = max(analyses, key=lambda name: pods.pod(name, on_gpu=False).memory_bytes, default="")

    @dg.job
    def run_study() -> None:
        """Builds all that failed, is missing or is out of date, in one run."""
        ends = steps.wire(pipeline.order(), [])
        for name, finish in finishers.items():
            finish(**{stage: ends[stage] for stage in steps.assets[name].stages})

    @dg.op(**steps.options(largest))
    def aggregate_scores(context: dg.OpExecutionContext, study: StudyResource) -> None:
        result = Walk(study.pipeline, frozen_stages(study.pipeline), print_stage).build()
        context.log.info("\n".join([tally(result), *closing_words(study.pipeline, result.complete)]))
        if result.failures:
            raise dg.Failure(problems(result), allow_retries=any(one.transient for one in result.failures))

    @dg.job
    def reaggregate() -> None:
        """Rebuilds the matrices and the report from the scores that exist. It starts no GPU step."""
        aggregate_scores()

    @dg.op(**steps.options())
    def survey_study(context: dg.OpExecutionContext, study: StudyResource, compute: ComputeResource) -> None:
        StudySurvey(compute.recalling_checks(study), context.instance, look_at=study.pipeline.stages).record()

    @dg.job
    def refresh_assets() -> None:
        """Observes the corpus, benchmarks and models, and shows what the store holds for them. It builds nothing."""
        survey_study()

    return {job.name: job for job in (run_study, reaggregate, refresh_assets)}
