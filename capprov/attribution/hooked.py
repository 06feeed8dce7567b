"""The general loop: any causal model's own forward pass, with hooks on its linear layers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from capprov.attribution.loss import Targets, logit_gradient
from capprov.attribution.modules import HEAD, Module
from capprov.attribution.projections import Projections
from capprov.messages import CapprovError
from capprov.models.tokens import Example


class HookedLoop:
    pads = True

    def __init__(self, model: Any, projections: Projections) -> None:
        self.model, self.projections = model, projections

    def __call__(self, batch: Sequence[Example]) -> Tensor:
        projections = self.projections
        shape = (len(batch), projections.count, len(projections.modules), projections.dim**2)
        gradients = torch.zeros(shape, device=self.model.device)

        def add(slot: int, d_outputs: Tensor, right: Tensor) -> None:
            gradients[:, :, slot] += projections.contract(d_outputs @ projections.left[slot], right)

        trace(self.model, projections.modules, batch, lambda slot, inputs: inputs @ projections.right[slot], add)
        return gradients


def factors(model: Any, modules: list[Module], batch: Sequence[Example]) -> list[tuple[Tensor, Tensor]]:
    """Each module's output gradients and inputs. Their outer products, summed over tokens, are its gradient."""
    uses: list[list[tuple[Tensor, Tensor]]] = [[] for _ in modules]
    trace(model, modules, batch, lambda slot, inputs: inputs, lambda slot, *pair: uses[slot].append(pair))
    width = max(len(example.ids) for example in batch) - 1
    for own, module in zip(uses, modules, strict=True):
        if len(own) > 1:  # layers that share their weights
            own[:] = [(torch.cat([left for left, _ in own], 1), torch.cat([right for _, right in own], 1))]
        elif not own:
            empty = partial(torch.zeros, len(batch), width, device=model.device)
            own.append((empty(module.outputs), empty(module.inputs)))
    return [own[0] for own in uses]


@torch.enable_grad()
def trace(
    model: Any,
    modules: list[Module],
    batch: Sequence[Example],
    keep: Callable[[int, Tensor], Tensor],
    record: Callable[[int, Tensor, Tensor], None],
) -> None:
    """One pass, with no weight gradient and logits only for labelled tokens.

    `keep` sees a module's slot and inputs. `record` later sees its slot, its outputs' gradients and what was kept.
    All are [examples, tokens, width].
    """
    width = max(len(example.ids) for example in batch) - 1  # the last token is only a target
    # Padding on the right needs no mask: no real token attends to it, and it carries no loss.
    rows = [example.ids[:-1] + [example.ids[0]] * (width + 1 - len(example.ids)) for example in batch]
    ids = torch.tensor(rows, device=model.device)
    targets = Targets.of(batch, range(0, ids.numel(), width), model.device)
    roots: list[Tensor] = []

    def watch(slot: int, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        is_head = modules[slot].name == HEAD
        if not is_head and inputs[0].shape[:-1] not in (ids.shape, (ids.numel(),)):
            raise CapprovError(
                f"the layer {modules[slot].name} does not see one row per token, so its gradient cannot be split by "
                "example. Try attribution.engine: bergson, with attribution.method: trackstar."
            )

        def by_example(values: Tensor) -> Tensor:
            if is_head:
                values = values.new_zeros(ids.numel(), values.shape[-1]).index_copy_(0, targets.rows, values[0])
            return values.reshape(*ids.shape, -1)

        kept = keep(slot, by_example(inputs[0].detach()))
        if not output.requires_grad:  # the first layers: the backward pass ends here
            roots.append(output.requires_grad_())
        output.register_hook(lambda d_output: record(slot, by_example(d_output), kept))

    def labelled_only(head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0].flatten(0, 1)[targets.rows][None]

    with ExitStack() as hooks:
        for slot, module in enumerate(modules):
            hooks.enter_context(module.layer(model).register_forward_hook(partial(watch, slot)))
        hooks.enter_context(model.get_output_embeddings().register_forward_pre_hook(labelled_only))
        logits = model(input_ids=ids, use_cache=False).logits
    d_logits = logit_gradient(logits.detach()[0], targets.ids).mul_(targets.weights[:, None])
    torch.autograd.grad(logits, roots, d_logits[None].to(logits.dtype), allow_unused=True)
