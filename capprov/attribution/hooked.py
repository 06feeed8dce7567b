"""One batch's way through a model and back, with hooks on the scored layers that collect their factors."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from capprov.attribution.decoder import decoder_outputs, has_fast_loop
from capprov.attribution.factors import Factors, ProjectedFactors
from capprov.attribution.modules import HEAD, Module, linear_modules, temperature_of, watched_experts
from capprov.attribution.projections import Projections
from capprov.messages import console
from capprov.models.fusion import fused, fuser
from capprov.models.layout import Layout
from capprov.models.loading import matmul_precision
from capprov.models.loss import logit_gradient
from capprov.models.memory import bytes_per_token, tokens_that_fit
from capprov.models.own_forward import can_pack, labelled_outputs, quickened
from capprov.models.tokens import Example

Forward = Literal["fast", "packed", "padded"]
"""The pass of `decoder.py`, or the model's own code on examples that lie end to end or in a row each."""
_WHOLE_FACTORS_HOLD = 2.0
_fastest: WeakKeyDictionary[Any, Forward] = WeakKeyDictionary()


class _RowsAreNotTokens(Exception):
    """A layer's rows cannot be told apart by example, so each example needs a pass of its own."""


def fastest_forward(model: Any) -> Forward:
    """A faster pass restates part of the model, so it must first give the gradients of the model's own code."""
    if can_pack(model) and model not in _fastest:
        faster: list[Forward] = ["fast", "packed"] if has_fast_loop(model) else ["packed"]
        _fastest[model] = next((one for one in faster if _reproduces(model, one)), "padded")
    return _fastest.get(model, "padded")


@matmul_precision("fp32")
def _reproduces(model: Any, forward: Forward) -> bool:
    """It compares a corner of each layer's gradient, and each layer counts the same."""
    middle = model.config.vocab_size // 2  # a run of special tokens would have a gradient that bf16 rounding swamps
    trial = [Example([middle + i % middle for i in span]) for span in (range(16), range(16, 27))]
    dense = [module for module in linear_modules(model) if not module.is_expert]

    def corners(way: Forward) -> Tensor:
        pairs = _whole_factors(model, dense, way, trial)
        return pad_sequence([(left[..., :64].mT @ right[..., :64]).flatten() for left, right in pairs]).float()

    agreement = float(F.cosine_similarity(corners(forward), corners("padded"), dim=0, eps=1e-30).mean())
    if not (agrees := agreement >= (0.999 if model.dtype == torch.float32 else 0.9)):
        console.print(f"The {forward} loop does not reproduce this model (cosine {agreement:.3f}); using a slower one.")
    return agrees


class SketchLoop:
    """Gives a batch's sketches."""

    def __init__(self, model: Any, projections: Projections, forward: Forward | None = None) -> None:
        self.model, self.projections, self.forward = model, projections, forward or fastest_forward(model)
        self.pads, self.holds = self.forward == "padded", 1.6
        if self.forward == "fast":
            self.holds = 0.8 if fuser(model) is fused else 1.1

    def __call__(self, batch: Sequence[Example]) -> Tensor:
        with suppress(_RowsAreNotTokens):
            return self.factors(batch).sketches()
        return torch.cat([self.factors([example]).sketches() for example in batch])

    def factors(self, batch: Sequence[Example]) -> ProjectedFactors:
        found = ProjectedFactors(self.projections, Layout(batch, self.model.device, packed=not self.pads))
        _collect(self.model, found, self.forward, self.holds)
        return found


def whole_factors(model: Any, modules: list[Module]) -> Callable[[Sequence[Example]], list[tuple[Tensor, Tensor]]]:
    """A function from a batch to `Factors.by_example`. Only a padded pass holds the head's output gradients."""
    has_head = any(module.name == HEAD for module in modules)
    return partial(_whole_factors, model, modules, "padded" if has_head else fastest_forward(model))


def _whole_factors(
    model: Any, modules: list[Module], forward: Forward, batch: Sequence[Example]
) -> list[tuple[Tensor, Tensor]]:
    def joined(rows: Sequence[Tensor]) -> Tensor:
        return pad_sequence([row[0] for row in rows], batch_first=True)

    with suppress(_RowsAreNotTokens):
        found = Factors(modules, Layout(batch, model.device, packed=forward != "padded"))
        _collect(model, found, forward, _WHOLE_FACTORS_HOLD)
        return found.by_example()
    apart = zip(*(_whole_factors(model, modules, forward, [example]) for example in batch), strict=True)
    return [(joined([left for left, _ in own]), joined([right for _, right in own])) for own in apart]


@torch.enable_grad()
def _collect(model: Any, factors: Factors, forward: Forward, holds: float) -> None:
    """One pass, with no weight gradient and logits only for labelled tokens.

    `holds` is as in `Loop`. If a GPU has no room for that, as with one long document, activations are computed twice.
    """
    modules, layout, fuse, roots = factors.modules, factors.layout, fuser(model), list[Tensor]()
    tokens, is_fast = layout.ids.numel(), forward == "fast"
    recompute = tokens_that_fit(model.device, bytes_per_token(model, holds, not layout.packed), tokens) < tokens

    def rooted(output: Tensor) -> Tensor:
        """The backward pass ends here. The model gets a copy, which it may change in place."""
        roots.append(output.requires_grad_())
        return output.clone()

    def watch(slot: int, inputs: Tensor, output: Tensor, places: Tensor | None) -> Tensor:
        def by_row(values: Tensor) -> Tensor:
            return layout.spread(values[0]) if modules[slot].name == HEAD else values.flatten(0, -2)

        if not (watching and torch.is_grad_enabled()):  # the indexer of sparse attention runs without gradients
            return output
        kept = factors.right(slot, by_row(inputs.detach()))
        output = output if output.requires_grad else rooted(output)
        output.register_hook(lambda d_output: factors.add(slot, by_row(d_output), kept, places))
        return output

    def watch_layer(slot: int, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        module, rows = modules[slot], inputs[0].shape[:-1]
        # An expert may get as many rows as there are tokens, in another order.
        if module.name == HEAD or (rows in (layout.ids.shape, (tokens,)) and not module.is_expert):
            return watch(slot, inputs[0], output, None)
        if len(layout.lengths) > 1:
            raise _RowsAreNotTokens
        return watch(slot, inputs[0], output, layout.ids.new_full([rows.numel()], -1)) if rows.numel() else output

    slots, watching = {module.name: slot for slot, module in enumerate(modules) if module.is_fused}, True
    experts = watched_experts(model, lambda name, *seen: watch(slots[name], *seen)) if slots else nullcontext()
    with experts, quickened(model, layout, fuse, recompute):
        with ExitStack() as hooks:
            for slot, module in enumerate(modules):
                if not module.is_fused:
                    hooks.enter_context(module.layer(model).register_forward_hook(partial(watch_layer, slot)))
            # A block's second run has no hooks to make its roots, and a step without gradients would be compiled apart.
            if recompute or is_fast:
                hooks.enter_context(model.get_input_embeddings().register_forward_hook(lambda *call: rooted(call[2])))
            end = decoder_outputs(model, layout, fuse, recompute) if is_fast else labelled_outputs(model, layout)
        watching = False  # while blocks are recomputed
        if layout.packed:
            d_end = factors.through_head(model, end.detach(), fuse)
        else:
            d_end = logit_gradient(end.detach(), layout.targets, temperature_of(modules)).mul_(layout.weights[:, None])
        torch.autograd.grad(end, roots, d_end.to(end.dtype), allow_unused=True)
