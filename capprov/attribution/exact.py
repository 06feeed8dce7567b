"""Whitened scores without the sketch: what endlessly wide projections would give."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from capprov.attribution.hooked import whole_factors
from capprov.attribution.kronecker import Whitening, module_weight, whitening_bytes
from capprov.attribution.modules import Module
from capprov.messages import CapprovError
from capprov.models.memory import upload
from capprov.models.products import add_product, product
from capprov.models.tokens import Example

_WORKING_BYTES = 4e9
"""For CUDA itself, and the activations of one short text."""


def require_room(weights: int, modules: Sequence[Module], in_bf16: bool, memory: int) -> None:
    """Refuses a GPU that cannot hold the model, the whitening and one whole query gradient."""
    beside = whitening_bytes(modules) + 4 * sum(module.inputs * module.outputs for module in modules) + _WORKING_BYTES
    if (needed := (2 if in_bf16 else 4) * weights + beside) > memory:
        smaller = ", or set attribution.precision: bf16" if 2 * weights + beside <= memory else ""
        raise CapprovError(
            f"the exact scores of the strongest documents need {needed / 1e9:.0f} GB, and this GPU has "
            f"{memory / 1e9:.0f} GB. Use a larger GPU{smaller}."
        )


@dataclass(frozen=True)
class Query(Example):
    """Its distractors go through the model beside it, since the length is that of the whole margin."""

    distractors: Sequence[Example] = ()


class _WhitenedGradients:
    pads = True
    holds = 3.0

    def __init__(
        self, model: Any, modules: list[Module], whitening: Whitening, total: list[Tensor], normalize: bool = True
    ) -> None:
        """`total` is the sum of the queries' gradients, as [outputs, inputs] for each module."""
        self.model, self.modules, self.whitening, self.total = model, modules, whitening, total
        self.normalize, self._whole = normalize, whole_factors(model, modules)

    def _factors(self, batch: Sequence[Example]) -> Iterator[tuple[Tensor, Tensor]]:
        """With `normalize`, scaled so that each example's whitened gradient in each module has unit length."""
        groups = [[one, *(one.distractors if isinstance(one, Query) else ())] for one in batch]
        rows = torch.zeros(len(batch), max(map(len, groups)), dtype=torch.int64)
        weights, start = torch.zeros(rows.shape), 0
        for at, group in enumerate(groups):
            rows[at, : len(group)] = torch.arange(start, start := start + len(group))
            weights[at, 1 : len(group)], weights[at, 0] = -1 / max(len(group) - 1, 1), 1
        rows, weights = upload(rows, self.model.device), upload(weights, self.model.device)
        waiting = deque(self._whole([example for group in groups for example in group]))
        for slot in range(len(waiting)):
            left, right = waiting.popleft()  # so that a factor and its whitened copy are not both kept
            left = (self.whitening(f"left.{slot}", left)[rows] * weights[..., None, None]).flatten(1, 2)
            right = self.whitening(f"right.{slot}", right)[rows].flatten(1, 2)
            if self.normalize:
                # From the tokens' Gram matrices, which for a batch of short texts are far smaller than its gradients.
                squares = ((left @ left.mT) * (right @ right.mT)).sum((1, 2), keepdim=True)
                left = left * torch.where(squares <= 0, 0, squares.rsqrt())
            yield left, right


class QuerySum(_WhitenedGradients):
    def __call__(self, batch: Sequence[Example]) -> Tensor:
        """Adds the queries to the total. Gives only their factors' sizes, which show one that is not finite."""
        found = list(self._factors(batch))  # first, since a batch that runs out of memory is tried again
        for total, (left, right) in zip(self.total, found, strict=True):
            add_product(total, left.flatten(0, 1).T, right.flatten(0, 1))
        return torch.stack([left.sum((1, 2)) for left, _ in found], 1)


class DocumentDots(_WhitenedGradients):
    def __call__(self, batch: Sequence[Example]) -> Tensor:
        """[examples, tokens]: each token's part of the score, times the number of queries. See `passages.py`."""
        places = max(len(example.ids) for example in batch) - 1
        parts = torch.zeros(len(batch), places + 1, device=self.model.device)
        for module, total, (left, right) in zip(self.modules, self.total, self._factors(batch), strict=True):
            terms = module_weight(module) * (product(left.flatten(0, 1), total).view_as(right) * right).sum(2)
            # A layer that is used several times has a run of places for each use.
            parts[:, 1:] += F.pad(terms, (0, -terms.shape[1] % places)).unflatten(1, (-1, places)).sum(1)
        return parts
