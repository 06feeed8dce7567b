"""The study and its store."""

import os
from functools import cached_property

import dagster as dg

from capprov.graph.pipeline import Pipeline
from capprov.stages import DEFAULT_ROOT, study_on
from capprov.store import Store


class StudyResource(dg.ConfigurableResource[None]):
    """A study file on a store. Every run and tick reads it afresh."""

    path: str
    """Empty for the built-in example."""
    root: str
    """The store: a folder or an s3:// URL."""

    @cached_property
    def pipeline(self) -> Pipeline:
        return study_on(Store(self.root), self.path)


def deployed_study(offline: bool = False) -> Pipeline:
    """The one that CAPPROV_STUDY names, on the store at CAPPROV_ROOT. Both get their defaults if they are not set."""
    os.environ["CAPPROV_ROOT"] = root = os.environ.get("CAPPROV_ROOT") or DEFAULT_ROOT
    return study_on(Store(root), os.environ.setdefault("CAPPROV_STUDY", ""), offline)
