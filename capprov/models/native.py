"""The kernels of kernels.cpp, compiled for this processor on first use."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capprov.messages import console

_SOURCE = Path(__file__).with_name("kernels.cpp")
_FLAGS = "-std=gnu++17 -O3 -fno-strict-aliasing -ffp-contract=fast -fopenmp -shared -fPIC"
_TARGET = "-march=native"


class _Job(ctypes.Structure):
    _fields_ = [("tensors", ctypes.c_void_p * 11), ("sizes", ctypes.c_int64 * 6), ("scale", ctypes.c_double)]


@cache
def library() -> ctypes.CDLL | None:
    """None where it cannot be built."""
    command = [os.environ.get("CXX", "g++"), *_FLAGS.split(), *_TARGET.split(), str(_SOURCE)]
    # Machines of several kinds may share a home folder.
    made_of = repr([command[:-1], _SOURCE.read_text(), sorted(torch.cpu.get_capabilities().items())])
    path = Path(torch.hub.get_dir()).parent / "capprov" / f"{hashlib.sha256(made_of.encode()).hexdigest()[:16]}.so"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                subprocess.run([*command, "-o", f"{folder}/new.so"], check=True, capture_output=True)
                os.replace(f"{folder}/new.so", path)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.stderr.decode(errors="replace") if isinstance(error, subprocess.CalledProcessError) else error
        console.print(f"The CPU kernels need g++, so slower ones are used ({str(cause).strip()[:200]}).")
        return None


def takes(tensor: Tensor) -> bool:
    """Whether the kernels can sum over this tensor's last axis."""
    if not tensor.is_cpu or not (kernels := library()):
        return False
    if tensor.dtype == torch.bfloat16:
        return bool(kernels.multiplies_bf16()) and tensor.shape[-1] % 2 == 0
    return tensor.dtype == torch.float32


def product(left: Tensor, right: Tensor, out: Tensor, add: bool) -> Tensor:
    """out (+)= left @ right"""
    kernels = library()
    # The kernel trusts these, where torch would raise an error.
    assert kernels and left.dtype == right.dtype and out.dtype in (left.dtype, torch.float32)
    assert left.shape[1] == len(right) and out.shape == (len(left), right.shape[1]) and out.is_contiguous()
    left, right = left.contiguous(), right if right.T.is_contiguous() else right.contiguous()
    matrices = [
        (ctypes.c_int64 * 6)(one.data_ptr(), *one.shape, *one.stride(), one.dtype == torch.bfloat16)
        for one in (left, right, out)
    ]
    kernels.product(*matrices, add, torch.get_num_threads())
    return out


class Attention(torch.autograd.Function):
    """The kernel behind `attention.attend`."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, *settings: Any) -> Tensor:
        (tokens, heads, dim), key_heads, (scale, window) = q.shape, k.shape[1], settings
        assert k.shape == v.shape == (starts[-1], key_heads, dim) and len(k) == tokens and q.dtype == k.dtype == v.dtype
        ctx.job = starts, (len(starts) - 1, longest, heads, key_heads, dim, window), scale
        out, peaks_and_shares = q.new_empty(q.shape), torch.empty(2, heads, tokens)
        ctx.save_for_backward(*(kept := (q.contiguous(), k.contiguous(), v.contiguous(), out, *peaks_and_shares)))
        _attend([*kept, None, None, None, None], *ctx.job)
        return out

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        q, k, *rest = ctx.saved_tensors
        d_q, by_head = torch.empty_like(q), torch.empty(2, *q.shape)
        _attend([q, k, *rest, d_outputs[0].contiguous(), d_q, *by_head], *ctx.job)
        d_k, d_v = (by_head if q.shape == k.shape else by_head.unflatten(2, (k.shape[1], -1)).sum(3)).to(q.dtype)
        return d_q, d_k, d_v, None, None, None, None


def _attend(tensors: list[Any], starts: Tensor, sizes: tuple[int, ...], scale: float) -> None:
    kernels, places = library(), (None if one is None else one.data_ptr() for one in (*tensors, starts))
    assert kernels
    job = _Job(tuple(places), sizes, scale)
    kernels.attend(ctypes.byref(job), tensors[0].dtype == torch.bfloat16, torch.get_num_threads())
