"""The jobs that are no selection of assets: the whole study in one run, re-aggregation, and a look at the inputs."""

from collections.abc import Mapping

import dagster as dg

from capprov.graph.pipeline import Walk
from capprov.operations.reaggregation import frozen_stages
from capprov.operations.summary import closing_words, print_stage, problems, tally
from capprov_assets.records import StudySurvey
from capprov_assets.steps import Steps
from capprov_resources import ComputeResource, StudyResource
from capprov_resources.pods import op_options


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

    @dg.op(**op_options(pods, largest))
    def aggregate_scores(context: dg.OpExecutionContext, study: StudyResource) -> None:
        result = Walk(study.pipeline, frozen_stages(study.pipeline), print_stage).build()
        context.log.info("\n".join([tally(result), *closing_words(study.pipeline, result.complete)]))
        if result.failures:
            raise dg.Failure(problems(result), allow_retries=any(one.transient for one in result.failures))

    @dg.job
    def reaggregate() -> None:
        """Rebuilds the matrices and the report from the scores that exist. It starts no GPU step."""
        aggregate_scores()

    @dg.op(**op_options(pods))
    def survey_study(context: dg.OpExecutionContext, study: StudyResource, compute: ComputeResource) -> None:
        StudySurvey(compute.recalling_checks(study), context.instance, look_at=study.pipeline.stages).record()

    @dg.job
    def refresh_assets() -> None:
        """Observes the corpus, benchmarks and models, and shows what the store holds for them. It builds nothing."""
        survey_study()

    return {job.name: job for job in (run_study, reaggregate, refresh_assets)}
