"""Kronecker whitening, folded into the projections.

A module's gradient is G = sum over tokens of g a^T, and K-FAC takes its curvature as S (x) A, the second moments of g
and a. The sketch of the whitened gradient is (L S^(-1/2)) G (R A^(-1/2))^T, so only L and R change, and a pass costs
what it did. TrackStar whitens after the sketch, when the directions that tell documents apart are already lost.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from capprov.attribution.hooked import whole_factors
from capprov.attribution.modules import HEAD, Module
from capprov.attribution.projections import Projections
from capprov.attribution.scoring import Metric
from capprov.messages import tracked
from capprov.models.memory import upload
from capprov.models.products import add_second_moment, product
from capprov.models.tokens import Example

if TYPE_CHECKING:
    from capprov.study.attribution import MethodChoices

VALUE_WEIGHT = 0.25
"""The weight of a value projection's cosine, which is larger than the others' since it spans few directions."""
_WIDEST_BLOCK = 1024
"""A factor is kept as diagonal blocks. Whole ones would take 24 GB at 7B."""


def module_weight(module: Module) -> float:
    return VALUE_WEIGHT if module.makes_values else 1


def document_metric(modules: Sequence[Module], device: str | torch.device) -> Metric:
    weights = torch.tensor([module_weight(module) for module in modules], device=device)
    return Metric("per_module", scales=weights.sqrt()[:, None])


def query_metric(choices: MethodChoices, modules: Sequence[Module], device: str | torch.device) -> Metric:
    return document_metric(modules, device) if choices.normalizes_queries else Metric(normalization=None)


def whitened_sides(modules: Sequence[Module]) -> Iterator[tuple[str, list[tuple[int, ...]]]]:
    """Each factor's name, and the shapes of its blocks. Of the vocabulary's, only the diagonal is kept.

    The outputs of value projections are not whitened: their few strong directions carry a text's topic and format.
    """
    for slot, module in enumerate(modules):
        if module.name == HEAD:
            yield f"left.{slot}", [(module.outputs,)]
        elif not module.makes_values:
            yield f"left.{slot}", _blocks(module.outputs)
        yield f"right.{slot}", _blocks(module.inputs)


def whitening_bytes(modules: Sequence[Module]) -> int:
    """The size of all factors' blocks, in fp32."""
    return 4 * sum(prod(shape) for _, shapes in whitened_sides(modules) for shape in shapes)


def _blocks(width: int) -> list[tuple[int, ...]]:
    count = -(-width // _WIDEST_BLOCK)
    return [((width + block) // count,) * 2 for block in range(count)]


@dataclass(frozen=True)
class Whitening:
    blocks: dict[str, Tensor]
    """The factors' inverse roots, named `side.slot.block`."""

    def __call__(self, side: str, values: Tensor) -> Tensor:
        """[..., width] times the inverse root of the factor `side`, in fp32."""
        roots: list[Tensor] = []
        while (root := self.blocks.get(f"{side}.{len(roots)}")) is not None:
            roots.append(root)
        if not roots:
            return values.float()
        if roots[0].ndim == 1:
            return values * roots[0]
        parts = values.float().flatten(0, -2).split([len(root) for root in roots], 1)
        return torch.cat([product(*pair) for pair in zip(parts, roots, strict=True)], 1).view(values.shape)

    def folded(self, random: Projections) -> dict[str, Tensor]:
        """Each module's two projections, named `side.slot`."""
        sides = {"left": random.left, "right": random.right}
        named = {f"{side}.{slot}": matrix for side, own in sides.items() for slot, matrix in enumerate(own)}
        return {name: self(name, matrix.T).T.contiguous() for name, matrix in named.items()}


class MomentLoop:
    """Adds up the blocks of each factor."""

    pads = True
    holds = 2.5

    def __init__(self, model: Any, modules: list[Module]) -> None:
        self.model, self.factors = model, whole_factors(model, modules)
        self.sides = {
            side: [torch.zeros(shape, device=model.device) for shape in shapes]
            for side, shapes in whitened_sides(modules)
        }
        self.totals = {f"{side}.{at}": block for side, own in self.sides.items() for at, block in enumerate(own)}

    def __call__(self, batch: Sequence[Example]) -> Tensor:
        """Gives only the size of each example's factors, which shows one that is not finite."""
        lengths = upload([example.labelled for example in batch], self.model.device)
        sizes = []
        # Nothing is added until the activations are freed, since a batch that runs out of memory is tried again.
        for slot, (left, right) in enumerate(self.factors(batch)):
            sizes.append(left.sum((1, 2)) + right.sum((1, 2)))
            # The left one is that of the summed loss, and padding has no gradient.
            for side, values, weights in (("left", left, lengths[:, None]), ("right", right, left.any(-1))):
                if blocks := self.sides.get(f"{side}.{slot}"):
                    rows = (values * weights[..., None]).flatten(0, 1)
                    for block, part in zip(blocks, rows.split(list(map(len, blocks)), 1), strict=True):
                        add_second_moment(block, part) if block.ndim == 2 else block.add_(part.float().square().sum(0))
        return torch.stack(sizes, 1).float()

    def whitening(self, damping: float) -> Whitening:
        """It overwrites the totals. `damping` is a multiple of a factor's mean eigenvalue."""
        for blocks in tracked("Whitening", list(self.sides.values()), "factors"):
            diagonal = torch.cat([block.diagonal() if block.ndim == 2 else block for block in blocks])
            mean = float(diagonal.mean()) or 1  # 0 if the module never has a gradient
            for block in blocks:
                if block.ndim == 1:
                    block.div_(mean).add_(damping).rsqrt_()
                else:
                    scaled = (block / mean).double() if block.is_cuda else block / mean  # cuSOLVER can fail in fp32
                    values, axes = (part.float() for part in torch.linalg.eigh(scaled))
                    torch.mm(axes * (values.clamp_min(0) + damping).rsqrt(), axes.T, out=block)
        return Whitening(self.totals)
