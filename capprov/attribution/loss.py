"""The gradient of the loss: cross-entropy, averaged over each example's labelled tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from capprov.attribution.products import add_product, product
from capprov.models.tokens import Example

_VOCABULARY_BLOCK = {"cpu": 1024, "cuda": 16384}


@dataclass(frozen=True)
class Targets:
    """One entry for each labelled token of a batch."""

    rows: Tensor  # the position that predicts it, in the flattened batch
    ids: Tensor
    weights: Tensor  # 1 / labelled tokens of its example

    @classmethod
    def of(cls, batch: Sequence[Example], starts: Sequence[int], device: torch.device) -> "Targets":
        rows: list[int] = []
        ids: list[int] = []
        weights: list[float] = []
        for example, start in zip(batch, starts, strict=True):
            rows += range(start + example.first_label - 1, start + len(example.ids) - 1)
            ids += example.ids[example.first_label :]
            weights += [1 / example.labelled] * example.labelled
        return cls(*(torch.tensor(values, device=device) for values in (rows, ids, weights)))


def logit_gradient(logits: Tensor, ids: Tensor) -> Tensor:
    """softmax - one-hot, in fp32, for [tokens, vocabulary] logits, which it may overwrite."""
    if logits.device.type == "cpu" and logits.dtype == torch.float32:
        gradient = torch.softmax(logits, -1, out=logits)
    else:
        gradient = logits.softmax(-1, dtype=torch.float32)
    gradient[torch.arange(len(ids), device=ids.device), ids] -= 1
    return gradient


def logit_gradient_times(matrices: Sequence[Tensor], hidden: Tensor, head: Tensor, ids: Tensor) -> list[Tensor]:
    """(softmax(hidden @ head^T) - one-hot) @ each matrix, in fp32, without ever holding all logits.

    The vocabulary goes by in blocks that stay in cache, under a running maximum. The right token is kept out of the
    sums, so that a probability near 1 loses no digits to the subtraction.
    """
    size = _VOCABULARY_BLOCK[hidden.device.type]
    right_logit = torch.linalg.vecdot(hidden.float(), head[ids].float()).unsqueeze_(1)
    peak, wrong_mass = right_logit, torch.zeros_like(right_logit)
    wrong_sums = [right_logit.new_zeros(len(ids), matrix.shape[1]) for matrix in matrices]
    blocks, columns = (ids // size).unsqueeze_(1), (ids % size).unsqueeze_(1)
    for block, (weights, *parts) in enumerate(zip(*(one.split(size) for one in (head, *matrices)), strict=True)):
        logits = product(hidden, weights.T).float()
        logits.scatter_add_(1, columns.clamp_max(len(weights) - 1), torch.where(blocks == block, -torch.inf, 0.0))
        before, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
        odds, rescale = logits.sub_(peak).exp_(), (before - peak).exp_()
        wrong_mass.mul_(rescale).add_(odds.sum(1, keepdim=True))
        odds = odds.to(weights.dtype)
        for wrong_sum, part in zip(wrong_sums, parts, strict=True):
            wrong_sum.mul_(rescale)
            if weights.dtype == torch.float32:
                add_product(wrong_sum, odds, part)
            else:
                wrong_sum += odds @ part
    total = wrong_mass + (right_logit - peak).exp_()
    pairs = zip(wrong_sums, matrices, strict=True)
    return [wrong.addcmul_(matrix[ids].float(), wrong_mass, value=-1).div_(total) for wrong, matrix in pairs]
