"""Dagster resources: the study, the store, the models and the compute."""

from capprov_resources.compute import ComputeResource
from capprov_resources.models import ModelsResource
from capprov_resources.study import OpenStudy, StoreResource, StudyResource

__all__ = ["ComputeResource", "ModelsResource", "OpenStudy", "StoreResource", "StudyResource"]
