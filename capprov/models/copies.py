"""A copy of a caller's loaded model, in the form that a study loads its own."""

from copy import deepcopy
from typing import Any

import torch

from capprov.messages import CapprovError
from capprov.models.adapters import merged_in_place
from capprov.models.loading import reset_running_keys


def frozen_copy(model: Any, dtype: torch.dtype) -> Any:
    """In evaluation mode, with any adapter merged. Weights that need no change share the original's memory."""
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise CapprovError(f"model: give a loaded causal language model, and not a {type(model).__name__}")
    if getattr(model.config, "quantization_config", None):
        raise CapprovError("the model is quantised. Gradients need its full weights.")
    if len(devices := {str(weight.device) for weight in model.parameters()}) > 1 or devices == {"meta"}:
        raise CapprovError(f"the model's weights must be on one device, and are on {', '.join(sorted(devices))}")
    has_adapter = bool(getattr(model, "peft_config", None))
    weights = {
        id(weight): torch.nn.Parameter(weight.detach().to(dtype, copy=has_adapter), requires_grad=False)
        for weight in model.parameters()
    }
    copy = deepcopy(getattr(model, "_orig_mod", model), weights).eval()  # `torch.compile` wraps the model
    for module in copy.get_input_embeddings().modules():  # a trainer leaves a hook there for gradient checkpointing
        module._forward_hooks.clear()
    for module in copy.modules():  # it also wraps `forward` for mixed precision
        if vars(module).pop("_original_forward", None):
            vars(module).pop("forward", None)
    copy = merged_in_place(copy) if has_adapter else copy
    reset_running_keys(copy.config)
    return copy
