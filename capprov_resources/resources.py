"""The two resources: the study on its store, and the machine on which steps run."""

import os
from functools import cached_property

import dagster as dg

from capprov import CapprovError
from capprov.graph.pipeline import Pipeline
from capprov.models.loading import device
from capprov.models.memory import driver_version, no_gpu_message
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


class ComputeResource(dg.ConfigurableResource[None]):
    """This machine, where a run's steps share one process and its loaded model, or a pod for each step."""

    on_cluster: bool

    def require_device(self, gpu: bool) -> None:
        """A pod that was paid for as a GPU pod must not go on with the CPU in silence."""
        if gpu and self.on_cluster and device().type != "cuda":
            raise CapprovError(no_gpu_message(driver_version()))

    def recalling_checks(self, study: StudyResource) -> Pipeline:
        """The study, which on a cluster runs no check, since one may need all the memory of its stage's pod."""
        study.pipeline.runs_checks = not self.on_cluster
        return study.pipeline


def deployed_study(offline: bool = False) -> Pipeline:
    """The study that CAPPROV_STUDY names, on the store at CAPPROV_ROOT. Sets either to its default if it is unset."""
    os.environ["CAPPROV_ROOT"] = root = os.environ.get("CAPPROV_ROOT") or DEFAULT_ROOT
    return study_on(Store(root), os.environ.setdefault("CAPPROV_STUDY", ""), offline)
