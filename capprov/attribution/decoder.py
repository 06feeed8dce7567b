"""The fast loop: a written-out forward and backward pass for decoders of the Llama and OLMo families.

Examples are packed end to end with no padding. There is no autograd graph and no weight gradient, and each step
returns a closure that holds only what its backward pass needs. The residual stream is fp32 at every precision.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capprov.attribution.attention import attend
from capprov.attribution.loss import Targets, logit_gradient_times
from capprov.attribution.products import add_product, product
from capprov.attribution.projections import Projections
from capprov.models.tokens import Example

Backward = Callable[[Tensor], Tensor]
_NORM_FIRST = {"llama", "mistral", "qwen2", "qwen3"}
_NORM_AFTER = {"olmo2", "olmo3"}


class DecoderLoop:
    pads = False

    def __init__(self, model: Any, projections: Projections) -> None:
        self.model, self.projections = model, projections
        self.joined: dict[tuple[nn.Linear, ...], Tensor] = {}
        self.slots = {module.layer(model): slot for slot, module in enumerate(projections.modules)}

    @staticmethod
    def supports(model: Any) -> bool:
        config = model.config
        if not type(model).__module__.startswith("transformers.models."):
            return False
        if config.model_type not in _NORM_FIRST | _NORM_AFTER or config.hidden_act != "silu":
            return False
        # These rotary types depend on the longest sequence in the batch.
        return not any(kind in str(config.rope_parameters) for kind in ("dynamic", "longrope"))

    @torch.no_grad()
    def __call__(self, batch: Sequence[Example]) -> Tensor:
        return _PackedBatch(self, batch).gradients()


class _PackedBatch:
    """One batch on its way through the model and back."""

    def __init__(self, loop: DecoderLoop, batch: Sequence[Example]) -> None:
        self.model, self.projections, self.slots, self.joined = loop.model, loop.projections, loop.slots, loop.joined
        self.dtype, device = loop.model.dtype, loop.model.device
        lengths = [len(example.ids) - 1 for example in batch]  # the last token is only a target
        starts = [0, *accumulate(lengths)]
        self.ids = torch.tensor([token for example in batch for token in example.ids[:-1]], device=device)
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        self.targets = Targets.of(batch, starts[:-1], device)
        self.runs = [(len(list(run)), length) for length, run in groupby(lengths)]  # neighbours of equal length
        shape = (len(self.slots), starts[-1], self.projections.count * self.projections.dim)
        self.left = torch.empty(shape, dtype=self.dtype, device=device)
        self.right = torch.empty_like(self.left)
        self.rotations: dict[tuple[str, ...], tuple[Tensor, Tensor]] = {}

    def gradients(self) -> Tensor:
        body = self.model.base_model
        stream = body.embed_tokens(self.ids).float()
        steps = []
        for layer in body.layers:
            steps.append(self._attention(layer, stream))
            steps.append(self._mlp(layer, stream))
        d_stream = self._head(stream)
        while steps:
            steps.pop()(d_stream, bool(steps))  # nothing lies before the first step, so it passes no gradient on
        pairs = zip(self._split(self.left, 1), self._split(self.right, 1), strict=True)
        products = [self.projections.contract(left, right) for left, right in pairs]
        return torch.cat(products, dim=1).permute(1, 2, 0, 3)  # [examples, projections, modules, dim * dim]

    def _split(self, tensor: Tensor, axis: int = 0) -> list[Tensor]:
        """Views of each run, with the token axis unfolded into [examples, length]."""
        parts = tensor.split([count * length for count, length in self.runs], dim=axis)
        return [part.unflatten(axis, run) for part, run in zip(parts, self.runs, strict=True)]

    def _linear(self, layers: tuple[nn.Linear, ...], inputs: Tensor) -> list[Tensor]:
        """The outputs of layers that share one input."""
        self._record_input(layers, inputs)
        return [product(inputs, layer.weight.T, layer.bias) for layer in layers]

    def _add_linear(self, stream: Tensor, layer: nn.Linear, inputs: Tensor, norm: Any) -> Backward:
        """Adds a layer's output to the stream, by way of a norm if there is one."""
        if norm is None and layer.bias is None and inputs.dtype == stream.dtype:
            self._record_input((layer,), inputs)
            add_product(stream, inputs, layer.weight.T)
            return lambda d_out: d_out
        out, backward = self._norm(norm, *self._linear((layer,), inputs))
        stream += out
        return backward

    def _record_input(self, layers: tuple[nn.Linear, ...], inputs: Tensor) -> None:
        """A thin product costs little more than reading its input, so the layers share one."""
        if not (slots := [self.slots[layer] for layer in layers if layer in self.slots]):
            return
        if layers not in self.joined:
            self.joined[layers] = torch.cat([self.projections.right[slot] for slot in slots], dim=1)
        for slot, part in zip(slots, product(inputs, self.joined[layers]).chunk(len(slots), dim=1), strict=True):
            self.right[slot] = part

    def _record(self, layer: nn.Linear, d_out: Tensor) -> None:
        if (slot := self.slots.get(layer)) is not None:
            self.left[slot] = product(d_out, self.projections.left[slot])

    def _linear_back(self, layers: Sequence[nn.Linear], d_outs: Sequence[Tensor]) -> Tensor:
        """The gradient of the one input that these layers share."""
        d_inputs = None
        for layer, d_out in zip(layers, d_outs, strict=True):
            self._record(layer, d_out)
            d_inputs = product(d_out, layer.weight) if d_inputs is None else add_product(d_inputs, d_out, layer.weight)
        assert d_inputs is not None
        return d_inputs

    def _norm(self, norm: Any, inputs: Tensor) -> tuple[Tensor, Backward]:
        """RMS normalisation over the norm's width, or a copy if there is no norm. Its backward pass is in fp32."""
        if norm is None:
            return inputs.to(self.dtype), lambda d_out: d_out
        shape, width = inputs.shape, len(norm.weight)
        rows = inputs.reshape(-1, width).float()
        scale = torch.linalg.vector_norm(rows, dim=1, keepdim=True).square_().div_(width)
        scale = scale.add_(norm.variance_epsilon).rsqrt_()
        unit = rows * scale

        def backward(d_out: Tensor) -> Tensor:
            d_unit = d_out.reshape(-1, width).float() * norm.weight
            along = torch.linalg.vecdot(d_unit, unit).unsqueeze_(1)
            return d_unit.addcmul_(unit, along, value=-1 / width).mul_(scale).view(shape)

        return (unit * norm.weight).to(self.dtype).view(shape), backward

    def _rotate(self, attention: Any, heads: Tensor, sign: int) -> Tensor:
        """The rotary embedding of [tokens, heads, dim], or with sign -1 its transpose."""
        kind = (attention.attention_type,) if self.model.config.model_type == "olmo3" else ()
        if kind not in self.rotations:
            angles = self.model.base_model.rotary_emb(heads, self.positions[None], *kind)
            cos, sin = (part[0, :, None].to(self.dtype) for part in angles)
            self.rotations[kind] = cos, sin.chunk(2, -1)[0]
        cos, sin = self.rotations[kind]
        out = heads * cos
        (first, second), (out_first, out_second) = heads.chunk(2, -1), out.chunk(2, -1)
        out_first.addcmul_(second, sin, value=-sign)
        out_second.addcmul_(first, sin, value=sign)
        return out

    def _attention(self, layer: Any, stream: Tensor) -> Callable[[Tensor, bool], None]:
        attention, config = layer.self_attn, self.model.config
        norm_first = config.model_type in _NORM_FIRST
        entries = (attention.q_proj, attention.k_proj, attention.v_proj)
        window = config.sliding_window if config.model_type == "mistral" else getattr(attention, "sliding_window", None)
        by_head = (len(stream), -1, attention.head_dim)

        inputs, back_inputs = self._norm(layer.input_layernorm if norm_first else None, stream)
        q, k, v = self._linear(entries, inputs)
        q, back_q = self._norm(getattr(attention, "q_norm", None), q)
        k, back_k = self._norm(getattr(attention, "k_norm", None), k)
        q, k = (self._rotate(attention, heads.view(by_head), 1) for heads in (q, k))
        runs = zip(self._split(q), self._split(k), self._split(v.view(by_head)), strict=True)
        outs, back_runs = zip(*(attend(*run, attention.scaling, window) for run in runs), strict=True)
        norm = None if norm_first else layer.post_attention_layernorm
        back_out = self._add_linear(stream, attention.o_proj, _join(outs).flatten(1), norm)

        def backward(d_stream: Tensor, pass_on: bool) -> None:
            d_out = self._linear_back([attention.o_proj], [back_out(d_stream).to(self.dtype)])
            d_runs = [back(d) for back, d in zip(back_runs, self._split(d_out.view(by_head)), strict=True)]
            d_q, d_k, d_v = (_join(parts) for parts in zip(*d_runs, strict=True))
            d_q = back_q(self._rotate(attention, d_q, -1).flatten(1)).to(self.dtype)
            d_k = back_k(self._rotate(attention, d_k, -1).flatten(1)).to(self.dtype)
            d_entries = (d_q, d_k, d_v.flatten(1))
            if pass_on:
                d_stream += back_inputs(self._linear_back(entries, d_entries))
            else:
                for entry, d_entry in zip(entries, d_entries, strict=True):
                    self._record(entry, d_entry)

        return backward

    def _mlp(self, layer: Any, stream: Tensor) -> Callable[[Tensor, bool], None]:
        mlp, norm_first = layer.mlp, self.model.config.model_type in _NORM_FIRST
        inputs, back_inputs = self._norm(layer.post_attention_layernorm if norm_first else None, stream)
        gate, up = self._linear((mlp.gate_proj, mlp.up_proj), inputs)
        norm = None if norm_first else layer.post_feedforward_layernorm
        back_out = self._add_linear(stream, mlp.down_proj, F.silu(gate).mul_(up), norm)

        def backward(d_stream: Tensor, pass_on: bool) -> None:
            d_hidden = self._linear_back([mlp.down_proj], [back_out(d_stream).to(self.dtype)])
            d_gate = torch.ops.aten.silu_backward(up.mul_(d_hidden), gate, grad_input=up)
            d_up = F.silu(gate, inplace=True).mul_(d_hidden)
            d_stream += back_inputs(self._linear_back([mlp.gate_proj, mlp.up_proj], [d_gate, d_up]))

        return backward

    def _head(self, stream: Tensor) -> Tensor:
        """The loss's gradient at the end of the stream. Only labelled tokens have logits."""
        weight, targets = self.model.lm_head.weight, self.targets
        hidden, back_hidden = self._norm(self.model.base_model.norm, stream[targets.rows])
        slot = self.slots.get(self.model.lm_head)
        matrices = [weight] if slot is None else [weight, self.projections.left[slot]]
        found = logit_gradient_times(matrices, hidden, weight, targets.ids)
        d_hidden, *left = (one.mul_(targets.weights[:, None]) for one in found)
        if slot is not None:
            self.left[slot].zero_().index_copy_(0, targets.rows, left[0].to(self.dtype))
            self.right[slot].zero_().index_copy_(0, targets.rows, product(hidden, self.projections.right[slot]))
        return torch.zeros_like(stream).index_copy_(0, targets.rows, back_hidden(d_hidden))


def _join(runs: Sequence[Tensor]) -> Tensor:
    """Undoes `_split`."""
    return runs[0].flatten(0, 1) if len(runs) == 1 else torch.cat([run.flatten(0, 1) for run in runs])
