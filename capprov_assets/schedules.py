"""Scheduled re-aggregation."""

import dagster as dg

from capprov import CapprovError
from capprov.operations.reaggregation import reason_to_skip
from capprov.study.operations import ScheduleSettings
from capprov_assets.jobs import reaggregate
from capprov_assets.launchers import UNDER_WAY
from capprov_resources import StudyResource
from capprov_resources.instance import find_runs


def build_schedule(settings: ScheduleSettings) -> dg.ScheduleDefinition:
    @dg.schedule(
        job=reaggregate,
        cron_schedule=settings.cron or "@hourly",
        execution_timezone=settings.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING if settings.cron else dg.DefaultScheduleStatus.STOPPED,
    )
    def reaggregation(
        context: dg.ScheduleEvaluationContext, study: dg.ResourceParam[StudyResource]
    ) -> dg.RunRequest | dg.SkipReason:
        """Rebuilds the matrices and the report when scores or analysis settings have changed."""
        if find_runs(context.instance, job_name=reaggregate.name, statuses=UNDER_WAY):
            return dg.SkipReason("The last re-aggregation is still under way.")
        try:
            reason = reason_to_skip(study.pipeline)
        except CapprovError as error:
            reason = str(error)
        return dg.SkipReason(reason) if reason else dg.RunRequest()

    return reaggregation
