"""A study as Dagster definitions."""

import dagster as dg

from capprov_assets.assets import build_asset
from capprov_assets.jobs import reaggregate, refresh_assets, run_study
from capprov_assets.schedules import build_schedule
from capprov_assets.sensors import housekeeping, study_changes
from capprov_resources import ComputeResource, ModelsResource, OpenStudy, StoreResource, StudyResource
from capprov_resources.compute import step_executor


def build_definitions(study: StudyResource | OpenStudy) -> dg.Definitions:
    pipeline = study.open()
    root = pipeline.store.files.url
    return dg.Definitions(
        assets=[build_asset(pipeline, name) for name in pipeline.order()],
        jobs=[run_study, reaggregate, refresh_assets],
        schedules=[build_schedule(pipeline.study.schedule)],
        sensors=[housekeeping, study_changes],
        resources={
            "study": dg.ResourceDefinition.hardcoded_resource(
                study, f"{pipeline.study.name}: {pipeline.file or 'built in'}"
            ),
            "store": dg.ResourceDefinition.hardcoded_resource(StoreResource(root), root),
            "models": ModelsResource(),
            "compute": ComputeResource(),
        },
        executor=step_executor,
    )
