"""Dagster resources, and what a deployment needs around them."""

from capprov_resources.compute import ComputeResource
from capprov_resources.study import StudyResource
