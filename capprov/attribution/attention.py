"""Causal attention over equal-length sequences, with its backward pass.

Queries are [sequences, tokens, heads, dim]; keys and values are [sequences, tokens, key heads, dim].
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

Backward = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
_BLOCK = 64
_LONGEST_BLOCKED = 2048
"""The kept probabilities grow with the square of the length."""


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> tuple[Tensor, Backward]:
    """The output, shaped like `q`, and a function from its gradient to those of `q`, `k` and `v`."""
    tokens = q.shape[1]
    window = window if window and window < tokens else None
    if q.device.type == "cpu" and tokens <= _LONGEST_BLOCKED and not window:
        return _blocked(q, k, v, scale)
    return _fused(q, k, v, scale, window)


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> tuple[Tensor, Backward]:
    mask = None
    if window:
        mask = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).tril().triu(1 - window)
    group = q.shape[2] // k.shape[2]
    with torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        # CUDA's fp32 kernel has no grouped heads.
        shared = [tensor.repeat_interleave(group, dim=2) if group > 1 else tensor for tensor in inputs[1:]]
        heads_first = [tensor.transpose(1, 2) for tensor in (inputs[0], *shared)]
        out = F.scaled_dot_product_attention(
            heads_first[0], heads_first[1], heads_first[2], attn_mask=mask, is_causal=mask is None, scale=scale
        ).transpose(1, 2)

    def backward(d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        d_q, d_k, d_v = torch.autograd.grad(out, inputs, d_out)
        return d_q, d_k, d_v

    return out.detach(), backward


@cache
def _diagonal_mask(group: int, dtype: torch.dtype) -> Tensor:
    return torch.full((_BLOCK, _BLOCK), -torch.inf, dtype=dtype).triu(1).repeat_interleave(group, dim=0)


def _blocked(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Backward]:
    """Twice as fast as torch's CPU kernel: it skips the masked half, and keeps the probabilities for the way back."""
    sequences, tokens, key_heads, dim = k.shape
    group = q.shape[2] // key_heads

    def by_key_head(tensor: Tensor) -> Tensor:  # -> [sequences * key heads, tokens * heads that share it, dim]
        return tensor.reshape(sequences, tokens, key_heads, -1).transpose(1, 2).reshape(sequences * key_heads, -1, dim)

    def by_token(tensor: Tensor) -> Tensor:
        return tensor.view(sequences, key_heads, tokens, -1).transpose(1, 2).reshape(sequences, tokens, -1, dim)

    q, k, v = by_key_head(q), by_key_head(k) * scale, by_key_head(v).contiguous()
    blocks = [(start, min(start + _BLOCK, tokens)) for start in range(0, tokens, _BLOCK)]
    kept, outs = [], []
    for start, end in blocks:
        scores = torch.bmm(q[:, start * group : end * group], k[:, :end].mT)
        scores[:, :, start:].add_(_diagonal_mask(group, q.dtype)[: (end - start) * group, : end - start])
        kept.append(torch.softmax(scores, -1, out=scores))
        outs.append(torch.bmm(scores, v[:, :end]))

    def backward(d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        d_out = by_key_head(d_out)
        d_q, d_k, d_v = [], torch.zeros_like(k), torch.zeros_like(v)
        for (start, end), weights in zip(blocks, kept, strict=True):
            rows = slice(start * group, end * group)
            d_v[:, :end].baddbmm_(weights.mT, d_out[:, rows])
            d_scores = torch.bmm(d_out[:, rows], v[:, :end].mT)
            torch._softmax_backward_data(d_scores, weights, -1, q.dtype, grad_input=d_scores)
            d_q.append(torch.bmm(d_scores, k[:, :end]))
            d_k[:, :end].baddbmm_(d_scores.mT, q[:, rows], alpha=scale)
        return by_token(torch.cat(d_q, dim=1)), by_token(d_k), by_token(d_v)

    return by_token(torch.cat(outs, dim=1)), backward
