"""Merging a peft adapter into its base model's weights. Importing this imports no peft."""

from __future__ import annotations

import logging
import re
import sys
import warnings
from contextlib import suppress
from copy import deepcopy
from importlib import import_module
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from capprov.messages import CapprovError
from capprov.models.checkpoints import require_all_placed

if TYPE_CHECKING:
    from capprov.models.pins import ModelPin

_WHOLE_TABLE = re.compile(r".*\.(embed_tokens|embed_in|embed_out|wte|word_embeddings|lm_head)(\.base_layer)?\.weight")


def import_bitsandbytes_offline() -> None:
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


def fit_vocabulary(model: Any, adapter: ModelPin) -> None:
    """An adapter that was trained with added tokens holds the whole, longer embedding."""
    if path := adapter.file("adapter_model.safetensors"):
        with safe_open(path, "numpy") as file:
            rows = {file.get_slice(name).get_shape()[0] for name in list(file.keys()) if _WHOLE_TABLE.fullmatch(name)}
        if rows - {len(model.get_input_embeddings().weight)}:
            model.resize_token_embeddings(max(rows), mean_resizing=False)


def _untie_if_adapted(model: Any) -> None:
    """Or what is merged into the embedding would change the head too."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(table, "base_layer", table) for table in tables)
    if head is not None and (embedding, head) != tables and head.weight is embedding.weight:
        head.weight = deepcopy(head.weight)
        model.config.tie_word_embeddings = False


def merged(model: Any, adapter: ModelPin) -> Any:
    import_bitsandbytes_offline()
    import torch
    from peft import PeftModel

    fit_vocabulary(model, adapter)
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            adapted = PeftModel.from_pretrained(model, adapter.name, revision=adapter.commit)
        for lacking in (one for one in warned if "missing adapter keys" in str(one.message)):
            raise ValueError(lacking.message)  # peft would go on, with those layers not adapted
        listed = "".join(str(one.message).partition("unexpected adapter keys")[2] for one in warned)
        unused = re.findall(r"'(?:base_model\.model\.)?([^']+)'", listed)
        require_all_placed(model, unused, "it", "adapter_config.json")
        if adapted.active_peft_config.is_prompt_learning:
            raise ValueError("it is a learnt prompt, which changes no weights")
        _untie_if_adapted(model)
        ids = torch.arange(8, 24, device=model.device)[None]
        with torch.no_grad():
            before = model.eval()(input_ids=ids)[0]
            model = adapted.merge_and_unload(safe_merge=True)
            if model.dtype == torch.float32 and (model(input_ids=ids)[0] - before).std() > 0.02 * before.std():
                raise ValueError("the merged model's outputs differ from those with the adapter attached")
    except MemoryError:
        raise
    except Exception as error:  # each kind of adapter has errors of its own
        raise CapprovError(f"cannot merge the adapter {adapter.name}: {shorten(str(error), 400)}") from None
    vars(model).pop("peft_config", None)
    return model


def merged_in_place(model: Any) -> Any:
    """The plain model of one whose adapter peft or transformers has attached. A disabled adapter is left out."""
    from peft import PeftModel

    if any(config.is_prompt_learning for config in model.peft_config.values()):
        raise CapprovError("the model's adapter is a learnt prompt, which changes no weights")
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    _untie_if_adapted(base)

    def unwrap(parent: Any) -> None:
        for name, layer in parent.named_children():
            is_on = getattr(layer, "disable_adapters", False) is not True
            if hasattr(layer, "unload_and_optionally_merge_module") and is_on:
                setattr(parent, name, layer.unload_and_optionally_merge_module(True, True, None))
            elif hasattr(layer, "original_module"):
                setattr(parent, name, layer.original_module)
            elif hasattr(layer, "base_layer"):
                if is_on and not layer.merged:
                    layer.merge(safe_merge=True)
                setattr(parent, name, layer.get_base_layer())
            else:
                unwrap(layer)

    try:
        unwrap(base)
    except (NotImplementedError, ValueError) as error:
        raise CapprovError(f"cannot merge the model's adapter: {shorten(str(error), 400)}") from None
    return base
