"""Noticing changes to the study and its inputs."""

import json
import uuid

import dagster as dg

from capprov import CapprovError
from capprov.graph.pipeline import Pipeline
from capprov.operations.inputs import inputs_stamp
from capprov.store import fingerprint
from capprov_assets.jobs import refresh_assets
from capprov_assets.launchers import UNDER_WAY
from capprov_resources import StudyResource, internals, notes
from capprov_resources.instance import find_runs


def build_sensor(loaded: Pipeline) -> dg.SensorDefinition:
    """`loaded` is the study that the definitions were made from."""
    load = uuid.uuid4().hex

    @dg.sensor(job=refresh_assets, minimum_interval_seconds=30, default_status=dg.DefaultSensorStatus.RUNNING)
    def study_changes(
        context: dg.SensorEvaluationContext, study: dg.ResourceParam[StudyResource]
    ) -> dg.RunRequest | dg.SkipReason:
        """Renews the graph and the asset pages when the study, its corpus, its benchmarks or its models change."""
        try:
            pipeline = study.pipeline
            state = _state(pipeline)
        except CapprovError as error:
            return dg.SkipReason(str(error))
        instance = context.instance
        if _settings(pipeline) != _settings(loaded):  # it may have other assets, benchmarks, pods or another schedule
            notes.write(instance, notes.RELOAD, [load, _settings(pipeline)])
        # An asset that is built by hand can put those after it out of date, or settle that they are not.
        event = internals.last_materialization(instance, pipeline.stages)
        cursor = context.cursor or ""
        before = json.loads(cursor) if cursor.startswith("[") else [None, 0]
        if state == before[0] and event in (before[1], notes.read(instance, notes.SURVEYED)):
            return dg.SkipReason("Nothing has changed.")
        if not (event or pipeline.ledger.stages()):
            return dg.SkipReason("Nothing is built yet.")
        if find_runs(instance, statuses=UNDER_WAY):  # it may still go by the old settings
            if state != before[0]:  # even if the edit is taken back, that run may have seen it
                context.update_cursor(json.dumps([None, 0]))
            return dg.SkipReason("Waiting for the runs under way to end.")
        context.update_cursor(json.dumps([state, event]))
        return dg.RunRequest()

    return study_changes


def _settings(pipeline: Pipeline, *without: str) -> str:
    return fingerprint(pipeline.study.model_dump(mode="json", exclude=set(without)))


def _state(pipeline: Pipeline) -> str:
    """All that decides addresses."""
    settings = _settings(pipeline, "compute", "schedule")
    versions = {name: stage.version for name, stage in pipeline.stages.items()}
    return fingerprint([pipeline.store.files.url, settings, versions, inputs_stamp(pipeline)])
