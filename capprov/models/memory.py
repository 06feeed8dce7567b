"""Finding a GPU, sizing batches from its free memory, and copying to it. Importing this imports no torch."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from capprov.messages import CapprovError, console

if TYPE_CHECKING:
    import torch

_USABLE_SHARE = 0.8
"""The rest is for the allocator's fragments and the libraries' workspaces."""
_NVML = "libnvidia-ml.so.1"
LEAST_DRIVER = 580
"""For CUDA 13, which the pinned torch brings."""


def bytes_per_token(model: Any, holds: float, logits: bool) -> float:
    """For a gradient pass that keeps `holds` times the linear layers' inputs and outputs, and perhaps logits."""
    tables = {id(layer.weight) for layer in (model.get_input_embeddings(), model.get_output_embeddings())}
    widths = sum(sum(one.shape[-2:]) for one in model.parameters() if one.ndim > 1 and id(one) not in tables)
    return holds * widths * model.dtype.itemsize + logits * 12 * len(model.get_output_embeddings().weight)


def tokens_that_fit(device: torch.device, bytes_per_token: float, most: int) -> int:
    """`most`, halved until it fits. A batch's members decide how it rounds, so the steps are coarse.

    A CPU gets `most`: its best batch is set by its caches.
    """
    import torch

    if device.type == "cpu":
        return most
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    while most > 1 and most * bytes_per_token > _USABLE_SHARE * free:
        most //= 2
    return most


def forward_bytes(model: Any) -> int:
    """About the most that one token's activations take in a pass without gradients, where a layer frees its own."""
    return 32 * getattr(model.config, "hidden_size", 4096) * model.dtype.itemsize


def shrinking(work: Callable[[int], None], tokens: int) -> int:
    """Calls `work` with a batch size, and with half of it whenever the GPU runs out. Returns the size that served.

    `work` keeps what it has finished, and goes on from there.
    """
    import torch

    while True:
        try:
            work(tokens)
            return tokens
        except torch.OutOfMemoryError:
            if tokens <= 1:
                raise
        gc.collect()  # the traceback held the activations, so they can be freed only outside the handler
        torch.cuda.empty_cache()
        tokens //= 2
        console.print(f"Out of GPU memory; going on with {tokens:,} tokens a batch.")


def upload(values: Any, device: torch.device) -> torch.Tensor:
    """A list or a host tensor on the device. A plain copy would wait for all the work that a GPU has queued."""
    import torch

    tensor = torch.as_tensor(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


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
