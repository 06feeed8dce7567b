"""Projected gradients of examples: picks the loop, makes the batches, and survives running out of memory."""

import ctypes
import gc
import platform
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from capprov.attribution.decoder import DecoderLoop
from capprov.attribution.hooked import HookedLoop
from capprov.attribution.modules import linear_modules
from capprov.attribution.projections import Projections
from capprov.attribution.stock import BergsonLoop, split_experts
from capprov.messages import CapprovError, console
from capprov.models.batching import batches_by_length
from capprov.models.loading import matmul_precision
from capprov.models.tokens import Example
from capprov.study.attribution import AttributionSettings, sketch_side

_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
"""A 7B model in fp32 keeps 7 MB of activations for a token, so 4,096 fit beside its weights in 80 GB."""


class Loop(Protocol):
    pads: bool
    """Whether every example of a batch costs as much as the longest."""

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
        self.precision, self.checkpoint_seconds = settings.precision, settings.checkpoint_seconds
        self.batch_tokens = settings.batch_tokens or _BATCH_TOKENS[self.device.type]
        if self.device.type == "cpu":
            _keep_freed_memory()
        if settings.engine == "bergson":
            split_experts(model)
        self.modules = projections.modules if projections else linear_modules(model)
        side = sketch_side(settings.projection_dim, len(self.modules))
        self.loop = loop or _choose_loop(model, settings, side, projections)
        self.context: int | None = getattr(model.config, "max_position_embeddings", None)
        self.shape = (settings.projections, len(self.modules), side**2)

    def gradients(self, examples: Sequence[Example], names: Sequence[str]) -> Iterator[tuple[list[int], Tensor]]:
        """Batches of (positions in `examples`, gradients). An example with no labelled token is in none."""
        pending = {at: len(example.ids) for at, example in enumerate(examples) if example.labelled}
        if pending and self.context and (longest := max(pending.values())) > self.context:
            name = names[max(pending, key=pending.__getitem__)]
            raise CapprovError(f"{name} needs {longest} tokens, and the model reads {self.context}")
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
            with matmul_precision(self.precision):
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


def _choose_loop(model: Any, settings: AttributionSettings, side: int, fitted: Projections | None) -> Loop:
    if settings.engine == "bergson":
        return BergsonLoop(model, settings.projections, side)
    projections = fitted or Projections.make(
        linear_modules(model), settings.projections, side, model.dtype, model.device
    )
    general = HookedLoop(model, projections)
    if not DecoderLoop.supports(model):
        return general
    # The fast loop restates the architecture, so it must first agree with the model's own code.
    # The trial avoids the ends of the vocabulary: a run of special tokens has a gradient that bf16 rounding swamps.
    middle = model.config.vocab_size // 2
    fast, trial = DecoderLoop(model, projections), [Example([middle + i % middle for i in range(16)])]
    agreement = F.cosine_similarity(fast(trial).flatten(), general(trial).flatten(), dim=0)
    if agreement >= (0.999 if model.dtype == torch.float32 else 0.9):
        return fast
    console.print(f"The fast loop does not reproduce this model (cosine {agreement:.3f}); using the general one.")
    return general


def _keep_freed_memory() -> None:
    """glibc hands a batch's activations back to the kernel, and faulting them in again slows every batch."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**25)
