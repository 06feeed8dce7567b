"""Causal attention over documents that lie end to end, with its backward pass. It builds no mask of the batch's size.

Queries are [tokens, heads, dim]; keys and values are [tokens, key heads, dim].
"""

from collections.abc import Callable

import torch
from torch import Tensor

from capprov.models import native
from capprov.models.layout import Layout

Backward = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
_LONGEST_KEPT = 2048
"""Probabilities grow with the square of the length, so those of a longer document are computed again."""


def attend(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None = None, cap: float | None = None
) -> tuple[Tensor, Backward]:
    """The output, shaped like `q`, and a function from its gradient to those of `q`, `k` and `v`.

    A query sees the last `window` keys, its own among them. With `cap`, scores go through cap * tanh(score / cap).
    """
    window = min(window or layout.longest, layout.longest)
    if q.is_cpu and not cap:
        if _torch_is_faster(q, layout) and window == layout.longest:
            return _by_torch(q, k, v, layout, scale)
        if native.takes(q):
            return native.attend(q, k, v, layout.starts, layout.longest, scale, window)
        if q.dtype == torch.bfloat16 and native.library():
            out, wide = native.attend(q.float(), k.float(), v.float(), layout.starts, layout.longest, scale, window)
            return out.to(q.dtype), _narrowed(wide, q.dtype)
    elif not cap and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256:
        if q.dtype == torch.bfloat16 and not (q.is_cuda and torch.cuda.get_device_capability(q.device) < (8, 0)):
            return _flash(q, k, v, layout, scale, window)
        if q.dtype == torch.float32 and window == layout.longest:
            return _memory_efficient(q, k, v, layout, scale)
    runs = zip(layout.split(q), layout.split(k), layout.split(v), strict=True)
    outs, backs = zip(*(_in_blocks(*run, scale, window, cap) for run in runs), strict=True)

    def backward(d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = [back(part) for back, part in zip(backs, layout.split(d_out), strict=True)]
        d_q, d_k, d_v = (torch.cat(side) for side in zip(*parts, strict=True))
        return d_q, d_k, d_v

    return torch.cat(outs), backward


def _torch_is_faster(q: Tensor, layout: Layout) -> bool:
    """Than kernels.cpp: on AVX2, for short documents of one length and narrow heads."""
    is_small = len(layout.runs) == 1 and layout.longest <= 64 and q.shape[-1] <= 64
    return is_small and q.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"


def _by_torch(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float) -> tuple[Tensor, Backward]:
    def by_document(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, layout.runs[0]).transpose(1, 2)

    inputs, aten = [by_document(side) for side in (q, k, v)], torch.ops.aten
    out, sums = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, True, scale=scale)

    def backward(d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        forward = (*inputs, out, sums, 0.0, True)
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(by_document(d_out), *forward, scale=scale)
        d_q, d_k, d_v = (side.transpose(1, 2).flatten(0, 1) for side in found)
        return d_q, d_k, d_v

    return out.transpose(1, 2).flatten(0, 1), backward


def _narrowed(wide: Backward, dtype: torch.dtype) -> Backward:
    def backward(d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        d_q, d_k, d_v = wide(d_out)
        return d_q.to(dtype), d_k.to(dtype), d_v.to(dtype)

    return backward


def _flash(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int) -> tuple[Tensor, Backward]:
    """Called by name, since torch's own choice on an H100 is cuDNN, which plans again for each new length."""
    documents = (layout.starts, layout.starts, layout.longest, layout.longest)
    options = {"scale": scale} | (
        {"window_size_left": window - 1, "window_size_right": 0} if window < layout.longest else {}
    )
    out, sums, *random, _ = torch.ops.aten._flash_attention_forward(q, k, v, *documents, 0.0, True, False, **options)

    def backward(d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return torch.ops.aten._flash_attention_backward(
            d_out.contiguous(), q, k, v, out, sums, *documents, 0.0, True, *random, **options
        )

    return out, backward


def _memory_efficient(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float) -> tuple[Tensor, Backward]:
    """CUDA's kernel for fp32, which has no grouped heads."""
    documents = (layout.starts, layout.starts, layout.longest, layout.longest)
    group, causal = q.shape[1] // k.shape[1], 1

    def inputs() -> list[Tensor]:
        shared = [side.repeat_interleave(group, dim=1) if group > 1 else side for side in (k, v)]
        return [side.contiguous()[None] for side in (q, *shared)]

    out, sums, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
        *inputs(), None, *documents, 0.0, causal, True, scale=scale
    )

    def backward(d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        forward = (*inputs(), None, out, *documents, sums, 0.0, seed, offset, causal, False)
        d_q, *by_head, _ = torch.ops.aten._efficient_attention_backward(d_out.contiguous()[None], *forward, scale=scale)
        d_k, d_v = (side[0].unflatten(1, (-1, group)).sum(2) for side in by_head)
        return d_q[0], d_k, d_v

    return out[0], backward


def _in_blocks(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, cap: float | None
) -> tuple[Tensor, Backward]:
    """Any device, by plain products, for [documents, length, heads, dim]. A block of queries meets only its keys."""
    documents, length, key_heads, dim = k.shape
    group, size = q.shape[2] // key_heads, 64 if q.is_cpu else 512

    def by_key_head(tensor: Tensor) -> Tensor:  # -> [documents * key heads, length * heads that share it, dim]
        return tensor.reshape(documents, length, key_heads, -1).transpose(1, 2).reshape(documents * key_heads, -1, dim)

    def by_token(tensor: Tensor) -> Tensor:
        return tensor.view(documents, key_heads, length, -1).transpose(1, 2).reshape(documents * length, -1, dim)

    def weigh(rows: slice, keys: slice) -> tuple[Tensor, Tensor | None]:
        """The probabilities, and the slope of the cap."""
        scores, slope = torch.bmm(q[:, rows], k[:, keys].mT), None
        if cap:
            slope = 1 - scores.div_(cap).tanh_().square()
            scores *= cap
        queries = torch.arange(rows.start, rows.stop, device=q.device)[:, None] // group
        distance = queries - torch.arange(keys.start, keys.stop, device=q.device)
        first = rows.start // group - keys.start if keys.stop <= window else 0  # all queries see the keys before it
        scores[:, :, first:].masked_fill_((distance[:, first:] < 0) | (distance[:, first:] >= window), -torch.inf)
        return torch.softmax(scores, -1, out=scores), slope

    q, k, v = by_key_head(q), by_key_head(k) * scale, by_key_head(v).contiguous()
    spans = [(start, min(start + size, length)) for start in range(0, length, size)]
    blocks = [(slice(start * group, end * group), slice(max(start - window + 1, 0), end)) for start, end in spans]
    kept, outs = [], []
    for rows, keys in blocks:
        weighed = weigh(rows, keys)
        outs.append(torch.bmm(weighed[0], v[:, keys]))
        kept.append(weighed if q.is_cpu and length <= _LONGEST_KEPT else None)

    def backward(d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        d_out = by_key_head(d_out)
        d_q, d_k, d_v = [], torch.zeros_like(k), torch.zeros_like(v)
        for (rows, keys), weighed in zip(blocks, kept, strict=True):
            weights, slope = weighed or weigh(rows, keys)
            d_v[:, keys].baddbmm_(weights.mT, d_out[:, rows])
            d_scores = torch._softmax_backward_data(torch.bmm(d_out[:, rows], v[:, keys].mT), weights, -1, q.dtype)
            if slope is not None:
                d_scores *= slope
            d_q.append(torch.bmm(d_scores, k[:, keys]))
            d_k[:, keys].baddbmm_(d_scores.mT, q[:, rows], alpha=scale)
        return by_token(torch.cat(d_q, dim=1)), by_token(d_k), by_token(d_v)

    return by_token(torch.cat(outs, dim=1)), backward
