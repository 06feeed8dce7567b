"""Why a GPU pod finds no GPU."""

import ctypes
from contextlib import suppress

LEAST_DRIVER = 580
"""For CUDA 13, which the pinned torch brings."""


def driver_version(library: str = "libnvidia-ml.so.1") -> str | None:
    with suppress(OSError):
        nvml, text = ctypes.CDLL(library), ctypes.create_string_buffer(80)
        if nvml.nvmlInit_v2() == 0 and nvml.nvmlSystemGetDriverVersion(text, len(text)) == 0:
            return text.value.decode()
    return None


def no_gpu_message(driver: str | None) -> str:
    """torch gives no reason."""
    if driver is None:
        cause = "It has no NVIDIA driver. Check the node's driver and device plugin, and compute.gpu.runtime_class."
    elif int(driver.partition(".")[0]) < LEAST_DRIVER:
        cause = f"Its node has NVIDIA driver {driver}, and the image needs {LEAST_DRIVER} or later."
    else:
        cause = f"Its node has NVIDIA driver {driver}. Check that the image has a CUDA build of torch."
    return f"this GPU pod finds no GPU. {cause} To go on with the CPU, set compute.gpu.allow_cpu in the study."
