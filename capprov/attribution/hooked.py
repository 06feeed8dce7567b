"""The general loop: any causal model's own forward pass, with hooks on its linear layers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from capprov.attribution.factors import Factors
from capprov.attribution.modules import HEAD, Module, temperature_of, watched_experts
from capprov.attribution.projections import Projections
from capprov.models.fusion import Fuse, fuser, unfused
from capprov.models.layout import Layout
from capprov.models.loss import logit_gradient
from capprov.models.memory import bytes_per_token, tokens_that_fit
from capprov.models.own_forward import labelled_outputs, quickened
from capprov.models.tokens import Example

FACTORS_HOLD = 2.0
"""See `Loop.holds`."""


class _RowsAreNotTokens(Exception):
    """A layer's rows cannot be told apart by example, so each example needs a pass of its own."""


class HookedLoop:
    holds = 1.6

    def __init__(self, model: Any, projections: Projections, pads: bool = True) -> None:
        self.model, self.projections, self.pads, self.fuse = model, projections, pads, fuser(model)

    def __call__(self, batch: Sequence[Example]) -> Tensor:
        with suppress(_RowsAreNotTokens):
            return self.factors(batch).sketches()
        return torch.cat([self.factors([example]).sketches() for example in batch])

    def factors(self, batch: Sequence[Example]) -> Factors:
        model, layout = self.model, Layout(batch, self.model.device, packed=not self.pads)
        found = Factors(self.projections, layout)
        head = None if self.pads else partial(found.through_head, model, fuse=self.fuse)
        _trace(model, self.projections.modules, layout, self.holds, found.right, found.add, head, self.fuse)
        return found


def factors(model: Any, modules: list[Module], batch: Sequence[Example]) -> list[tuple[Tensor, Tensor]]:
    """Each module's output gradients and inputs, as [examples, tokens, width]. Their outer products, summed over
    tokens, are its gradient."""
    with suppress(_RowsAreNotTokens):
        return _factors(model, modules, batch)

    def joined(rows: Sequence[Tensor]) -> Tensor:
        return pad_sequence([row[0] for row in rows], batch_first=True)

    apart = zip(*(_factors(model, modules, [example]) for example in batch), strict=True)
    return [(joined([left for left, _ in own]), joined([right for _, right in own])) for own in apart]


def _factors(model: Any, modules: list[Module], batch: Sequence[Example]) -> list[tuple[Tensor, Tensor]]:
    uses: list[list[tuple[Tensor, Tensor]]] = [[] for _ in modules]
    layout = Layout(batch, model.device, packed=False)

    def record(slot: int, d_outputs: Tensor, inputs: Tensor, places: Tensor | None) -> None:
        assert places is None or len(batch) == 1, "fused experts have no Kronecker factors"
        uses[slot].append((d_outputs.unflatten(0, (len(batch), -1)), inputs.unflatten(0, (len(batch), -1))))

    _trace(model, modules, layout, FACTORS_HOLD, lambda slot, inputs: inputs, record)
    for own, module in zip(uses, modules, strict=True):
        if len(own) > 1:  # layers that share their weights
            own[:] = [(torch.cat([left for left, _ in own], 1), torch.cat([right for _, right in own], 1))]
        elif not own:
            empty = partial(torch.zeros, *layout.ids.shape, device=model.device)
            own.append((empty(module.outputs), empty(module.inputs)))
    return [own[0] for own in uses]


@torch.enable_grad()
def _trace(
    model: Any,
    modules: list[Module],
    layout: Layout,
    holds: float,
    keep: Callable[[int, Tensor], Tensor],
    record: Callable[[int, Tensor, Tensor, Tensor | None], None],
    through_head: Callable[[Tensor], Tensor] | None = None,
    fuse: Fuse = unfused,
) -> None:
    """One pass, with no weight gradient and logits only for labelled tokens.

    `keep` sees a module's slot and inputs. `record` later sees its slot, its outputs' gradients and what was kept.
    All are [tokens, width], or come with their rows' places among the tokens. A packed pass ends before the head, and
    needs `through_head`.
    If a GPU has no room for the activations, as with one long document, they are computed twice.
    """
    roots: list[Tensor] = []
    tokens = layout.ids.numel()
    recompute = tokens_that_fit(model.device, bytes_per_token(model, holds, not layout.packed), tokens) < tokens

    def rooted(output: Tensor) -> Tensor:
        """The backward pass ends here. The model gets a copy, which it may change in place."""
        roots.append(output.requires_grad_())
        return output.clone()

    def watch(slot: int, inputs: Tensor, output: Tensor, places: Tensor | None) -> Tensor:
        def by_row(values: Tensor) -> Tensor:
            return layout.spread(values[0]) if modules[slot].name == HEAD else values.flatten(0, -2)

        if not torch.is_grad_enabled():  # as in the indexer of sparse attention
            return output
        kept = keep(slot, by_row(inputs.detach()))
        output = output if output.requires_grad else rooted(output)
        output.register_hook(lambda d_output: record(slot, by_row(d_output), kept, places))
        return output

    def watch_layer(slot: int, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        module, rows = modules[slot], inputs[0].shape[:-1]
        # An expert may get as many rows as there are tokens, in another order.
        if module.name == HEAD or (rows in (layout.ids.shape, (tokens,)) and not module.is_expert):
            return watch(slot, inputs[0], output, None)
        if len(layout.lengths) > 1:
            raise _RowsAreNotTokens
        return watch(slot, inputs[0], output, layout.ids.new_full([rows.numel()], -1)) if rows.numel() else output

    slots = {module.name: slot for slot, module in enumerate(modules) if module.is_fused}
    watching = True

    def watch_expert(name: str, inputs: Tensor, output: Tensor, places: Tensor) -> Tensor:
        return watch(slots[name], inputs, output, places) if watching else output

    with watched_experts(model, watch_expert) if slots else nullcontext(), quickened(model, layout, fuse, recompute):
        with ExitStack() as hooks:
            for slot, module in enumerate(modules):
                if not module.is_fused:
                    hooks.enter_context(module.layer(model).register_forward_hook(partial(watch_layer, slot)))
            if recompute:  # the first block's second run has no hooks to make its roots
                hooks.enter_context(model.get_input_embeddings().register_forward_hook(lambda *call: rooted(call[2])))
            end = labelled_outputs(model, layout)
        watching = False  # while blocks are recomputed
        if through_head:
            d_end = through_head(end.detach())
        else:
            d_end = logit_gradient(end.detach(), layout.targets, temperature_of(modules)).mul_(layout.weights[:, None])
        torch.autograd.grad(end, roots, d_end.to(end.dtype), allow_unused=True)
