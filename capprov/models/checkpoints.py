"""Checks that the weights which are loaded are all of those that the user meant. Importing this imports no torch."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from capprov.messages import CapprovError
from capprov.models.fetching import ADAPTER_FILES, MODEL_FILES, shard_names
from capprov.models.pins import ModelPin

_OTHER_PARTS = re.compile(
    r"vision|visual|image|audio|speech|projector|(^|\.)(pooler|seq_relationship|mtp\w*|v_head|value_head|score)\."
)
"""Towers for images or sound, and heads for other tasks. No text's logits depend on them."""
_CONSTANTS = re.compile(
    r"\.((attn|attention)\.bias|masked_bias|causal_mask|inv_freq|(cos|sin)_cached|position_ids|_float_tensor"
    r"|_extra_state)$"
)
"""Masks and positions that older code saved with the weights, and that the model now computes."""
_COMPARED_VALUES = 4096


def require_all_placed(model: Any, unused: Iterable[str], source: str, config_file: str) -> None:
    """Refuses the `unused` tensors of a checkpoint that belong to the text's body or its head."""
    parts = {name for module in (model, model.base_model) for name, _ in module.named_children()}
    config = model.config.get_text_config()
    first_draft = getattr(config, "num_hidden_layers", 0)
    # DeepSeek and GLM keep the layers that draft later tokens after the last one.
    drafts = [f"layers.{first_draft + at}." for at in range(getattr(config, "num_nextn_predict_layers", 0) or 0)]
    unplaced = sorted(
        name
        for name in unused
        if not parts.isdisjoint(one.split(".")[0] for one in (name, name.removeprefix(f"{model.base_model_prefix}.")))
        and not (_OTHER_PARTS.search(name) or _CONSTANTS.search(name) or any(draft in name for draft in drafts))
    )
    if unplaced:
        more = f" and {len(unplaced) - 1:,} more" * (len(unplaced) > 1)
        raise CapprovError(
            f"{source} holds the tensor {unplaced[0]}{more}, for which its {config_file} has no place, so the model "
            f"would not be the one that was trained. Use the {config_file} that was saved with these weights."
        )


def require_one_set_of_weights(pin: ModelPin) -> None:
    """Saving into a folder again can leave the earlier weights, and the loader would choose between them by name."""
    if pin.base:
        require_one_set_of_weights(pin.base)
    kinds = [ADAPTER_FILES] * pin.has_adapter + [MODEL_FILES] * (not pin.base)
    for names in kinds:
        # The Hub's own converter adds safetensors beside a .bin, which would double the download.
        present = [name for name in names if (pin.is_local or "safetensors" in name) and pin.file(name)]
        sets = {name: _files(pin, name) for name in present} if len(present) > 1 else {}
        for name in present[1:]:
            if sets[name] != sets[present[0]] and _differ(_samples(sets[present[0]]), _samples(sets[name])):
                raise CapprovError(
                    f"{pin.name} holds two different sets of weights: {present[0]} and {name}. Remove the one that "
                    "you do not mean."
                )


def _files(pin: ModelPin, name: str) -> list[Path]:
    """Empty for an index whose shards are gone."""
    path = pin.file(name)
    files = [pin.file(shard) for shard in shard_names(pin, path)] if path and path.suffix == ".json" else [path]
    return [file for file in files if file] if all(files) else []


def _samples(files: list[Path]) -> dict[str, Any]:
    """The first and last values of each tensor. The files are mapped into memory, so little else is read."""
    import torch
    from transformers.modeling_utils import load_state_dict

    try:
        return {
            name: torch.cat([tensor.flatten()[:_COMPARED_VALUES], tensor.flatten()[-_COMPARED_VALUES:]])
            for file in files
            for name, tensor in load_state_dict(str(file)).items()
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
        }
    except Exception:  # it holds no weights, as is so of a Git LFS pointer
        return {}


def _differ(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """A copy in another format or precision does not. A format may leave out tied weights."""

    def equal(one: Any, other: Any) -> bool:
        return one.to(other.dtype).equal(other) or other.to(one.dtype).equal(one)

    shared = first.keys() & second.keys()
    return bool(first and second) and not (shared and all(equal(first[name], second[name]) for name in shared))
