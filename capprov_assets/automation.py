"""The schedule that re-aggregates, and the sensor that notices changes to the study and its inputs."""

from collections.abc import Collection, Mapping, Sequence

import dagster as dg

from capprov.graph.graph import Graph
from capprov.graph.planner import Planner, Step
from capprov.messages import CapprovError, NotBuilt
from capprov.operations.inputs import inputs_stamp
from capprov.stages.attribution.documents import ShardScores
from capprov.store import fingerprint
from capprov.study.operations import ScheduleSettings
from capprov_assets.records import UNREADABLE, UP_TO_DATE, changed_sources
from capprov_resources import ComputeResource, StudyResource, internals
from capprov_resources.instance import UNDER_WAY


def build_sensor(refresh: dg.JobDefinition, assets: Sequence[str]) -> dg.SensorDefinition:
    @dg.sensor(job=refresh, minimum_interval_seconds=15, default_status=dg.DefaultSensorStatus.RUNNING)
    def study_changes(context: dg.SensorEvaluationContext, study: StudyResource) -> dg.SensorResult | dg.SkipReason:
        """Renews the asset pages after a run, and when the study, its corpus, its benchmarks or its models change."""
        instance = context.instance
        try:
            pipeline = study.pipeline
            versions = [stage.version for stage in pipeline.stages.values()]
            state = [study.root, pipeline.study, versions, inputs_stamp(pipeline)]
        except CapprovError as error:
            failed = [
                dg.AssetCheckEvaluation(dg.AssetKey(one), UP_TO_DATE, False, description=str(error)) for one in assets
            ]
            news = failed if context.cursor != str(error) else []
            return dg.SensorResult(skip_reason=str(error), cursor=str(error), asset_events=news)
        runs = [record.dagster_run for record in instance.get_run_records(limit=20)]
        last = next((run for run in runs if run.job_name != refresh.name), None)
        if (cursor := fingerprint([state, last and last.run_id])) == context.cursor:
            return dg.SkipReason("Nothing has changed.")
        if not (last or context.cursor or pipeline.ledger.stages()):  # a first look at a large corpus takes long
            return dg.SkipReason("Nothing is built yet.")
        is_busy = instance.get_run_records(dg.RunsFilter(statuses=UNDER_WAY), limit=1)
        if is_busy or (last and internals.backfill_goes_on(instance, last)):
            return dg.SkipReason("Waiting for the runs under way to end.")
        return dg.SensorResult([dg.RunRequest()], cursor=cursor)

    return study_changes


def frozen_stages(graph: Graph) -> set[str]:
    """The stages that re-aggregation never builds: those on a GPU, those that scoring needs, and the observing ones.

    A new look at a changed corpus would put every score out of date, with no way to renew them.
    """
    fixed = {name for name, stage in graph.stages.items() if stage.observes or stage.uses_gpu(graph.study)}
    scoring = graph.order(ShardScores.name) if graph.study.model else graph.order()
    return fixed | {name for name in scoring if ShardScores.partitions not in graph.stage(name).limits}


def reason_to_skip(graph: Graph, frozen: Collection[str]) -> str | None:
    """Why the schedule launches no run, or None if a run that leaves the `frozen` stages alone would build something.

    What has failed with the same settings and inputs does not count, since it would fail at every tick.
    """
    planner, problems = Planner(graph), list[str]()
    for name in graph.order():
        step = Step(obstacle=planner.obstacle(name) or planner.unusable(name)) if name in frozen else planner.step(name)
        if obstacle := step.obstacle:
            planner.block(name, obstacle)
            problems.append(f"{obstacle.stage} is not complete." if isinstance(obstacle, NotBuilt) else str(obstacle))
        for key in (key for key in step.todo if key not in step.stored):
            if cause := graph.failure(name, key):
                problems.append(f"{name} failed: {cause}")
                if not graph.stage(name).partial:  # Dagster starts no partition of the stages after it
                    planner.block(name, CapprovError(cause))
            elif not (frozen and planner.unusable(ShardScores.name)):
                return None
    if problems:
        return f"No input changed that can be used yet. {problems[0]} The job run_study builds what is missing."
    return "No input changed since the matrices and the report were built."


def build_schedule(settings: ScheduleSettings, jobs: Mapping[str, dg.JobDefinition]) -> dg.ScheduleDefinition:
    job = jobs["run_study" if settings.score else "reaggregate"]

    @dg.schedule(
        settings.cron or "",
        job=job,
        execution_timezone=settings.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    def reaggregation(
        context: dg.ScheduleEvaluationContext, study: StudyResource, compute: ComputeResource
    ) -> dg.RunRequest | dg.SkipReason:
        """Rebuilds the matrices and the report when what they are made from has changed."""
        rivals = dg.RunsFilter(job_name=None if settings.score else job.name, statuses=UNDER_WAY)
        if context.instance.get_run_records(rivals, limit=1):
            return dg.SkipReason("A run is still under way.")
        try:
            pipeline = compute.recalling_checks(study)
            reason = reason_to_skip(pipeline, () if settings.score else frozen_stages(pipeline))
            changed = [one.name for one, seen in changed_sources(pipeline, context.instance) if seen != UNREADABLE]
            attempt = fingerprint([pipeline.study, inputs_stamp(pipeline), sorted(pipeline.ledger.noted())])
        except CapprovError as error:
            return dg.SkipReason(str(error))
        if reason and changed:
            reason = None if settings.score else f"The {changed[0]} changed. Launch run_study, or set schedule.score."
        tags = {"capprov/attempt": attempt}  # a killed pod notes no failure in the store, so its run must stop a repeat
        if context.instance.get_run_records(dg.RunsFilter(tags=tags, statuses=[dg.DagsterRunStatus.FAILURE]), limit=1):
            reason = reason or "Nothing has changed since the last run failed."
        return dg.SkipReason(reason) if reason else dg.RunRequest(tags=tags)

    return reaggregation
