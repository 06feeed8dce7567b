"""Matrix products, by the fastest kernel that this processor has, and their rate. Autograd cannot follow them."""

from __future__ import annotations

import ctypes
import platform
import time
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from capprov.models import native
from capprov.models.loading import has_bf16, matmul_precision

if TYPE_CHECKING:
    from capprov.study.attribution import Precision

_LONGEST_NATIVE_SUM = 16384
"""In bytes. Past it a panel leaves the cache, and oneDNN, which splits the sum, is the faster."""


@cache
def outruns_torch() -> bool:
    """On AMD processors with AVX-512, kernels.cpp beats oneDNN, and that beats MKL, which torch uses for fp32.

    The choice is by name and not by timing, so that one machine always rounds the same way.
    """
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)


def widens(tensor: Tensor) -> bool:
    """Without bf16 instructions, fp32 makes the same products many times faster than torch's emulation."""
    return tensor.is_cpu and tensor.dtype == torch.bfloat16 and not has_bf16(tensor.device)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """left @ right + bias, of two matrices. With `dtype` fp32, the sums of a bf16 product are not rounded."""
    dtype = dtype or left.dtype
    if widens(left):
        return product(left.float(), right.float(), None if bias is None else bias.float()).to(dtype)
    if _natively(left):
        out = left.new_empty(len(left), right.shape[1], dtype=dtype)
        return native.product(left, right, out if bias is None else out.copy_(bias), add=bias is not None)
    if _by_onednn(left):
        return onednn_product(left, right, bias)
    if dtype != left.dtype and bias is None and not left.is_cpu:
        if left.is_cuda and not has_bf16(left.device):  # such a card, a T4 for one, has no `out_dtype`
            return left.to(dtype) @ right.to(dtype)
        return torch.mm(left, right, out_dtype=dtype)
    return (left @ right if bias is None else torch.addmm(bias, left, right)).to(dtype)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """total += left @ right"""
    if _natively(left) and total.is_contiguous():
        return native.product(left, right, total, add=True)
    if _by_onednn(left) or widens(left) or total.dtype != left.dtype:
        return total.add_(product(left, right, dtype=total.dtype))
    return total.addmm_(left, right)


def add_second_moment(total: Tensor, rows: Tensor) -> Tensor:
    """total += rows.T @ rows, in fp32. Rows stay in bf16 only for a kernel that does not round its sums."""
    rows = rows.float() if rows.is_cpu and not _natively(rows.T) else rows
    return add_product(total, rows.T, rows)


def onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    right = right if right.T.is_contiguous() else right.contiguous()  # with gaps, oneDNN is a hundred times slower
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def _natively(left: Tensor) -> bool:
    fits = 0 < left.shape[1] * left.itemsize <= _LONGEST_NATIVE_SUM
    return left.is_cpu and fits and outruns_torch() and native.takes(left)


def _by_onednn(left: Tensor) -> bool:
    return left.is_cpu and left.dtype == torch.float32 and outruns_torch()


@cache
def keep_freed_memory() -> None:
    """glibc hands a batch's activations back to the kernel, and faulting them in again slows every batch."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_threshold, 2**25)


def matmul_rate(device: torch.device, precision: Precision) -> float:
    """FLOPs per second of the best matrix product, over a few shapes and tries."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    shapes = [(1024, 576, 1536), (1024, 1536, 576), (1536, 1536, 1536)]
    if device.type == "cuda":
        shapes = [(8192, 4096, 11008), (8192, 8192, 8192)]
    best = 0.0
    with matmul_precision(precision):
        for rows, inner, columns in shapes:
            left = torch.randn(rows, inner, dtype=dtype, device=device)
            right = torch.randn(inner, columns, dtype=dtype, device=device)
            product(left, right)
            deadline = clock(device) + 0.5
            while (start := clock(device)) < deadline:
                product(left, right)
                best = max(best, 2 * rows * inner * columns / (clock(device) - start))
    return best


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
