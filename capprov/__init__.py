"""Capability provenance as plain functions. This package never imports Dagster."""

from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError
from capprov.stages import open_study

__all__ = ["CapprovError", "Pipeline", "open_study"]
