"""A model with a LoRA adapter, seen as a loss over one flat vector of weights."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from random import Random
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from capprov.messages import CapprovError, suggest
from capprov.models.batching import batches_by_length
from capprov.study.unlearning import TrainerSettings

Tokens = list[int]
_PADDING = -100


class _DocumentDropout(nn.Module):
    """Dropout whose mask depends on the document's own seed, so not on how a batch is split into passes."""

    def __init__(self, share: float, layer: int) -> None:
        super().__init__()
        self.share, self.layer = share, layer
        self.documents: Sequence[tuple[int, int]] = ()  # the seed and length of each row; none turns it off

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not self.documents or not self.share:
            return inputs
        width = inputs.shape[-1]
        noise = torch.ones(inputs.shape, device=inputs.device)
        rows = noise.view(len(self.documents), -1, width)
        generator = torch.Generator(inputs.device)
        for row, (seed, length) in zip(rows, self.documents, strict=True):
            row[:length].uniform_(generator=generator.manual_seed(seed + self.layer))
        return inputs * (noise >= self.share) / (1 - self.share)


def _layers_to_adapt(model: Any, wanted: Sequence[str]) -> dict[str, nn.Module]:
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    known = sorted({name.rpartition(".")[2] for name in linear})
    for ending in wanted:
        if not any(f".{name}".endswith(f".{ending}") for name in linear):
            raise CapprovError(
                f"unlearning.trainer.lora_modules: the model has no linear layer {ending!r}. {suggest(ending, known)}"
            )
    if wanted:
        return {name: layer for name, layer in linear.items() if f".{name}".endswith(tuple(f".{w}" for w in wanted))}
    attention = {
        name: layer
        for name, layer in linear.items()
        if "Attention" in type(model.get_submodule(name.rpartition(".")[0])).__name__
    }
    if not attention:
        raise CapprovError(
            f"the model has no attention layers that are known by name. Set unlearning.trainer.lora_modules from: "
            f"{', '.join(known)}"
        )
    return attention


def _blocks_to_recompute(model: Any, wanted: bool | None) -> Sequence[nn.Module]:
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if wanted and not blocks:
        raise CapprovError(
            f"unlearning.trainer.gradient_checkpointing: {type(model).__name__} does not support it. Set it to false."
        )
    return blocks if wanted or (wanted is None and model.device.type == "cuda") else []


def require_adaptable(model: Any, settings: TrainerSettings) -> None:
    """Refuses what `AdaptedModel` would. The model needs no weights."""
    _layers_to_adapt(model, settings.lora_modules)
    _blocks_to_recompute(model, settings.gradient_checkpointing)


def _recomputed(forward: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(partial(forward, **options), *inputs, use_reentrant=False)


def _import_bitsandbytes_offline() -> None:
    """peft imports it if it is installed. On CPUs with bf16 it would then ask the Hub for a kernel, which we never
    use, and complain when it got none."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # makes importing it fail
    try:
        with suppress(ImportError):
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


class AdaptedModel:
    """Changes `model` in place."""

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
        _import_bitsandbytes_offline()
        torch.manual_seed(seed)
        self.model = get_peft_model(model, config)
        self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._batch_tokens = settings.batch_tokens
        self._dropouts: list[_DocumentDropout] = []
        for layer in [module for module in self.model.modules() if isinstance(module, LoraLayer)]:
            self._dropouts.append(_DocumentDropout(settings.lora_dropout, len(self._dropouts)))
            layer.lora_dropout["default"] = self._dropouts[-1]
        self.model.eval()  # for good: the adapter's dropout is the only one that training uses
        # transformers' own switch needs blocks to be in training mode, which turns on OPT's and Falcon's dropout.
        for block in _blocks_to_recompute(model, settings.gradient_checkpointing):
            block.forward = partial(_recomputed, block.forward)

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
    def loss(self, documents: Sequence[Tokens]) -> float:
        """The mean over all predicted tokens, without dropout."""
        total = sum(self._summed_loss([documents[i] for i in rows]).item() for rows in self._passes(documents))
        return total / _predicted(documents)

    def gradient(self, documents: Sequence[Tokens], dropout: Random) -> torch.Tensor:
        """Of that mean, with dropout."""
        seeds = [dropout.getrandbits(31) for _ in documents]
        total = torch.zeros_like(self.weights)
        try:
            for rows in self._passes(documents):
                self._set_dropout([(seeds[i], len(documents[i]) - 1) for i in rows])
                loss = self._summed_loss([documents[i] for i in rows]) / _predicted(documents)
                parts = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
                total += torch.cat([part.reshape(-1) for part in parts])
        finally:
            self._set_dropout([])
        return total

    def save(self, folder: Path, base_model: str, revision: str | None) -> None:
        """In peft's own format."""
        config = self.model.peft_config["default"]
        config.base_model_name_or_path, config.revision = base_model, revision
        config.target_modules = sorted(config.target_modules)  # a set is written in another order each time
        self.model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an unfilled model card

    def _set_dropout(self, documents: Sequence[tuple[int, int]]) -> None:
        for dropout in self._dropouts:
            dropout.documents = documents

    def _passes(self, documents: Sequence[Tokens]) -> Iterator[list[int]]:
        """Positions of the documents that go through the model together. At most half of a pass is padding."""
        return batches_by_length(dict(enumerate(map(len, documents))), self._batch_tokens, most_stretch=2)

    def _summed_loss(self, documents: Sequence[Tokens]) -> torch.Tensor:
        ids = pad_sequence([torch.tensor(ids) for ids in documents], batch_first=True, padding_value=_PADDING)
        ids = ids.to(self.model.device)
        # Padding is on the right, where causal attention never looks, so it needs no mask.
        logits = self.model(input_ids=ids[:, :-1].clamp(min=0), use_cache=False).logits
        return cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten(), ignore_index=_PADDING, reduction="sum")


def _predicted(documents: Sequence[Tokens]) -> int:
    return sum(len(ids) - 1 for ids in documents)
