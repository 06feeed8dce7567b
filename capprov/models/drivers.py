"""Why torch finds no GPU. It gives no reason itself."""

import ctypes
from contextlib import suppress
from functools import cache

from capprov.messages import CapprovError

_NVML = "libnvidia-ml.so.1"
LEAST_DRIVER = 580
"""For CUDA 13, which the pinned torch brings."""


@cache
def driver_version(library: str = _NVML) -> str | None:
    with suppress(OSError):
        nvml, text = ctypes.CDLL(library), ctypes.create_string_buffer(80)
        if nvml.nvmlInit_v2() == 0 and nvml.nvmlSystemGetDriverVersion(text, len(text)) == 0:
            return text.value.decode()
    return None


def refuse_old_driver(library: str = _NVML) -> None:
    """torch would use the CPU without a word, and a study would then keep the precision that suits the CPU."""
    if (driver := driver_version(library)) and int(driver.partition(".")[0]) < LEAST_DRIVER:
        raise CapprovError(
            f"this machine has NVIDIA driver {driver}, and its build of torch needs {LEAST_DRIVER} or later. Update "
            'the driver, or install a torch for its CUDA version. To use the CPU, set CUDA_VISIBLE_DEVICES="".'
        )


def no_gpu_message(driver: str | None) -> str:
    if driver is None:
        cause = "It has no NVIDIA driver. Check the node's driver and device plugin, and compute.gpu.runtime_class."
    else:
        cause = (
            f"Its node has NVIDIA driver {driver}. The image needs {LEAST_DRIVER} or later, and a CUDA build of torch."
        )
    return f"this GPU pod finds no GPU. {cause} To go on with the CPU, set compute.gpu.allow_cpu in the study."
