"""Where steps run."""

import dagster as dg

from capprov import CapprovError
from capprov.graph.pipeline import Pipeline
from capprov.models.loading import device
from capprov.models.memory import driver_version, no_gpu_message
from capprov_resources.study import StudyResource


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
