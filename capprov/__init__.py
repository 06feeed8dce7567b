"""Capability provenance as plain functions. This package never imports Dagster."""

from capprov.errors import CapprovError
from capprov.pipeline import Pipeline
from capprov.stages import open_study

__all__ = ["CapprovError", "Pipeline", "open_study"]
