"""Fusing element-wise steps with torch.compile, where there is a compiler and the model is large enough to repay it."""

import logging
import warnings
from collections.abc import Callable
from functools import cache
from textwrap import shorten
from typing import Any

import torch

from capprov.messages import console

Step = Callable[..., Any]
"""A function of tensors that changes none of them. Those with two axes or more have tokens along one."""
Fuse = Callable[[Step], Step]
FEWEST_FUSED_WEIGHTS = 30_000_000
_refused: set[str] = set()
"""Kinds of device for which compiling has failed."""


def unfused(step: Step) -> Step:
    return step


def fuser(model: Any) -> Fuse:
    """It depends on the model alone, and not on the amount of work, so that all of a study's jobs round alike."""
    large = sum(weight.numel() for weight in model.parameters()) >= FEWEST_FUSED_WEIGHTS
    return fused if large and model.device.type in ("cpu", "cuda") else unfused


@cache
def fused(step: Step) -> Step:
    from torch._dynamo.exc import TorchDynamoException

    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it warns of CUDA on a machine with none
    compiled = torch.compile(step, options={"compile_threads": 1})  # or it starts a process for each core

    def run(*arguments: Any) -> Any:
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        if (kind := tensors[0].device.type) not in _refused:
            for tensor in tensors:
                if tensor.ndim > 1:  # widths stay fixed, so that loops over them unroll
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
            try:
                with warnings.catch_warnings(action="ignore"):
                    return compiled(*arguments)
            except TorchDynamoException as error:
                _refused.add(kind)
                console.print(f"Going on more slowly, without fused kernels: {shorten(str(error), 160)}")
        return step(*arguments)

    return run
