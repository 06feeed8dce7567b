"""Dagster resources, and what a deployment needs around them."""

from capprov_resources.resources import ComputeResource, StudyResource, deployed_study
