"""Checks on a study's models that need their configuration but not their weights."""

import re
from dataclasses import dataclass
from typing import Any

from capprov.attribution.decoder import DecoderLoop
from capprov.attribution.modules import (
    HEAD,
    Module,
    linear_modules,
    model_size,
    modules_for,
    uncovered_weights,
    weight_rows,
)
from capprov.messages import CapprovError
from capprov.models.batching import ModelSize
from capprov.models.loading import load_tokenizer, weightless_model
from capprov.models.parts import context_length
from capprov.models.pins import ModelPin
from capprov.study.attribution import BEHAVIOUR_TOKENS, AttributionSettings, sketch_side

_LARGEST_PRECONDITIONER = 16e9


@dataclass(frozen=True)
class Architecture:
    modules: list[Module]
    weights: list[dict[str, Any]]
    uncovered: list[str]
    size: ModelSize
    loop: str
    leaves_out_experts: bool

    @property
    def scored_share(self) -> float:
        return sum(row["weights"] for row in self.weights if row["scored"]) / sum(r["weights"] for r in self.weights)

    def describe(self) -> str:
        scored = f"Scored: {self.scored_share:.0%} of the model's weights, in {len(self.modules):,} layers"
        parts = [f"{scored} ({_kinds([module.name for module in self.modules])})."]
        if self.leaves_out_experts:
            parts.append("The routed experts are left out; `method: trackstar` scores them.")
        if self.uncovered:
            parts.append(f"No method scores these matrices: {_kinds(self.uncovered)}.")
        return " ".join(parts)


def _kinds(names: list[str]) -> str:
    """Each name once, from its layer's number on."""
    return ", ".join(dict.fromkeys(re.sub(r"\d+(?=\.)", "*", re.sub(r"^.*?\.\d+\.", "", name)) for name in names))


def inspect_model(pin: ModelPin, settings: AttributionSettings) -> Architecture:
    """Refuses a model that cannot be scored as the settings say."""
    model = weightless_model(pin)
    try:
        tables = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
    except (AttributeError, NotImplementedError):
        tables = []
    if [table.ndim for table in tables] != [2, 2]:
        raise CapprovError(f"{pin.name} is not a plain language model: it lacks one embedding and one head for tokens")
    load_tokenizer(pin)  # which refuses a model without one
    context = context_length(model)
    for key in ("max_tokens", "max_query_tokens"):
        gives_way = (key, settings.method, settings.max_tokens) == ("max_tokens", "behaviour", BEHAVIOUR_TOKENS)
        if context and (getattr(settings, key) or 0) > context and not gives_way:
            raise CapprovError(
                f"attribution.{key} is {getattr(settings, key)}, but {pin.name} reads at most {context} tokens"
            )
    modules = modules_for(model, settings.method)
    if not any(module.name != HEAD for module in modules):
        raise CapprovError(f"{pin.name} has no linear layer to score")
    moments = 4 * settings.projections * len(modules) * sketch_side(settings.projection_dim, len(modules)) ** 4
    if settings.method == "trackstar" and settings.preconditioner and moments > _LARGEST_PRECONDITIONER:
        raise CapprovError(
            f"the preconditioner would take {moments / 1e9:,.0f} GB, and building it holds four copies. It grows with "
            "the fourth power of attribution.projection_dim: lower that, and raise attribution.projections instead."
        )
    loop = "bergson" if settings.engine == "bergson" else "fast" if DecoderLoop.supports(model) else "general"
    left_out = any(module.is_expert for module in set(linear_modules(model)) - set(modules))
    return Architecture(
        modules, weight_rows(model, modules), uncovered_weights(model), model_size(model), loop, left_out
    )


def require_same_modules(documents: Architecture, queries: Architecture) -> None:
    ours, theirs = (
        {module.name: f"{module.outputs} x {module.inputs}" for module in side.modules} for side in (documents, queries)
    )
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise CapprovError(
                f"model.documents and model.queries need equal module shapes, but {name} is "
                f"{ours.get(name, 'absent')} in the first and {theirs.get(name, 'absent')} in the second"
            )
