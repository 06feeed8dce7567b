"""The fast loop: a written-out forward and backward pass for decoders of the Llama and OLMo families.

Examples are packed end to end with no padding. There is no autograd graph and no weight gradient, and each block
returns a closure that holds only what its backward pass needs. The residual stream is fp32 at every precision.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capprov.attribution.factors import Factors
from capprov.attribution.projections import Projections
from capprov.models.attention import attend
from capprov.models.fusion import fuser
from capprov.models.layout import Layout
from capprov.models.own_forward import can_pack
from capprov.models.products import add_product, product
from capprov.models.tokens import Example


# A step computes in fp32 and rounds once. A norm is an RMS norm, given by its weight, and None where there is none.
def norm(inputs: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """Over each stretch of the weight's width."""
    if weight is None:
        return inputs.float()
    rows = inputs.float().unflatten(-1, (-1, len(weight)))
    return (rows * _scale(rows, epsilon)).mul_(weight).flatten(-2)


def norm_back(d_out: Tensor, inputs: Tensor | None, weight: Tensor | None, epsilon: float) -> Tensor:
    if weight is None or inputs is None:
        return d_out.float()
    rows, d_rows = (side.float().unflatten(-1, (-1, len(weight))) for side in (inputs, d_out))
    d_unit, scale = d_rows * weight, _scale(rows, epsilon)
    along = torch.linalg.vecdot(d_unit, rows).unsqueeze(-1) * (scale.square() / len(weight))
    return d_unit.addcmul_(rows, -along).mul_(scale).flatten(-2)


def _scale(rows: Tensor, epsilon: float) -> Tensor:
    return (torch.linalg.vecdot(rows, rows).unsqueeze(-1) / rows.shape[-1] + epsilon).rsqrt()


def rejoin(
    stream: Tensor, out: Tensor, after: Tensor | None, before: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Adds one block's output to the stream. Gives the stream, and the next block's input."""
    stream = stream + norm(out, after, epsilon)
    return stream, norm(stream, before, epsilon).to(out.dtype)


def rejoin_back(
    d_stream: Tensor,
    d_inputs: Tensor,
    stream: Tensor | None,
    out: Tensor | None,
    after: Tensor | None,
    before: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    d_stream = d_stream + norm_back(d_inputs, stream, before, epsilon)
    return d_stream, norm_back(d_stream, out, after, epsilon).to(d_inputs.dtype)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    """[tokens, heads * dim], by angles of [tokens, dim / 2]."""
    first, second = heads.unflatten(1, (-1, 2, cos.shape[1])).unbind(2)
    cos, sin = cos[:, None], sin[:, None]
    halves = (first * cos).addcmul_(second, -sin), (second * cos).addcmul_(first, sin)
    return torch.stack([half.to(dtype) for half in halves], 2).flatten(1)


def turn(
    q: Tensor, k: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, cos: Tensor, sin: Tensor, epsilon: float
) -> list[Tensor]:
    """The norms and the rotary embedding of queries and keys."""
    return [_rotated(norm(heads, weight, epsilon), cos, sin, q.dtype) for heads, weight in ((q, q_norm), (k, k_norm))]


def turn_back(
    d_q: Tensor,
    d_k: Tensor,
    q: Tensor | None,
    k: Tensor | None,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    epsilon: float,
) -> list[Tensor]:
    if q_norm is None:
        return [_rotated(d_heads.float(), cos, -sin, d_q.dtype) for d_heads in (d_q, d_k)]
    return [
        norm_back(_rotated(d_heads.float(), cos, -sin, torch.float32), heads, weight, epsilon).to(d_q.dtype)
        for d_heads, heads, weight in ((d_q, q, q_norm), (d_k, k, k_norm))
    ]


def gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def gated_back(d_hidden: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(d_hidden * up, gate), F.silu(gate).mul_(d_hidden)


Backward = Callable[[Tensor], Tensor]
_NORM_FIRST = {"llama", "mistral", "qwen2", "qwen3"}
_NORM_AFTER = {"olmo2", "olmo3"}


class DecoderLoop:
    pads = False
    holds = 0.8

    def __init__(self, model: Any, projections: Projections) -> None:
        self.model, self.projections, self.fuse = model, projections, fuser(model)
        self.joined: dict[tuple[nn.Linear, ...], Tensor] = {}
        self.slots = {module.layer(model): slot for slot, module in enumerate(projections.modules)}

    @staticmethod
    def supports(model: Any) -> bool:
        config = model.config
        return can_pack(model) and config.model_type in _NORM_FIRST | _NORM_AFTER and config.hidden_act == "silu"

    def __call__(self, batch: Sequence[Example]) -> Tensor:
        return self.factors(batch).sketches()

    @torch.no_grad()
    def factors(self, batch: Sequence[Example]) -> Factors:
        return _PackedBatch(self, batch).run()


class _PackedBatch:
    """One batch on its way through the model and back."""

    def __init__(self, loop: DecoderLoop, batch: Sequence[Example]) -> None:
        self.model, self.slots, self.joined, self.fuse = loop.model, loop.slots, loop.joined, loop.fuse
        self.layout = Layout(batch, loop.model.device)
        self.factors, self.epsilon = Factors(loop.projections, self.layout), loop.model.config.rms_norm_eps
        self.rotations: dict[tuple[str, ...], list[Tensor]] = {}

    def _blocks(self) -> list[tuple[Callable[[Any, Tensor], tuple[Tensor, Backward]], Any, Any, Any]]:
        """Each attention and MLP: what runs it, its module, and the norms of its input and of its output."""
        blocks: list[Any] = []
        for layer in self.model.base_model.layers:
            middle = layer.post_attention_layernorm.weight
            if self.model.config.model_type in _NORM_FIRST:
                norms = (layer.input_layernorm.weight, None), (middle, None)
            else:
                norms = (None, middle), (None, layer.post_feedforward_layernorm.weight)
            blocks += [(self._attention, layer.self_attn, *norms[0]), (self._mlp, layer.mlp, *norms[1])]
        return blocks

    def run(self) -> Factors:
        body, layout, epsilon, dtype = self.model.base_model, self.layout, self.epsilon, self.model.dtype
        blocks, trail = self._blocks(), []
        stream = body.embed_tokens(layout.ids[0]).float()
        inputs = norm(stream, blocks[0][2], epsilon).to(dtype)
        # After the last block, the first one's kind of norm stands in, so that no further kernel is compiled.
        for (run, module, _, after), (_, _, before, _) in pairwise([*blocks, blocks[0]]):
            out, back = run(module, inputs)
            stream, inputs = self.fuse(rejoin)(stream, out, after, before, epsilon)
            trail.append((back, None if before is None else stream, None if after is None else out, after, before))
        labelled = stream[layout.rows]
        hidden = norm(labelled, body.norm.weight, epsilon).to(dtype)
        d_hidden = self.factors.through_head(self.model, hidden, self.fuse)
        d_stream = layout.spread(norm_back(d_hidden, labelled, body.norm.weight, epsilon))
        d_inputs = torch.zeros_like(inputs)
        while trail:
            back, *kept = trail.pop()
            d_stream, d_out = self.fuse(rejoin_back)(d_stream, d_inputs, *kept, epsilon)
            d_inputs = back(d_out)
        return self.factors

    def _linear(self, layers: tuple[nn.Linear, ...], inputs: Tensor) -> tuple[list[Tensor], Callable[..., Tensor]]:
        """The outputs of layers that share one input, and a function from their gradients to that input's."""
        scored = [layer for layer in layers if layer in self.slots]
        rights = dict.fromkeys(scored, inputs)
        if scored and self.factors.projections.count:
            # A thin product costs little more than reading its input, so the layers share one.
            if layers not in self.joined:
                self.joined[layers] = torch.cat([self.factors.projections.right[self.slots[one]] for one in scored], 1)
            rights = dict(zip(scored, product(inputs, self.joined[layers]).chunk(len(scored), 1), strict=True))

        def backward(*d_outs: Tensor) -> Tensor:
            for layer, d_out in zip(layers, d_outs, strict=True):
                if layer in rights:
                    self.factors.add(self.slots[layer], d_out, rights[layer])
            if layers[0] is self.model.base_model.layers[0].self_attn.q_proj:
                return d_outs[0]  # nothing before it has a gradient, so nobody reads this
            d_inputs = product(d_outs[0], layers[0].weight)
            for layer, d_out in zip(layers[1:], d_outs[1:], strict=True):
                add_product(d_inputs, d_out, layer.weight)
            return d_inputs

        return [product(inputs, layer.weight.T, layer.bias) for layer in layers], backward

    def _angles(self, attention: Any) -> list[Tensor]:
        kind = (attention.attention_type,) if self.model.config.model_type == "olmo3" else ()
        if kind not in self.rotations:
            in_fp32 = self.layout.weights  # it takes only the type and the device from this
            angles = self.model.base_model.rotary_emb(in_fp32, self.layout.positions[None], *kind)
            self.rotations[kind] = [part[0].chunk(2, -1)[0].contiguous() for part in angles]
        return self.rotations[kind]

    def _attention(self, attention: Any, inputs: Tensor) -> tuple[Tensor, Backward]:
        config, by_head = self.model.config, (len(inputs), -1, attention.head_dim)
        window = config.sliding_window if config.model_type == "mistral" else getattr(attention, "sliding_window", None)
        normed = hasattr(attention, "q_norm")
        norms = (attention.q_norm.weight, attention.k_norm.weight) if normed else (None, None)
        settings = (*norms, *self._angles(attention), self.epsilon)

        (q, k, v), back_entries = self._linear((attention.q_proj, attention.k_proj, attention.v_proj), inputs)
        kept = (q, k) if normed else (None, None)
        q, k = self.fuse(turn)(q, k, *settings)
        heads, back_heads = attend(
            q.view(by_head), k.view(by_head), v.view(by_head), self.layout, attention.scaling, window
        )
        (out,), back_out = self._linear((attention.o_proj,), heads.flatten(1))

        def backward(d_out: Tensor) -> Tensor:
            d_q, d_k, d_v = (side.flatten(1) for side in back_heads(back_out(d_out).view(by_head)))
            return back_entries(*self.fuse(turn_back)(d_q, d_k, *kept, *settings), d_v)

        return out, backward

    def _mlp(self, mlp: Any, inputs: Tensor) -> tuple[Tensor, Backward]:
        (gate, up), back_entries = self._linear((mlp.gate_proj, mlp.up_proj), inputs)
        (out,), back_out = self._linear((mlp.down_proj,), self.fuse(gated)(gate, up))
        return out, lambda d_out: back_entries(*self.fuse(gated_back)(back_out(d_out), gate, up))
