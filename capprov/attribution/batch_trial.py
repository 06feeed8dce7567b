"""A trial of the user's own model, so that a family that nobody foresaw is refused, and never wrong in silence."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from textwrap import shorten
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from capprov.attribution.engine import Engine
from capprov.attribution.modules import HEAD, expert_matrices, expert_name, expert_weights, fused_experts, modules_for
from capprov.attribution.projections import Projections
from capprov.attribution.trial import trial_examples
from capprov.messages import CapprovError
from capprov.models.fusion import unfused
from capprov.models.layout import Layout
from capprov.models.loading import matmul_precision
from capprov.models.memory import shrinking, upload
from capprov.models.own_forward import can_pack, labelled_outputs, quickened
from capprov.models.parts import known_tokens
from capprov.models.tokens import Example
from capprov.study.attribution import AttributionSettings

_LENGTHS = (48, 21, 7)
_LOGIT_ERROR, _GRADIENT_ERROR, _BF16_ERROR = 1e-3, 5e-3, 0.3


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
    modules = [module for module in modules_for(model, settings.method) if module.name != HEAD]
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
        """By more than rounding explains. That alone moves pythia-70m's gradients by 2%, even in fp32."""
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
    """Of the worst module. In bf16 some are mostly rounding, so there it is of the median one that is used."""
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
    slots = {module.name: slot for slot, module in enumerate(projections.modules)}
    sketch = torch.zeros(len(slots), projections.dim**2, device=model.device)

    def project(slot: int, gradient: Tensor) -> None:
        sketch[slot] = (projections.left[slot].float().T @ gradient.float() @ projections.right[slot].float()).flatten()

    def of_layer(slot: int, layer: Any, gradient: Tensor) -> None:
        project(slot, gradient.T if isinstance(layer, Conv1D) else gradient)

    def of_experts(name: str, experts: Any, weight: str, gradient: Tensor) -> None:
        for expert, own in enumerate(expert_matrices(experts, gradient)):
            project(slots[expert_name(name, expert, weight)], own)

    layers = {slot: module.layer(model) for slot, module in enumerate(projections.modules) if not module.is_fused}
    readers = [(layer.weight, partial(of_layer, slot, layer)) for slot, layer in layers.items()]
    if len(layers) < len(slots):
        readers += [
            (getattr(experts, weight), partial(of_experts, name, experts, weight))
            for name, experts in fused_experts(model).items()
            for weight in expert_weights(experts)
        ]
    with ExitStack() as undo:
        for weights, read in readers:
            undo.callback(weights.requires_grad_, False)
            undo.enter_context(weights.requires_grad_().register_hook(read))
            undo.enter_context(weights.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None)))
        F.cross_entropy(_logits(model, document.ids)[:-1], upload(document.ids[1:], model.device)).backward()
    return sketch
