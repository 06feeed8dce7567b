"""The mathematics of a candidate method: Kronecker whitening, folded into the projections.

A module's gradient is G = sum over tokens of g a^T, and K-FAC takes its curvature as S (x) A, the second moments of g
and a. The sketch of the whitened gradient is (L S^(-1/2)) G (R A^(-1/2))^T, so only L and R change, and a pass costs
what it did. TrackStar whitens after the sketch, when the directions that tell documents apart are already lost.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capprov.attribution.hooked import HookedLoop
from capprov.attribution.projections import Projections
from capprov.messages import tracked
from capprov.models.tokens import Example


def factor_blocks(width: int, widest: int = 1024) -> list[int]:
    """The sizes of the diagonal blocks that stand for a Kronecker factor. Whole factors would take 70 GB at 7B."""
    count = -(-width // widest)
    return [(width + block) // count for block in range(count)]


class MomentLoop(HookedLoop):
    """Also adds up the blocks of each module's two factors."""

    def __init__(self, model: Any, projections: Projections) -> None:
        super().__init__(model, projections)
        self.totals = {
            f"{side}.{slot}.{block}": torch.zeros(size, size, device=model.device)
            for slot, module in enumerate(projections.modules)
            for side, width in (("left", module.outputs), ("right", module.inputs))
            for block, size in enumerate(factor_blocks(width))
        }

    def __call__(self, batch: Sequence[Example]) -> Tensor:
        self._lengths = torch.tensor([len(example.ids) - 1 for example in batch], device=self.model.device)
        self._seen: list[tuple[str, int, Tensor]] = []
        gradients = super().__call__(batch)
        # Only now, since a batch that runs out of memory is tried again.
        while self._seen:
            side, slot, values = self._seen.pop()
            real = torch.arange(values.shape[1], device=values.device) < self._lengths[:, None]
            weights = self._lengths[:, None, None] if side == "left" else 1  # undoes the mean over tokens
            for block, part in enumerate((values.float() * weights)[real].split(factor_blocks(values.shape[-1]), 1)):
                self.totals[f"{side}.{slot}.{block}"].addmm_(part.T, part)
        return gradients

    def observe(self, side: str, slot: int, values: Tensor) -> None:
        self._seen.append((side, slot, values))


def whitened(projections: Projections, totals: dict[str, Tensor], damping: float) -> dict[str, Tensor]:
    """Each module's two projections. They are scaled so that every module counts alike in an average gradient."""
    matrices = {}
    for slot in tracked("Whitening", range(len(projections.modules)), "modules"):
        for side, random in (("left", projections.left[slot]), ("right", projections.right[slot])):
            parts = random.float().split(factor_blocks(len(random)))
            spectra = [torch.linalg.eigh(totals[f"{side}.{slot}.{block}"]) for block in range(len(parts))]
            values = torch.cat([own for own, _ in spectra]).clamp_min(0)
            weights = (values + damping * values.mean()).rsqrt()
            weights = (weights / (values * weights**2).sum().sqrt()).nan_to_num(0)  # 0 if it never has a gradient
            blocks = zip(spectra, weights.split([len(part) for part in parts]), parts, strict=True)
            matrices[f"{side}.{slot}"] = torch.cat([(axes * own) @ (axes.T @ part) for (_, axes), own, part in blocks])
    return matrices
