"""A model with a LoRA adapter, seen as a loss over one flat vector of weights."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from capprov.messages import CapprovError, suggest
from capprov.models.adapters import import_bitsandbytes_offline
from capprov.models.batching import batches_by_length
from capprov.models.fusion import Fuse, fuser
from capprov.models.layout import Layout
from capprov.models.loss import head_loss
from capprov.models.memory import bytes_per_token, tokens_that_fit
from capprov.models.own_forward import can_pack, labelled_outputs, quickened
from capprov.models.parts import require_known_tokens, text_linears
from capprov.models.tokens import Example

if TYPE_CHECKING:
    from capprov.study.unlearning import TrainerSettings

_ACTIVATIONS = 2.2
"""A pass's activations, as a multiple of the linear layers' inputs and outputs."""


class _DocumentDropout(nn.Module):
    """Dropout whose mask depends on the document's own seed, so not on how a batch is split into passes."""

    def __init__(self, share: float, layer: int, documents: list[tuple[int, int]], fuse: Fuse) -> None:
        """The owner keeps the seed and length of each document of the pass in `documents`. Empty turns dropout off."""
        super().__init__()
        self.share, self.layer, self.documents, self.fuse = share, layer, documents, fuse

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not self.documents or not self.share:
            return inputs
        noise = torch.ones(inputs.shape, device=inputs.device)
        rows, generator = noise.flatten(0, -2), torch.Generator(inputs.device)
        lengths = [length for _, length in self.documents]
        parts = rows.split(lengths) if len(rows) == sum(lengths) else rows.chunk(len(lengths))  # packed or padded
        for part, (seed, length) in zip(parts, self.documents, strict=True):
            part[:length].uniform_(generator=generator.manual_seed(seed + self.layer))
        return self.fuse(_dropped)(inputs.flatten(0, -2), rows, self.share).view_as(inputs)


def _dropped(inputs: torch.Tensor, noise: torch.Tensor, share: float) -> torch.Tensor:
    return inputs * (noise >= share) / (1 - share)


def _layers_to_adapt(model: Any, wanted: Sequence[str]) -> dict[str, nn.Module]:
    of_text = {*text_linears(model).values(), model.get_output_embeddings()}
    linear = {name: module for name, module in model.named_modules() if module in of_text}
    known = sorted({name.rpartition(".")[2] for name in linear})
    for ending in wanted:
        if not any(f".{name}".endswith(f".{ending}") for name in linear):
            raise CapprovError(
                f"unlearning.trainer.lora_modules: the model has no linear layer {ending!r}. {suggest(ending, known)}"
            )
    if wanted:
        return {name: layer for name, layer in linear.items() if f".{name}".endswith(tuple(f".{w}" for w in wanted))}
    parents = {name: type(model.get_submodule(name.rpartition(".")[0])).__name__ for name in linear}
    attention = {
        name: layer for name, layer in linear.items() if "Attention" in parents[name] or "MLA" in parents[name]
    }
    # What mixes tokens in Mamba, whose out_proj peft refuses, in xLSTM and in Moshi.
    others = (".in_proj", ".q", ".k", ".v", "_proj.linear")
    if chosen := attention or {name: layer for name, layer in linear.items() if name.endswith(others)}:
        return chosen
    raise CapprovError(
        f"the model has no attention layers that are known by name. Set unlearning.trainer.lora_modules from: "
        f"{', '.join(known)}"
    )


def _may_recompute(model: Any, wanted: bool | None) -> bool:
    has_blocks = any(isinstance(module, GradientCheckpointingLayer) for module in model.modules())
    if wanted and not has_blocks:
        raise CapprovError(
            f"unlearning.trainer.gradient_checkpointing: {type(model).__name__} does not support it. Set it to false."
        )
    return has_blocks and wanted is not False


def require_adaptable(model: Any, settings: TrainerSettings) -> None:
    """Refuses what `AdaptedModel` would. The model needs no weights."""
    _layers_to_adapt(model, settings.lora_modules)
    _may_recompute(model, settings.gradient_checkpointing)


class AdaptedModel:
    """Adds a LoRA adapter to `model`, in place, and gives the loss and gradient of batches under it."""

    def __init__(self, model: Any, settings: TrainerSettings, seed: int) -> None:
        layers = _layers_to_adapt(model, settings.lora_modules)
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
            lora_dropout=settings.lora_dropout,
            target_modules=sorted(layers),
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        )
        import_bitsandbytes_offline()
        torch.manual_seed(seed)
        self.model = get_peft_model(model, config)
        self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._base, self._packs, self._fuse = model, can_pack(model), fuser(model)
        self._in_pass: list[tuple[int, int]] = []
        for at, layer in enumerate([module for module in self.model.modules() if isinstance(module, LoraLayer)]):
            layer.lora_dropout["default"] = _DocumentDropout(settings.lora_dropout, at, self._in_pass, self._fuse)
        self.model.eval()  # for good: the adapter's dropout is the only one that training uses
        self._may_recompute = _may_recompute(model, settings.gradient_checkpointing)
        self._batch_tokens, self._recomputes = settings.batch_tokens, bool(settings.gradient_checkpointing)
        if not self._recomputes:
            token_bytes = bytes_per_token(model, _ACTIVATIONS, logits=not self._packs)
            self._batch_tokens = tokens_that_fit(model.device, token_bytes, settings.batch_tokens)

    @property
    def weights(self) -> torch.Tensor:
        return parameters_to_vector(self._parameters).detach()

    @weights.setter
    def weights(self, vector: torch.Tensor) -> None:
        parts = vector.split([parameter.numel() for parameter in self._parameters])
        with torch.no_grad():
            for parameter, part in zip(self._parameters, parts, strict=True):
                parameter.copy_(part.view_as(parameter))

    @torch.no_grad()
    def loss(self, documents: Sequence[Example]) -> float:
        """The mean over all tokens that carry loss, without dropout."""
        return self._mean(documents, None, torch.zeros((), dtype=torch.float64, device=self._base.device)).item()

    def gradient(self, documents: Sequence[Example], dropout: Random) -> torch.Tensor:
        """The gradient of the batch's mean loss, with dropout on."""
        return self._mean(documents, [dropout.getrandbits(31) for _ in documents], torch.zeros_like(self.weights))

    def save(self, folder: Path, base_model: str, revision: str | None) -> None:
        """Writes the adapter in peft's own format."""
        config = self.model.peft_config["default"]
        config.base_model_name_or_path, config.revision = base_model, revision
        config.target_modules = sorted(config.target_modules)  # a set is written in another order each time
        self.model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an unfilled model card

    def _mean(self, documents: Sequence[Example], seeds: list[int] | None, total: torch.Tensor) -> torch.Tensor:
        """Adds up passes. At most half of one is padding, and one that runs out of memory is tried again with less."""
        for document in documents:
            require_known_tokens(self._base, document.ids, "a document of the forget or retain set")
        waiting = {at: len(document.ids) for at, document in enumerate(documents) if document.labelled}
        while waiting:
            rows = next(batches_by_length(waiting, self._batch_tokens, padded=not self._packs, most_stretch=2))
            try:
                total += self._pass([documents[at] for at in rows], seeds and [seeds[at] for at in rows])
                waiting = {at: length for at, length in waiting.items() if at not in rows}
                continue
            except torch.OutOfMemoryError:
                if len(rows) > 1:
                    self._batch_tokens = sum(waiting[at] for at in rows) // 2
                elif self._may_recompute and not self._recomputes:
                    self._recomputes = True
                else:
                    raise
            gc.collect()  # out here, since the traceback held the activations
        return total / sum(document.labelled for document in documents)

    def _pass(self, documents: Sequence[Example], seeds: list[int] | None) -> torch.Tensor:
        """The summed loss, or with `seeds` its gradient."""
        model = self._base
        layout = Layout(documents, model.device, self._packs)
        self._in_pass += [(seed, len(one.ids) - 1) for seed, one in zip(seeds or (), documents, strict=False)]
        try:
            with quickened(model, layout, self._fuse, self._recomputes):
                end, d_end = labelled_outputs(model, layout), None
                if self._packs:
                    matrices = [model.get_output_embeddings().weight] if seeds else []
                    losses, gradients = head_loss(model, end.detach(), layout.targets, matrices, self._fuse)
                    d_end = gradients[0].to(end.dtype) if seeds else None
                else:
                    losses = end = cross_entropy(end.float(), layout.targets, reduction="sum")
                if not seeds:
                    return losses.sum()
                parts = torch.autograd.grad(end, self._parameters, d_end, materialize_grads=True)
                return torch.cat([part.reshape(-1) for part in parts])
        finally:
            self._in_pass.clear()
