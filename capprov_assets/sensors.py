"""Noticing changes to the study and its inputs, and looking after the pods of a cluster."""

import json
from collections.abc import Sequence

import dagster as dg

from capprov import CapprovError
from capprov.operations.inputs import inputs_stamp
from capprov.store import fingerprint
from capprov_assets.records import UP_TO_DATE
from capprov_resources import StudyResource, internals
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


@dg.sensor(minimum_interval_seconds=15, default_status=dg.DefaultSensorStatus.RUNNING)
def housekeeping(context: dg.SensorEvaluationContext) -> dg.SkipReason:
    """Removes the pods of runs that are over, and tells each run why a pod of its own waits or has died."""
    from capprov_resources.step_jobs import tend_step_jobs

    context.update_cursor(json.dumps(tend_step_jobs(context.instance, json.loads(context.cursor or "{}"))))
    return dg.SkipReason("It launches no run.")
