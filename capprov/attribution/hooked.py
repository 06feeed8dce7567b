"""The general loop: any causal model's own forward pass, with hooks on its linear layers."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from capprov.attribution.loss import Targets, logit_gradient
from capprov.attribution.projections import Projections
from capprov.messages import CapprovError
from capprov.models.tokens import Example


class HookedLoop:
    """Takes no weight gradient, and computes logits only for labelled tokens."""

    pads = True

    def __init__(self, model: Any, projections: Projections) -> None:
        self.model, self.projections = model, projections

    def observe(self, side: str, slot: int, values: Tensor) -> None:
        """Sees a module's inputs (`right`) or its outputs' gradients (`left`), as [examples, tokens, width]."""

    @torch.enable_grad()
    def __call__(self, batch: Sequence[Example]) -> Tensor:
        model, projections = self.model, self.projections
        width = max(len(example.ids) for example in batch) - 1  # the last token is only a target
        # Padding on the right needs no mask: no real token attends to it, and it carries no loss.
        rows = [example.ids[:-1] + [example.ids[0]] * (width + 1 - len(example.ids)) for example in batch]
        ids = torch.tensor(rows, device=model.device)
        targets = Targets.of(batch, range(0, ids.numel(), width), model.device)
        shape = (len(batch), projections.count, len(projections.modules), projections.dim**2)
        gradients = torch.zeros(shape, device=model.device)
        roots: list[Tensor] = []

        def watch(slot: int, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            if inputs[0].shape[:-1] not in (ids.shape, (ids.numel(),)):
                raise CapprovError(
                    f"the layer {projections.modules[slot].name} does not see one row per token, so its gradient "
                    "cannot be split by example. Try attribution.engine: bergson."
                )
            self.observe("right", slot, rows := inputs[0].detach().reshape(*ids.shape, -1))
            right = rows @ projections.right[slot]

            def record(d_output: Tensor) -> None:
                self.observe("left", slot, d_rows := d_output.reshape(*ids.shape, -1))
                left = d_rows @ projections.left[slot]
                gradients[:, :, slot] += projections.contract(left, right)

            if not output.requires_grad:  # the first layers: the backward pass ends here
                roots.append(output.requires_grad_())
            output.register_hook(record)

        def labelled_only(head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0].flatten(0, 1)[targets.rows][None]

        with ExitStack() as hooks:
            for slot, module in enumerate(projections.modules):
                hooks.enter_context(
                    model.base_model.get_submodule(module.name).register_forward_hook(partial(watch, slot))
                )
            hooks.enter_context(model.get_output_embeddings().register_forward_pre_hook(labelled_only))
            logits = model(input_ids=ids, use_cache=False).logits
        d_logits = logit_gradient(logits.detach()[0], targets.ids).mul_(targets.weights[:, None])
        torch.autograd.grad(logits, roots, d_logits[None].to(logits.dtype), allow_unused=True)
        return gradients
