"""Cross-entropy and its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capprov.models.fusion import Fuse
from capprov.models.products import add_product, product

_CPU_BLOCK, _GPU_BLOCK = 1024, 16384


def logit_gradient(logits: Tensor, ids: Tensor, temperature: float = 1) -> Tensor:
    """softmax - one-hot, in fp32, for [tokens, vocabulary] logits, which it may overwrite."""
    if temperature != 1:
        logits = logits.div_(temperature)
    if logits.is_cpu and logits.dtype == torch.float32:
        gradient = torch.softmax(logits, -1, out=logits)
    else:
        gradient = logits.softmax(-1, dtype=torch.float32)
    return gradient.scatter_add_(1, ids[:, None], gradient.new_full((len(ids), 1), -1))


def head_loss(
    model: Any, hidden: Tensor, ids: Tensor, matrices: Sequence[Tensor], fuse: Fuse, temperature: float = 1
) -> tuple[Tensor, list[Tensor]]:
    """Each token's loss, and its gradient at the head's outputs times each matrix, in fp32. It never holds all logits.

    The vocabulary goes by in blocks that stay in cache, under a running maximum. The right token is kept out of the
    sums, so that a probability near 1 loses no digits to the subtraction.
    """
    head, cap = model.get_output_embeddings().weight, getattr(model.config, "final_logit_softcapping", None)
    if temperature != 1:
        hidden, cap = hidden / temperature, cap and cap / temperature
    size = _CPU_BLOCK if hidden.is_cpu else _GPU_BLOCK
    right_logit, right_slope = _capped(torch.linalg.vecdot(hidden.float(), head[ids].float()).unsqueeze_(1), cap)
    peak, wrong_mass = right_logit, torch.zeros_like(right_logit)
    wrong_sums = [right_logit.new_zeros(len(ids), matrix.shape[1]) for matrix in matrices]
    blocks, columns = (ids // size).unsqueeze_(1), (ids % size).unsqueeze_(1)
    for block, (weights, *parts) in enumerate(zip(*(one.split(size) for one in (head, *matrices)), strict=True)):
        logits = product(hidden, weights.T, dtype=torch.float32)
        logits.scatter_add_(1, columns.clamp_max(len(weights) - 1), torch.where(blocks == block, -torch.inf, 0.0))
        odds, peak, wrong_mass, rescale = fuse(_odds)(logits, peak, wrong_mass, cap, hidden.dtype)
        for wrong_sum, part in zip(wrong_sums, parts, strict=True):
            add_product(wrong_sum.mul_(rescale), odds, part)
    total, pull = wrong_mass + (right_logit - peak).exp_(), wrong_mass * right_slope
    pairs = zip(wrong_sums, matrices, strict=True)
    gradients = [wrong.addcmul_(matrix[ids].float(), pull, value=-1).div_(total) for wrong, matrix in pairs]
    return (total.log() + (peak - right_logit)).squeeze_(1), gradients


def _capped(logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor | int]:
    """Gemma's soft cap, and its slope. It leaves minus infinity as it is."""
    if not cap:
        return logits, 1
    squashed = (logits / cap).tanh()
    return torch.where(logits == -torch.inf, logits, cap * squashed), 1 - squashed.square()


def _odds(logits: Tensor, before: Tensor, mass: Tensor, cap: float | None, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """A block's odds, the new maximum and sum, and the factor by which that maximum shrinks earlier sums."""
    logits, slope = _capped(logits, cap)
    peak = torch.maximum(before, logits.amax(1, keepdim=True))
    odds, rescale = (logits - peak).exp_(), (before - peak).exp_()
    mass = mass * rescale + odds.sum(1, keepdim=True)
    return (odds * slope if cap else odds).to(dtype), peak, mass, rescale
