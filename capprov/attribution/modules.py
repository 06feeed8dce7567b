"""Which weights of a model get a gradient."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class Module:
    name: str
    """Relative to the model's body, as Bergson names it. The name seeds the module's projections."""
    outputs: int
    inputs: int


def linear_modules(model: Any) -> list[Module]:
    """Every linear layer of the body, in the order of a gradient's module axis."""
    modules = []
    for name, layer in model.base_model.named_modules():
        if isinstance(layer, Conv1D):  # GPT-2's transposed linear layer
            modules.append(Module(name, layer.nf, layer.nx))
        elif hasattr(layer, "in_features") and hasattr(layer, "out_features"):  # nn.Linear, and Bergson's experts
            modules.append(Module(name, layer.out_features, layer.in_features))
    return modules


def uncovered_weights(model: Any) -> list[str]:
    """Matrices of the body that are neither a linear layer's nor an embedding, such as fused experts."""
    return [
        f"{name}.{weight}"
        for name, layer in model.base_model.named_modules()
        if not isinstance(layer, nn.Linear | Conv1D | nn.Embedding)
        for weight, values in layer.named_parameters(recurse=False)
        if sum(size > 1 for size in values.shape) >= 2
    ]


def fused_experts(model: Any) -> list[str]:
    """Modules that hold all experts of a layer in one tensor, which Bergson can split."""
    return [
        name
        for name, layer in model.base_model.named_modules()
        if hasattr(layer, "num_experts") and getattr(getattr(layer, "down_proj", None), "ndim", 0) == 3
    ]
