"""Matrix products, by the fastest kernel that torch has for this processor."""

from functools import cache

import torch
from torch import Tensor


@cache
def prefers_onednn() -> bool:
    """torch multiplies fp32 with MKL, which is slower than oneDNN on AMD processors that have AVX-512.

    The choice is by name and not by timing, so that one machine always rounds the same way.
    """
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, of two matrices. Autograd cannot follow it."""
    if _by_onednn(left):
        right = right if right.T.is_contiguous() else right.contiguous()  # with gaps, oneDNN is a hundred times slower
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return left @ right if bias is None else torch.addmm(bias, left, right)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """total += left @ right"""
    return total.add_(product(left, right)) if _by_onednn(left) else total.addmm_(left, right)


def _by_onednn(left: Tensor) -> bool:
    return left.is_cpu and left.dtype == torch.float32 and prefers_onednn()
