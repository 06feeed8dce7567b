"""Projected gradients of examples: picks the loop, makes the batches, and survives running out of memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from capprov.attribution.hooked import SketchLoop
from capprov.attribution.modules import linear_modules
from capprov.attribution.projections import Projections
from capprov.messages import CapprovError
from capprov.models.batching import batches_by_length
from capprov.models.loading import any_length_attention, matmul_precision
from capprov.models.memory import bytes_per_token, shrinking, tokens_that_fit
from capprov.models.parts import context_length, require_known_tokens
from capprov.models.products import keep_freed_memory
from capprov.models.tokens import Example

if TYPE_CHECKING:
    from capprov.study.attribution import AttributionSettings, Precision

_CPU_PADDED_TOKENS, _CPU_PACKED_TOKENS, _MOST_GPU_TOKENS = 1024, 2048, 16384


class Loop(Protocol):
    """What is computed from one batch's gradients."""

    pads: bool
    """Whether every example of a batch costs as much as the longest, and has logits."""
    holds: float
    """Its activations, as a multiple of the linear layers' inputs and outputs."""

    def __call__(self, batch: Sequence[Example]) -> Tensor:
        """A row for each example, in fp32. Sketches are [examples, projections, modules, dim * dim]."""


class Engine:
    def __init__(
        self, model: Any, settings: AttributionSettings, fitted: Projections | None = None, loop: Loop | None = None
    ) -> None:
        """It gives sketches, unless `loop` computes something else from its batches."""
        self.device: torch.device = model.device
        assert settings.precision != "auto", "the caller resolves it"
        self.precision: Precision = settings.precision
        self.checkpoint_seconds = settings.checkpoint_seconds
        self.model, self.context = model, context_length(model)
        if self.device.type == "cpu":
            keep_freed_memory()
        self.loop = loop or self._sketching(settings, fitted)
        if settings.batch_tokens:
            self.batch_tokens = settings.batch_tokens

    def _sketching(self, settings: AttributionSettings, fitted: Projections | None) -> Loop:
        """Without fitted projections, Bergson's random ones go on every linear layer."""
        if fitted:
            self.modules, self.shape = fitted.modules, (fitted.count, len(fitted.modules), fitted.dim**2)
            return SketchLoop(self.model, fitted)
        from capprov.attribution.library import BergsonLoop
        from capprov.study.attribution import sketch_side

        self.modules, count = linear_modules(self.model), settings.projections
        side = sketch_side(settings.projection_dim, len(self.modules))
        self.shape = (count, len(self.modules), side**2)
        if settings.engine == "bergson":
            return BergsonLoop(self.model, count, side)
        return SketchLoop(self.model, Projections.make(self.modules, count, side, self.model.dtype, self.device))

    @cached_property
    def batch_tokens(self) -> int:
        """Chosen at the first batch, when the caller's sums are on the device too."""
        if self.device.type == "cpu":
            return _CPU_PADDED_TOKENS if self.loop.pads else _CPU_PACKED_TOKENS
        token_bytes = bytes_per_token(self.model, self.loop.holds, logits=self.loop.pads)
        return tokens_that_fit(self.device, token_bytes, _MOST_GPU_TOKENS)

    def gradients(self, examples: Sequence[Example], names: Sequence[str]) -> Iterator[tuple[list[int], Tensor]]:
        """Batches of (positions in `examples`, gradients). An example with no labelled token is in none."""
        pending = {at: len(example.ids) for at, example in enumerate(examples) if example.labelled}
        if pending and self.context and (longest := max(pending.values())) > self.context:
            name = names[max(pending, key=pending.__getitem__)]
            raise CapprovError(f"{name} needs {longest} tokens, and the model reads {self.context}")
        for at in pending:
            require_known_tokens(self.model, examples[at].ids, names[at])
        batch, gradients = list[int](), torch.empty(0)

        def take_batch(budget: int) -> None:
            nonlocal batch, gradients
            # More padding than a quarter costs more than a new batch.
            batch = next(batches_by_length(pending, budget, padded=self.loop.pads, most_stretch=1.25))
            try:
                with matmul_precision(self.precision), any_length_attention():
                    gradients = self.loop([examples[at] for at in batch])
            except torch.OutOfMemoryError:
                if len(batch) > 1:
                    raise
                raise CapprovError(
                    f"out of GPU memory on {names[batch[0]]} alone ({pending[batch[0]]} tokens). "
                    "Lower attribution.max_tokens, or use attribution.precision: bf16."
                ) from None

        while pending:
            self.batch_tokens = shrinking(take_batch, self.batch_tokens)
            finite = torch.linalg.vector_norm(gradients, dim=tuple(range(1, gradients.ndim))).isfinite()
            if not finite.all():
                raise CapprovError(
                    f"the gradient of {names[batch[int(finite.int().argmin())]]} is not finite. "
                    "Check the model's weights, or use attribution.precision: fp32."
                )
            pending = {at: pending[at] for at in sorted(pending.keys() - batch)}
            yield batch, gradients
