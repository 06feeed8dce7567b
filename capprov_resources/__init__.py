"""Dagster resources: the study, the store, the models and the compute."""

from dataclasses import replace

import dagster as dg

from capprov_resources.compute import ComputeResource
from capprov_resources.instance import process_tags
from capprov_resources.internals import tag_run
from capprov_resources.models import ModelsResource
from capprov_resources.study import StoreResource, StudyResource


def build_resources(study: StudyResource) -> dict[str, dg.ResourceDefinition]:
    """Each run and each tick gets its own."""

    def compute(context: dg.InitResourceContext) -> ComputeResource:
        assert context.instance
        resource = ComputeResource(context.instance, context.resources.study)
        if context.run and not resource.on_cluster:  # so that the run can be failed if this process dies
            tag_run(context.instance, context.run.run_id, process_tags(context.run.run_id))
        return resource

    return {
        "store": dg.ResourceDefinition.hardcoded_resource(study.store, study.store.root),
        "study": dg.ResourceDefinition(
            lambda context: replace(study, store=context.resources.store), None, study.path or "Built in.", {"store"}
        ),
        "compute": dg.ResourceDefinition(compute, None, ComputeResource.__doc__, {"study"}),
        "models": dg.ResourceDefinition(
            lambda context: ModelsResource(context.resources.compute), None, ModelsResource.__doc__, {"compute"}
        ),
    }
