"""A frozen model's own forward pass, with our products, fused norms and, for the families that allow it, no padding."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from capprov.models.attention import attend
from capprov.models.fusion import Fuse, unfused
from capprov.models.layout import Layout
from capprov.models.products import keep_freed_memory, outruns_torch, product, widens
from capprov.models.rotary import depends_on_length, own_rotations

PACKED_FAMILIES = frozenset(
    {"olmo", "olmo2", "olmo3", "llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma", "gemma2", "gemma3_text",
     "gpt_neox", "gpt2", "phi3", "olmoe", "mixtral", "qwen3_moe"}
)  # fmt: skip
"""Tested: tokens meet only in attention, which is told its window, and the logits are the head's, at most capped."""
_ATTENTION = "capprov_packed"


def can_pack(model: Any) -> bool:
    config = model.config
    return (
        type(model).__module__.startswith("transformers.models.")
        and config.model_type in PACKED_FAMILIES
        and type(model.get_output_embeddings()) is nn.Linear
        and not getattr(config, "use_bidirectional_attention", False)
        and not depends_on_length(model)
    )


def labelled_outputs(model: Any, layout: Layout) -> Tensor:
    """For each labelled token, what enters the head if the layout is packed, and otherwise the logits."""
    if layout.packed:
        body = model.base_model(
            input_ids=layout.ids, position_ids=layout.positions[None], use_cache=False, layout=layout
        )
        return body.last_hidden_state[0].index_select(0, layout.rows)
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(0, 1)[layout.rows][None]):
        return model(input_ids=layout.ids, use_cache=False).logits[0]


@contextmanager
def quickened(model: Any, layout: Layout, fuse: Fuse, recompute: bool = False) -> Iterator[None]:
    """For `labelled_outputs` and its backward pass. Hooks still see every layer, and the model is left as it was.

    With `recompute`, each block's activations are dropped, and computed again on the way back.
    """
    forwards: dict[nn.Module, Any] = {}
    on_cpu = model.device.type == "cpu"
    own_products = on_cpu and (outruns_torch() or widens(model.get_input_embeddings().weight))
    for module in model.modules():
        kind = type(module)
        if "forward" in vars(module):
            continue
        if recompute and isinstance(module, GradientCheckpointingLayer):
            # transformers' own switch needs blocks to be in training mode, which turns on OPT's and Falcon's dropout.
            forwards[module] = partial(_recomputed, module.forward)
        elif kind in (nn.Linear, Conv1D) and own_products and not module.weight.requires_grad:
            forwards[module] = partial(_linear, module)
        elif layout.packed and fuse is not unfused and kind.__name__.endswith(("RMSNorm", "NewGELUActivation")):
            forwards[module] = partial(_by_rows, fuse(kind.forward), module)
    if on_cpu:
        keep_freed_memory()
    with ExitStack() as undo, replaced_forwards(forwards), own_rotations(model, layout.lengths):
        if layout.packed:
            undo.callback(setattr, model.config, "_attn_implementation", model.config._attn_implementation)
            model.config._attn_implementation = _ATTENTION
        yield


@contextmanager
def replaced_forwards(forwards: dict[nn.Module, Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for module, forward in forwards.items():
            own = vars(module).get("forward")  # Bergson's engine leaves one on experts
            undo.callback(setattr, module, "forward", own) if own else undo.callback(delattr, module, "forward")
            module.forward = forward
        yield


def _recomputed(forward: Any, /, *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(partial(forward, **options), *inputs, use_reentrant=False, preserve_rng_state=False)


def _by_rows(forward: Any, module: nn.Module, inputs: Tensor) -> Tensor:
    return forward(module, inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    return _Product.apply(inputs, layer.weight if isinstance(layer, Conv1D) else layer.weight.T, layer.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.matrix = matrix
        return _times(inputs, matrix, bias)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor, None, None]:
        return _times(d_outputs[0], ctx.matrix.T), None, None


def _times(inputs: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    out = product(inputs.reshape(-1, len(matrix)), matrix, bias)
    return torch.ops.aten._unsafe_view(out, (*inputs.shape[:-1], out.shape[1]))  # a model may change it in place


def _packed_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> tuple[Tensor, None]:
    """transformers gives [1, heads, tokens, dim], and takes [1, tokens, heads, dim]."""
    settings = (options["layout"], options["scaling"], options.get("sliding_window"), options.get("softcap"))
    q, k, v = (side.squeeze(0).transpose(0, 1) for side in (q, k, v))
    return attend(q, k, v, *settings)[None], None


AttentionInterface.register(_ATTENTION, _packed_attention)
