"""The gradient of the loss: cross-entropy, averaged over each example's labelled tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from capprov.tokens import Example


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
