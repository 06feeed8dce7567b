"""Scheduled re-aggregation."""

from collections.abc import Mapping

import dagster as dg

from capprov import CapprovError
from capprov.operations.reaggregation import frozen_stages, reason_to_skip
from capprov.study.operations import ScheduleSettings
from capprov_assets.records import changed_sources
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
            if reason and (changed := " and ".join(one.name for one in changed_sources(pipeline, context.instance))):
                reason = None if settings.score else f"The {changed} changed. Launch run_study, or set schedule.score."
        except CapprovError as error:
            reason = str(error)
        return dg.SkipReason(reason) if reason else dg.RunRequest()

    return reaggregation
