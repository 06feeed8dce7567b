"""Where models run."""

import dagster as dg

from capprov import CapprovError
from capprov.models.loading import device


class ModelsResource(dg.ConfigurableResource):
    """Models load once per process, from the cache in HF_HOME, onto CUDA if there is one."""

    def require_gpu(self) -> None:
        if device().type != "cuda":
            raise CapprovError(
                "this GPU pod finds no GPU. Check the node's driver and device plugin, and that the image has a CUDA "
                "build of torch. To go on with the CPU, set compute.gpu.allow_cpu in the study."
            )
