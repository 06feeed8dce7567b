"""A study as Dagster definitions."""

import dagster as dg

from capprov.stages import study_on
from capprov_assets.assets import build_asset
from capprov_assets.housekeeping import housekeeping
from capprov_assets.jobs import materialize_all, reaggregate, refresh_assets, run_study
from capprov_assets.schedules import build_schedule
from capprov_assets.sensors import build_sensor
from capprov_resources import StudyResource, build_resources
from capprov_resources.compute import step_executor


def build_definitions(study: StudyResource) -> dg.Definitions:
    pipeline = study.shared or study_on(study.store.open(), study.path, offline=True)
    return dg.Definitions(
        assets=[build_asset(pipeline, name) for name in pipeline.order()],
        jobs=[run_study, materialize_all, reaggregate, refresh_assets],
        schedules=[build_schedule(pipeline.study.schedule)],
        sensors=[housekeeping, build_sensor(pipeline)],
        resources=build_resources(study),
        executor=step_executor,
    )
