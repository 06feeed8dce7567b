"""Scheduled re-aggregation."""

from collections.abc import Mapping

import dagster as dg

from capprov import CapprovError
from capprov.operations.inputs import inputs_stamp
from capprov.operations.reaggregation import frozen_stages, reason_to_skip
from capprov.store import fingerprint
from capprov.study.operations import ScheduleSettings
from capprov_assets.records import UNREADABLE, changed_sources
from capprov_resources import ComputeResource, StudyResource
from capprov_resources.instance import UNDER_WAY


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
