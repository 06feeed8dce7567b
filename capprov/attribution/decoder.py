"""The fast loop's forward pass, written out for decoders of the Llama and OLMo families.

All that lies between two matrix products is one step, which computes in fp32, rounds once, and can be compiled into
one kernel. The residual stream stays in fp32. In bf16 that keeps gradients far closer to fp32's than the model's own
code does.
"""

from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from capprov.models.attention import attend
from capprov.models.fusion import Fuse
from capprov.models.layout import Layout
from capprov.models.own_forward import can_pack

_NORM_FIRST = {"llama", "mistral", "qwen2", "qwen3"}
_NORM_AFTER = {"olmo2", "olmo3"}


def has_fast_loop(model: Any) -> bool:
    config = model.config
    return can_pack(model) and config.model_type in _NORM_FIRST | _NORM_AFTER and config.hidden_act == "silu"


def _norm(inputs: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """The RMS norm over each stretch of the weight's width, in fp32. Without a weight there is no norm."""
    if weight is None:
        return inputs.float()
    rows = inputs.float().unflatten(-1, (-1, len(weight)))
    return F.rms_norm(rows, weight.shape, weight.float(), epsilon).flatten(-2)


def _rejoin(
    stream: Tensor, out: Tensor, after: Tensor | None, before: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Adds one block's output to the stream. Gives the stream, and the next block's input."""
    stream = stream + _norm(out, after, epsilon)
    return stream, _norm(stream, before, epsilon).to(out.dtype)


def _turn(
    q: Tensor, k: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, cos: Tensor, sin: Tensor, epsilon: float
) -> list[Tensor]:
    """Applies their norms and the rotary embedding to queries and keys. The angles are [tokens, 1, dim / 2]."""
    turned = []
    for heads, weight in ((q, q_norm), (k, k_norm)):
        first, second = _norm(heads, weight, epsilon).unflatten(1, (-1, 2, cos.shape[2])).unbind(2)
        halves = first * cos - second * sin, second * cos + first * sin
        turned.append(torch.cat([half.to(q.dtype) for half in halves], 2))
    return turned


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def decoder_outputs(model: Any, layout: Layout, fuse: Fuse, recompute: bool) -> Tensor:
    """What enters the head for each labelled token. It calls the model's linear layers, so hooks on them work.

    With `recompute`, each block's activations are dropped, and computed again on the way back.
    """
    body, config, epsilon = model.base_model, model.config, model.config.rms_norm_eps

    @cache
    def angles(*kind: str) -> list[Tensor]:
        found = body.rotary_emb(layout.weights, layout.positions[None], *kind)  # the weights only make it use fp32
        return [part[0, :, None].chunk(2, -1)[0].contiguous() for part in found]

    def attention(module: Any, inputs: Tensor) -> Tensor:
        window = config.sliding_window if config.model_type == "mistral" else getattr(module, "sliding_window", None)
        cos, sin = angles(module.attention_type) if config.model_type == "olmo3" else angles()
        norms = (module.q_norm.weight, module.k_norm.weight) if hasattr(module, "q_norm") else (None, None)
        q, k = fuse(_turn)(module.q_proj(inputs), module.k_proj(inputs), *norms, cos, sin, epsilon)
        return module.o_proj(attend(q, k, module.v_proj(inputs).view_as(k), layout, module.scaling, window).flatten(1))

    def mlp(module: Any, inputs: Tensor) -> Tensor:
        return module.down_proj(fuse(_gated)(module.gate_proj(inputs), module.up_proj(inputs)))

    blocks: list[Any] = []  # each attention and MLP, with the norms of its input and of its output
    for layer in body.layers:
        middle = layer.post_attention_layernorm.weight
        if config.model_type in _NORM_FIRST:
            norms = (layer.input_layernorm.weight, None), (middle, None)
        else:
            norms = (None, middle), (None, layer.post_feedforward_layernorm.weight)
        blocks += [(partial(attention, layer.self_attn), *norms[0]), (partial(mlp, layer.mlp), *norms[1])]
    stream = body.embed_tokens(layout.ids[0]).float()
    inputs = _norm(stream, blocks[0][1], epsilon).to(model.dtype)
    # After the last block, the first one's kind of norm stands in, so that no further kernel is compiled.
    for (block, _, after), (_, before, _) in pairwise([*blocks, blocks[0]]):
        out = checkpoint(block, inputs, use_reentrant=False, preserve_rng_state=False) if recompute else block(inputs)
        stream, inputs = fuse(_rejoin)(stream, out, after, before, epsilon)
    return _norm(stream.index_select(0, layout.rows), body.norm.weight, epsilon).to(model.dtype)
