"""Causal attention over documents that lie end to end. It builds no mask of the batch's size."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from capprov.models import native
from capprov.models.layout import Layout

_LONGEST_KEPT = 2048
"""Probabilities grow with the square of the length, so those of a longer document are computed again."""


def attend(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None = None, cap: float | None = None
) -> Tensor:
    """Queries and the output are [tokens, heads, dim]. Keys and values are [tokens, key heads, dim].

    A query sees the last `window` keys, its own among them. With `cap`, scores go through cap * tanh(score / cap).
    Torch's kernels are called by name, since its own choice on an H100 is cuDNN, which plans again for each length.
    """
    window, aten = min(window or layout.longest, layout.longest), torch.ops.aten
    sees_all, documents = window == layout.longest, (layout.starts, layout.starts, layout.longest, layout.longest)
    if q.is_cpu and not cap:
        if sees_all and _torch_is_faster(q, layout):
            by_document = (side.unflatten(0, layout.runs[0]).transpose(1, 2) for side in (q, k, v))
            out = aten._scaled_dot_product_flash_attention_for_cpu(*by_document, 0.0, True, scale=scale)[0]
            return out.transpose(1, 2).flatten(0, 1)
        if native.library():
            sides = (side if native.takes(q) else side.float() for side in (q, k, v))
            return native.Attention.apply(*sides, layout.starts, layout.longest, scale, window).to(q.dtype)
    elif not cap and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256:
        if q.dtype == torch.bfloat16 and not (q.is_cuda and torch.cuda.get_device_capability(q.device) < (8, 0)):
            limits = {} if sees_all else {"window_size_left": window - 1, "window_size_right": 0}
            return aten._flash_attention_forward(q, k, v, *documents, 0.0, True, False, scale=scale, **limits)[0]
        if q.dtype == torch.float32 and sees_all:
            group, causal = q.shape[1] // k.shape[1], 1  # this kernel has no grouped heads
            shared = [side.repeat_interleave(group, dim=1) if group > 1 else side for side in (k, v)]
            sides = (side.contiguous()[None] for side in (q, *shared))
            return aten._efficient_attention_forward(*sides, None, *documents, 0.0, causal, True, scale=scale)[0][0]
    runs = zip(layout.split(q), layout.split(k), layout.split(v), strict=True)
    return torch.cat([_in_blocks(*run, scale, window, cap) for run in runs])


def _torch_is_faster(q: Tensor, layout: Layout) -> bool:
    """Torch beats kernels.cpp on AVX2, for short documents of one length and narrow heads."""
    is_small = len(layout.runs) == 1 and layout.longest <= 64 and q.shape[-1] <= 64
    return is_small and q.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, cap: float | None) -> Tensor:
    """Any device, by plain products, for [documents, length, heads, dim]. A block of queries meets only its keys."""
    documents, length, key_heads, dim = k.shape
    group, size = q.shape[2] // key_heads, 64 if q.is_cpu else 512

    def by_key_head(tensor: Tensor) -> Tensor:  # -> [documents * key heads, length * heads that share it, dim]
        return tensor.reshape(documents, length, key_heads, -1).transpose(1, 2).reshape(documents * key_heads, -1, dim)

    def block(start: int, queries: Tensor, k: Tensor, v: Tensor) -> Tensor:
        first, end = max(start - window + 1, 0), min(start + size, length)
        scores = torch.bmm(queries, k[:, first:end].mT)
        scores = cap * torch.tanh(scores / cap) if cap else scores
        places = torch.arange(start * group, end * group, device=q.device)[:, None] // group
        distance = places - torch.arange(first, end, device=q.device)
        scores += torch.where((distance < 0) | (distance >= window), -torch.inf, 0.0)
        return torch.bmm(scores.softmax(-1), v[:, first:end])

    recomputed = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=False)
    run = block if q.is_cpu and length <= _LONGEST_KEPT else recomputed
    k, v = by_key_head(k) * scale, by_key_head(v).contiguous()
    out = torch.cat([run(at * size, part, k, v) for at, part in enumerate(by_key_head(q).split(size * group, 1))], 1)
    return out.view(documents, key_heads, length, -1).transpose(1, 2).reshape(documents * length, -1, dim)
