"""Bergson's random projections, several side by side."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from capprov.attribution.modules import Module


@dataclass(frozen=True)
class Projections:
    """A module's gradient G becomes L G R^T. As G = sum over tokens of g a^T, that is the sum of (L g)(R a)^T."""

    modules: list[Module]
    count: int
    dim: int
    left: list[Tensor]  # per module: [outputs, count * dim]
    right: list[Tensor]  # per module: [inputs, count * dim]

    @classmethod
    def make(
        cls, modules: list[Module], count: int, dim: int, dtype: torch.dtype, device: torch.device
    ) -> "Projections":
        from capprov.attribution.library import create_module_projection_matrix, projection_seed

        def stack(name: str, side: str, size: int) -> Tensor:
            matrices = [
                create_module_projection_matrix(
                    name, side, dim, size, dtype, torch.device("cpu"), "rademacher", "jl", projection_seed(index)
                )
                for index in range(count)
            ]
            return torch.cat(matrices).T.contiguous().to(device)

        left = [stack(module.name, "left", module.outputs) for module in modules]
        right = [stack(module.name, "right", module.inputs) for module in modules]
        return cls(modules, count, dim, left, right)

    @classmethod
    def of_sides(cls, sides: Mapping[str, Tensor], modules: list[Module], count: int, model: Any) -> "Projections":
        """From matrices that are named `side.slot`, on the model's device and in its type."""
        left, right = (
            [sides[f"{side}.{slot}"].to(model.device, model.dtype) for slot in range(len(modules))]
            for side in ("left", "right")
        )
        return cls(modules, count, left[0].shape[1] // count, left, right)

    def contract(self, left: Tensor, right: Tensor) -> Tensor:
        """Sums over tokens, in fp32: two [..., tokens, count * dim] factors give [..., count, dim * dim]."""
        left, right = (side.float().unflatten(-1, (self.count, self.dim)).transpose(-3, -2) for side in (left, right))
        return (left.mT @ right).flatten(-2)
