"""Projected gradients of examples: picks the loop, makes the batches, and survives running out of memory."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from capprov.attribution.decoder import DecoderLoop
from capprov.attribution.hooked import FACTORS_HOLD, HookedLoop, factors
from capprov.attribution.modules import HEAD, Module, linear_modules
from capprov.attribution.projections import Projections
from capprov.messages import CapprovError, console
from capprov.models.batching import batches_by_length
from capprov.models.loading import any_length_attention, matmul_precision
from capprov.models.memory import bytes_per_token, tokens_that_fit
from capprov.models.own_forward import can_pack
from capprov.models.parts import context_length, require_known_tokens
from capprov.models.products import keep_freed_memory
from capprov.models.tokens import Example

if TYPE_CHECKING:
    from capprov.study.attribution import AttributionSettings, Precision

_CPU_PADDED_TOKENS, _CPU_PACKED_TOKENS, _MOST_GPU_TOKENS = 1024, 2048, 16384


class Loop(Protocol):
    pads: bool
    """Whether every example of a batch costs as much as the longest, and has logits."""
    holds: float
    """Its activations, as a multiple of the linear layers' inputs and outputs."""

    def __call__(self, batch: Sequence[Example]) -> Tensor:
        """A row for each example, in fp32. Sketches are [examples, projections, modules, dim * dim]."""


class Engine:
    def __init__(
        self,
        model: Any,
        settings: AttributionSettings,
        projections: Projections | None = None,
        loop: Loop | None = None,
    ) -> None:
        self.device: torch.device = model.device
        assert settings.precision != "auto", "the caller resolves it"
        self.precision: Precision = settings.precision
        self.checkpoint_seconds = settings.checkpoint_seconds
        self.model, self.context = model, context_length(model)
        if self.device.type == "cpu":
            keep_freed_memory()
        if loop is None:
            with matmul_precision(self.precision):
                loop, self.modules, side = _choose_loop(model, settings, projections)
            self.shape = (settings.projections, len(self.modules), side**2)
        self.loop, self._token_bytes = loop, bytes_per_token(model, loop.holds, logits=loop.pads)
        if settings.batch_tokens:
            self.batch_tokens = settings.batch_tokens

    @cached_property
    def batch_tokens(self) -> int:
        """Chosen at the first batch, when the caller's sums are on the device too."""
        if self.device.type == "cpu":
            return _CPU_PADDED_TOKENS if self.loop.pads else _CPU_PACKED_TOKENS
        return tokens_that_fit(self.device, self._token_bytes, _MOST_GPU_TOKENS)

    def gradients(self, examples: Sequence[Example], names: Sequence[str]) -> Iterator[tuple[list[int], Tensor]]:
        """Batches of (positions in `examples`, gradients). An example with no labelled token is in none."""
        pending = {at: len(example.ids) for at, example in enumerate(examples) if example.labelled}
        if pending and self.context and (longest := max(pending.values())) > self.context:
            name = names[max(pending, key=pending.__getitem__)]
            raise CapprovError(f"{name} needs {longest} tokens, and the model reads {self.context}")
        for at in pending:
            require_known_tokens(self.model, examples[at].ids, names[at])
        while pending:
            # More padding than a quarter costs more than a new batch.
            batch = next(batches_by_length(pending, self.batch_tokens, padded=self.loop.pads, most_stretch=1.25))
            gradients = self._try([examples[i] for i in batch])
            if gradients is None:
                self._shrink([len(examples[i].ids) for i in batch], names[batch[0]])
                continue
            finite = torch.linalg.vector_norm(gradients, dim=tuple(range(1, gradients.ndim))).isfinite()
            if not finite.all():
                raise CapprovError(
                    f"the gradient of {names[batch[int(finite.int().argmin())]]} is not finite. "
                    "Check the model's weights, or use attribution.precision: fp32."
                )
            pending = {at: pending[at] for at in sorted(pending.keys() - batch)}
            yield batch, gradients

    def _try(self, batch: list[Example]) -> Tensor | None:
        try:
            with matmul_precision(self.precision), any_length_attention():
                return self.loop(batch)
        except torch.OutOfMemoryError:
            return None  # the traceback holds the activations, so they can be freed only outside this handler

    def _shrink(self, lengths: list[int], name: str) -> None:
        if len(lengths) == 1:
            raise CapprovError(
                f"out of GPU memory on {name} alone ({lengths[0]} tokens). "
                "Lower attribution.max_tokens, or use attribution.precision: bf16."
            )
        gc.collect()
        torch.cuda.empty_cache()
        self.batch_tokens = sum(lengths) // 2
        console.print(f"Out of GPU memory; going on with {self.batch_tokens:,} tokens a batch.")


def _choose_loop(
    model: Any, settings: AttributionSettings, fitted: Projections | None
) -> tuple[Loop, list[Module], int]:
    """Also gives the modules and the sketch's side."""
    if fitted:
        return _fastest_loop(model, fitted), fitted.modules, fitted.dim
    from capprov.attribution.stock import BergsonLoop
    from capprov.study.attribution import sketch_side

    modules = linear_modules(model)
    side = sketch_side(settings.projection_dim, len(modules))
    if settings.engine == "bergson":
        return BergsonLoop(model, settings.projections, side), modules, side
    random = Projections.make(modules, settings.projections, side, model.dtype, model.device)
    return _fastest_loop(model, random), modules, side


def _fastest_loop(model: Any, projections: Projections) -> Loop:
    """A faster loop restates part of the architecture, so it must first agree with the model's own code."""
    padded = HookedLoop(model, projections)
    if not can_pack(model):
        return padded
    expected = padded(trial := _trial_examples(model))
    loops: dict[str, DecoderLoop | HookedLoop] = {"packed": HookedLoop(model, projections, pads=False)}
    if DecoderLoop.supports(model):
        loops = {"fast": DecoderLoop(model, projections)} | loops
    return next((loop for name, loop in loops.items() if _reproduces(model, name, loop(trial), expected)), padded)


def whole_factors(model: Any, modules: list[Module]) -> Callable[[Sequence[Example]], list[tuple[Tensor, Tensor]]]:
    """What gives `hooked.factors` of a batch the fastest. The fast loop never holds the head's output gradients."""
    general = partial(factors, model, modules)
    if not DecoderLoop.supports(model) or any(module.name == HEAD for module in modules):
        return general
    loop, token_bytes = DecoderLoop(model, Projections.none(modules)), bytes_per_token(model, FACTORS_HOLD, False)

    def fast(batch: Sequence[Example]) -> list[tuple[Tensor, Tensor]]:
        tokens = sum(len(example.ids) for example in batch)
        if tokens_that_fit(model.device, token_bytes, tokens) < tokens:  # only the general loop can recompute
            return general(batch)
        return loop.factors(batch).by_example()

    trial = _trial_examples(model)
    found, expected = (torch.cat([left.flatten() for left, _ in way(trial)]) for way in (fast, general))
    return fast if _reproduces(model, "fast", found, expected) else general


def _trial_examples(model: Any) -> list[Example]:
    """They avoid the ends of the vocabulary: a run of special tokens has a gradient that bf16 rounding swamps."""
    middle = model.config.vocab_size // 2
    return [Example([middle + i % middle for i in span]) for span in (range(16), range(16, 27))]


def _reproduces(model: Any, loop: str, found: Tensor, expected: Tensor) -> bool:
    agreement = float(F.cosine_similarity(found.flatten().float(), expected.flatten().float(), dim=0))
    if not (agrees := agreement >= (0.999 if model.dtype == torch.float32 else 0.9)):
        console.print(f"The {loop} loop does not reproduce this model (cosine {agreement:.3f}); using a slower one.")
    return agrees
