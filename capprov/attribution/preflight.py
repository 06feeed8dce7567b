"""Checks on a model before any long work: first of its configuration, and then of its gradients.

The second is a trial of the user's own model, so that a family that nobody foresaw is refused and not scored wrongly.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import cycle
from textwrap import shorten
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from capprov.attribution.decoder import has_fast_loop
from capprov.attribution.engine import Engine
from capprov.attribution.modules import HEAD, Module, linear_modules, model_size, modules_to_score, uncovered_weights
from capprov.attribution.projections import Projections
from capprov.attribution.trial import trial_examples
from capprov.messages import CapprovError
from capprov.models.fusion import unfused
from capprov.models.layout import Layout
from capprov.models.loading import load_tokenizer, matmul_precision, weightless_model
from capprov.models.memory import shrinking, upload
from capprov.models.own_forward import can_pack, labelled_outputs, quickened
from capprov.models.parts import context_length, known_tokens
from capprov.models.pins import ModelPin
from capprov.models.tokens import Example
from capprov.schemas import Row
from capprov.study.attribution import BEHAVIOUR_TOKENS, AttributionSettings, sketch_side

_LARGEST_PRECONDITIONER = 16e9
_LENGTHS = (48, 21, 7)
_LOGIT_ERROR, _GRADIENT_ERROR, _BF16_ERROR = 1e-3, 5e-3, 0.3


def _kinds(names: list[str]) -> str:
    """Each name once, from its layer's number on."""
    return ", ".join(dict.fromkeys(re.sub(r"\d+(?=\.)", "*", re.sub(r"^.*?\.\d+\.", "", name)) for name in names))


def inspect_model(pin: ModelPin, settings: AttributionSettings) -> Any:
    """Refuses a model that cannot be scored as the settings say. Gives the model, without its weights."""
    model = weightless_model(pin)
    try:
        tables = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
    except (AttributeError, NotImplementedError):
        tables = []
    if [table.ndim for table in tables] != [2, 2]:
        raise CapprovError(f"{pin.name} is not a plain language model: it lacks one embedding and one head for tokens")
    load_tokenizer(pin)  # which refuses a model without one
    context, usual = context_length(model), settings.choices.defaults.get("attribution", {})
    for key in ("max_tokens", "max_query_tokens"):
        gives_way = getattr(settings, key) == usual.get(key) == BEHAVIOUR_TOKENS
        if context and (getattr(settings, key) or 0) > context and not gives_way:
            raise CapprovError(
                f"attribution.{key} is {getattr(settings, key)}, but {pin.name} reads at most {context} tokens"
            )
    modules = modules_to_score(model, settings.choices)
    if not any(module.name != HEAD for module in modules):
        raise CapprovError(f"{pin.name} has no linear layer to score")
    moments = 4 * settings.projections * len(modules) * sketch_side(settings.projection_dim, len(modules)) ** 4
    if not settings.choices.whitens and settings.preconditioner and moments > _LARGEST_PRECONDITIONER:
        raise CapprovError(
            f"the preconditioner would take {moments / 1e9:,.0f} GB, and building it holds four copies. It grows with "
            "the fourth power of attribution.projection_dim: lower that, and raise attribution.projections instead."
        )
    return model


def describe_model(model: Any, modules: list[Module], engine: str) -> tuple[list[Row], dict[str, Any]]:
    """A row for each of the model's parameters, and facts about its size and about what is scored."""
    scored, uncovered = {id(module.weight(model)) for module in modules}, uncovered_weights(model)
    in_body = {id(values): name for name, values in model.base_model.named_parameters()}
    rows: list[Row] = [
        {"name": in_body.get(id(values), name), "weights": values.numel(), "scored": id(values) in scored}
        for name, values in model.named_parameters()
    ]
    share = sum(row["weights"] for row in rows if row["scored"]) / sum(row["weights"] for row in rows)
    kinds = _kinds([module.name for module in modules])
    said = f"Scored: {share:.0%} of the model's weights, in {len(modules):,} layers ({kinds})."
    if any(module.is_expert for module in set(linear_modules(model)) - set(modules)):
        said += " The routed experts are left out; `method: trackstar` scores them."
    if uncovered:
        said += f" No method scores these matrices: {_kinds(uncovered)}."
    loop = "bergson" if engine == "bergson" else "fast" if has_fast_loop(model) else "general"
    facts = {"loop": loop, **asdict(model_size(model)), "uncovered": uncovered}
    return rows, facts | {"scored_share": share, "scored": said}


def require_same_modules(documents: list[Module], queries: list[Module]) -> None:
    ours, theirs = ({one.name: f"{one.outputs} x {one.inputs}" for one in side} for side in (documents, queries))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise CapprovError(
                f"model.documents and model.queries need equal module shapes, but {name} is "
                f"{ours.get(name, 'absent')} in the first and {theirs.get(name, 'absent')} in the second"
            )


def batching_fault(model: Any, tokenizer: Any, settings: AttributionSettings) -> str | None:
    """Why its scores would not be those of plain autograd on each document alone, if they would not.

    A fault must show on a second set of documents too, since rounding alone can send a token to another expert.
    """
    rows = known_tokens(model)
    documents = [
        Example([token % rows for token in (text.ids * length)[: min(length, settings.max_tokens)]])
        for text, length in zip(trial_examples(tokenizer), cycle(_LENGTHS))
    ]
    return _fault(model, documents[:3], settings) and _fault(model, documents[3:], settings)


def _fault(model: Any, documents: list[Example], settings: AttributionSettings) -> str | None:
    modules = [module for module in modules_to_score(model, settings.choices) if module.name != HEAD]
    projections = Projections.make(modules, 1, 16, model.dtype, model.device)

    @torch.no_grad()
    def logits() -> list[Tensor]:
        return [_logits(model, document.ids)[:-1] for document in documents]

    def gradients() -> Tensor:
        return torch.stack([_autograd_sketch(model, projections, document) for document in documents])

    doing = "its own code fails on plain text"
    try:
        with matmul_precision("fp32"):
            alone = _Reference(model, logits, _logit_error, _LOGIT_ERROR)
            if alone.differs(_with_other_endings(model, documents)):
                return "it is not causal, since its prediction at a token depends on the tokens after it"
            doing = "its own code gives no gradient"
            autograd = _Reference(model, gradients, partial(_gradient_error, model), _GRADIENT_ERROR)
            if not autograd.expected.isfinite().all():
                return "its gradients are not finite, so check its weights"
            doing = "it fails on a batch of documents"
            if not can_pack(model) and alone.differs(_beside_a_long_one(model, documents, settings.max_tokens)):
                return "its predictions for a document depend on the other documents of its batch, or on their length"
            own = settings.model_copy(update={"projections": 1, "projection_dim": 16})
            found = Engine(model, own, projections if settings.engine == "capprov" else None).loop(documents)[:, 0]
            if not autograd.differs(found):
                return None
    except (CapprovError, MemoryError):
        raise
    except torch.OutOfMemoryError:
        return f"the GPU has no room for a gradient of {_LENGTHS[0]} tokens beside it in {settings.precision}"
    except Exception as error:  # a family's own code may raise anything
        return f"{doing} ({type(error).__name__}: {shorten(str(error), 200)})"
    errors = _module_errors(found, autograd.expected)
    worst = modules[int(errors.argmax())].name
    return f"in a batch, the gradient of {worst} is {errors.max():.0%} off that of plain autograd"


class _Reference:
    """What the model gives for each document alone."""

    def __init__(self, model: Any, compute: Callable[[], Any], error: Callable[[Any, Any], float], most: float) -> None:
        self.model, self.compute, self.error, self.expected = model, compute, error, compute()
        self.most = _BF16_ERROR if model.dtype == torch.bfloat16 else most

    def differs(self, found: Any) -> bool:
        """Whether it is further off than rounding explains. Even in fp32 that moves pythia-70m's gradients by 2%."""
        if (error := self.error(found, self.expected)) <= self.most:
            return False
        with self.model.get_input_embeddings().register_forward_hook(_last_digits_changed):
            return not error <= min(10 * self.error(self.compute(), self.expected), _BF16_ERROR)


def _last_digits_changed(layer: Any, inputs: Any, output: Tensor) -> Tensor:
    return output * (1 + 1e-6 * torch.arange(output.shape[-1], device=output.device).sin()).to(output.dtype)


def _logit_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = [(ours, theirs[: len(ours)]) for ours, theirs in zip(found, expected, strict=True)]
    return float(torch.stack([(ours - theirs).std(-1).mean() / theirs.std(-1).mean() for ours, theirs in pairs]).max())


def _gradient_error(model: Any, found: Tensor, expected: Tensor) -> float:
    """The worst module's error. In bf16 some gradients are mostly rounding, so there it is the median one's."""
    errors = _module_errors(found, expected)
    return float(errors[expected.any(-1).any(0)].median() if model.dtype == torch.bfloat16 else errors.max())


def _module_errors(found: Tensor, expected: Tensor) -> Tensor:
    """From [documents, modules, size]. A module whose gradient is only rounding is judged beside the others."""
    sizes = expected.norm(dim=-1)
    floor = 0.01 * sizes.square().mean(1, keepdim=True).sqrt() + 1e-30
    return ((found - expected).norm(dim=-1) / (sizes + floor)).amax(0)


def _logits(model: Any, ids: list[int]) -> Tensor:
    return model(input_ids=upload([ids], model.device), use_cache=False).logits[0].float()


@torch.no_grad()
def _with_other_endings(model: Any, documents: list[Example]) -> list[Tensor]:
    """The logits of each document's first half, when other tokens follow it."""
    halves, rows = [len(document.ids) // 2 for document in documents], known_tokens(model)
    return [
        _logits(model, one.ids[:half] + [(token + 1) % rows for token in one.ids[half:]])[:half]
        for one, half in zip(documents, halves, strict=True)
    ]


@torch.no_grad()
def _beside_a_long_one(model: Any, documents: list[Example], longest: int) -> list[Tensor]:
    """The logits in a batch with a document as long as the study's cut, or as long as fits."""
    found: list[Tensor] = []

    def run(length: int) -> None:
        length = max(length, 2)
        layout = Layout([*documents, Example((documents[0].ids * length)[:length], length - 1)], model.device, False)
        with quickened(model, layout, unfused):
            found.extend(labelled_outputs(model, layout)[:-1].split([document.labelled for document in documents]))

    shrinking(run, longest)
    return found


@torch.enable_grad()
def _autograd_sketch(model: Any, projections: Projections, document: Example) -> Tensor:
    """[modules, dim * dim]. Each whole gradient is dropped once it is projected, so they are never all held."""
    sketch = torch.zeros(len(projections.modules), projections.dim**2, device=model.device)

    def project(slot: int, gradient: Tensor) -> None:
        matrix = projections.modules[slot].matrix(model, gradient).float()
        sketch[slot] = (projections.left[slot].float().T @ matrix @ projections.right[slot].float()).flatten()

    with ExitStack() as undo:
        for slot, module in enumerate(projections.modules):
            undo.callback((weights := module.weight(model)).requires_grad_, False)
            undo.enter_context(weights.requires_grad_().register_hook(partial(project, slot)))
            undo.enter_context(weights.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None)))
        F.cross_entropy(_logits(model, document.ids)[:-1], upload(document.ids[1:], model.device)).backward()
    return sketch
