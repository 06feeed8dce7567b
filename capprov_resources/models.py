"""Where models run."""

from dataclasses import dataclass

from capprov import CapprovError
from capprov.models.loading import device
from capprov_resources.compute import ComputeResource


@dataclass(frozen=True)
class ModelsResource:
    """Models load once per process, from the cache in HF_HOME, onto CUDA if there is one."""

    compute: ComputeResource

    def require_device(self, gpu_stage: bool) -> None:
        """A pod that was paid for as a GPU pod must not go on with the CPU in silence."""
        if gpu_stage and self.compute.on_cluster and not self.compute.gpu.allow_cpu and device().type != "cuda":
            raise CapprovError(
                "this GPU pod finds no GPU. Check the node's driver and device plugin, and that the image has a CUDA "
                "build of torch. To go on with the CPU, set compute.gpu.allow_cpu in the study."
            )
