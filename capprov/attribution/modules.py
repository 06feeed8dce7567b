"""Which weights of a model get a gradient, and how to reach those of experts that share one tensor."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from capprov.models.batching import ModelSize
from capprov.models.own_forward import replaced_forwards
from capprov.models.parts import text_linears, text_modules

if TYPE_CHECKING:
    from capprov.study.attribution import MethodChoices

HEAD = "(head)"
"""The name of the layer that gives the logits, which lies outside the body."""
_VALUES = re.compile(r"(.*\.)?(v_proj|value|wv|qkv_proj|query_key_value|c_attn|Wqkv|W_pack|kv_b_proj)")
_QUERIES_KEYS_AND_MLP_INPUTS = re.compile(
    r"(.*\.)?((q|q_a|q_b|k|gate|up|gate_up)_proj|query|key|wq|wk|c_fc|fc1|fc_in|dense_h_to_4h)"
)
_EXPERT = re.compile(r"experts\.\d+\.|\.expert_\d+\.")
_FUSED = re.compile(r"(.*)\.expert_(\d+)\.((?:gate_up|up|down)_proj)")


@dataclass(frozen=True)
class Module:
    """A weight matrix that gets a gradient."""

    name: str
    """Relative to the model's body, as Bergson names it. The name seeds the module's projections."""
    outputs: int
    inputs: int
    temperature: float = 1
    """The head's outputs are divided by it before the softmax of every gradient's loss."""

    @property
    def makes_values(self) -> bool:
        """Attention's values, alone or fused with its queries and keys."""
        return bool(_VALUES.fullmatch(self.name))

    @property
    def is_expert(self) -> bool:
        """One that sees only the tokens that are routed to it."""
        return bool(_EXPERT.search(self.name))

    @property
    def is_fused(self) -> bool:
        """A slice of a tensor that holds all experts, so it has no layer."""
        return bool(_FUSED.fullmatch(self.name))

    def layer(self, model: Any) -> Any:
        return model.get_output_embeddings() if self.name == HEAD else model.base_model.get_submodule(self.name)

    def weight(self, model: Any) -> Tensor:
        """The parameter that holds it."""
        fused = _FUSED.fullmatch(self.name)
        return getattr(model.base_model.get_submodule(fused[1]), fused[3]) if fused else self.layer(model).weight

    def matrix(self, model: Any, values: Tensor) -> Tensor:
        """Its part of that parameter, or of that one's gradient, as [outputs, inputs]."""
        if fused := _FUSED.fullmatch(self.name):
            return expert_matrices(model.base_model.get_submodule(fused[1]), values)[int(fused[2])]
        return values.T if isinstance(self.layer(model), Conv1D) else values  # GPT-2's is turned


def linear_modules(model: Any) -> list[Module]:
    """Every linear layer and fused expert of the text's body, in the order of a gradient's module axis."""
    modules, linears, experts = [], text_linears(model), fused_experts(model)
    for name, layer in text_modules(model):
        if name in linears:
            shape = (layer.nf, layer.nx) if isinstance(layer, Conv1D) else layer.weight.shape  # GPT-2's is turned
            modules.append(Module(name, *shape))
        elif name in experts:
            shapes = {one: expert_matrices(layer, getattr(layer, one)).shape[1:] for one in expert_weights(layer)}
            modules += [
                Module(expert_name(name, expert, weight), *shape)
                for expert in range(len(layer.down_proj))
                for weight, shape in shapes.items()
            ]
    return modules


def model_size(model: Any) -> ModelSize:
    """Experts count by the share of them that one token goes to."""
    config, modules = model.config.get_text_config(), linear_modules(model)
    experts = {module.name.rpartition(".")[0].rpartition(".")[2] for module in modules if module.is_expert}
    chosen = getattr(config, "num_experts_per_tok", None)
    share = min(chosen / len(experts), 1) if experts and isinstance(chosen, int) else 1
    heads, head_dim = getattr(config, "num_attention_heads", None), config.to_dict().get("head_dim")
    width = heads * head_dim if isinstance(heads, int) and head_dim else model.get_output_embeddings().weight.shape[1]
    return ModelSize(
        body_weights=round(sum(one.inputs * one.outputs * (share if one.is_expert else 1) for one in modules)),
        head_weights=model.get_output_embeddings().weight.numel(),
        attention_width=width * getattr(config, "num_hidden_layers", 0),
    )


def _output_modules(model: Any, with_values: bool = False) -> list[Module]:
    """The layers that write to the residual stream. The other dense ones mostly add noise to a whitened score.

    Routed experts are left out, since their Kronecker factors would not fit beside the model.
    """
    return [
        module
        for module in linear_modules(model)
        if not (module.is_expert or _QUERIES_KEYS_AND_MLP_INPUTS.fullmatch(module.name))
        and (with_values or not module.makes_values)
    ]


def modules_to_score(model: Any, choices: MethodChoices) -> list[Module]:
    if not choices.whitens:
        return linear_modules(model)
    if not choices.scores_values_and_head:
        return _output_modules(model)
    outputs, inputs = model.get_output_embeddings().weight.shape
    return [*_output_modules(model, with_values=True), Module(HEAD, outputs, inputs, choices.temperature)]


def temperature_of(modules: list[Module]) -> float:
    return max(module.temperature for module in modules)


def uncovered_weights(model: Any) -> list[str]:
    """Matrices of the text's body that no method can score, such as a router's or a convolution's."""
    covered = {*text_linears(model), *fused_experts(model)}
    return [
        f"{name}.{weight}".lstrip(".")
        for name, layer in text_modules(model)
        if name not in covered and not isinstance(layer, nn.Embedding) and layer is not model.get_output_embeddings()
        for weight, values in layer.named_parameters(recurse=False)
        if sum(size > 1 for size in values.shape) >= 2
    ]


Watch = Callable[[str, Tensor, Tensor, Tensor], Tensor]
"""Sees a layer's name, its inputs, its outputs and their places among the tokens. Gives the outputs to go on with."""


def fused_experts(model: Any) -> dict[str, Any]:
    """By name, the modules that follow transformers' interface for experts."""
    return {
        name: layer
        for name, layer in text_modules(model)
        if hasattr(layer, "is_transposed") and getattr(getattr(layer, "down_proj", None), "ndim", 0) == 3
    }


def expert_weights(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def expert_matrices(experts: Any, values: Tensor) -> Tensor:
    """One of its weights, or that one's gradient, as [experts, outputs, inputs]."""
    return values.mT if experts.is_transposed else values


def expert_name(layer: str, expert: int, weight: str) -> str:
    """As Bergson names it."""
    return f"{layer}.expert_{expert}.{weight}"


def watched_experts(model: Any, watch: Watch) -> AbstractContextManager[None]:
    """Inside the block the experts run one by one, and `watch` sees each of their products."""
    layers = fused_experts(model).items()
    return replaced_forwards({experts: partial(_one_by_one, name, experts, watch) for name, experts in layers})


def _one_by_one(
    name: str, experts: Any, watch: Watch, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """[tokens, width], and the experts that each token goes to with their weights, as [tokens, k]."""

    def linear(expert: int, weight: str, inputs: Tensor, places: Tensor) -> Tensor:
        bias = getattr(experts, f"{weight}_bias")[expert] if experts.has_bias else None
        outputs = F.linear(inputs, expert_matrices(experts, getattr(experts, weight))[expert], bias)
        return watch(expert_name(name, expert, weight), inputs, outputs, places)

    chosen, order = top_k_index.flatten().sort(stable=True)
    places, counts = order // top_k_index.shape[-1], chosen.bincount().tolist()
    (up, down), outputs = expert_weights(experts), []
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    for expert, (inputs, own) in enumerate(zip(hidden_states[places].split(counts), places.split(counts), strict=True)):
        if len(own):
            outputs.append(linear(expert, down, activate(linear(expert, up, inputs, own)), own))
    rows = torch.cat(outputs)
    if experts.has_post_expert_norm:
        rows = experts._apply_post_expert_norm(rows, chosen)
    weighted = rows[order.argsort()].unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)
