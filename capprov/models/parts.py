"""The part of a model that reads text, and what it can read."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from capprov.messages import CapprovError
from capprov.models.loading import context_of


def text_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """The body's modules by name, less any towers for images or sound and what joins them to it."""
    body, config = model.base_model, model.config
    text = body.get_decoder() if config.get_text_config() is not config else body
    if config.model_type == "fuyu":  # stores hold its one layer for images, with zeros
        text = body
    wanted = set(text.modules())
    for tower in text.modules():
        if tower is not text and any(word in type(tower).__name__ for word in ("Vision", "Image", "Audio")):
            wanted -= set(tower.modules())
    return ((name, module) for name, module in body.named_modules() if module in wanted)


def text_linears(model: Any) -> dict[str, Any]:
    """Those that the model calls as linear layers. Mamba and LongCat use the weights of one without calling it."""
    head = model.get_output_embeddings()
    return {
        name: layer
        for name, layer in text_modules(model)
        if isinstance(layer, nn.Linear | Conv1D)
        and layer is not head
        and not type(layer).__name__.endswith(("Router", "GroupedLinear"))
        and not name.endswith((".dt_proj", ".router.classifier"))
    }


def context_length(model: Any) -> int | None:
    return context_of(model.config)


def known_tokens(model: Any) -> int:
    return min(len(model.get_input_embeddings().weight), len(model.get_output_embeddings().weight))


def require_known_tokens(model: Any, ids: Sequence[int], name: str) -> None:
    """A tokenizer may hold tokens, such as one for images, that the model has no row for."""
    if max(ids, default=0) >= (rows := known_tokens(model)):
        raise CapprovError(
            f"{name} holds token {max(ids)}, and the model knows only tokens 0 to {rows - 1}. Remove that token from "
            "the text, or use the tokenizer that the model was trained with."
        )
