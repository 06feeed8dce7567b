"""The two factors of a linear layer's gradient: its outputs' gradients on the left, and its inputs on the right.

The gradient is the sum of their outer products over an example's tokens. A module's slot is its place in the list of
scored modules.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from capprov.attribution.modules import HEAD, Module, temperature_of
from capprov.attribution.projections import Projections
from capprov.messages import CapprovError
from capprov.models.fusion import Fuse
from capprov.models.layout import Layout
from capprov.models.loss import head_loss
from capprov.models.memory import upload
from capprov.models.products import product

_CACHED_ENTRIES = 2**21
"""A CPU sums as many modules at a time as fill this. A GPU takes all at once, which spares it launches."""


class Factors:
    """Collects one batch's factors whole. A layer may be used never, or several times."""

    def __init__(self, modules: list[Module], layout: Layout) -> None:
        self.modules, self.layout = modules, layout
        self._uses: list[list[tuple[Tensor, Tensor]]] = [[] for _ in modules]

    def right(self, slot: int, inputs: Tensor) -> Tensor:
        """What to keep of a layer's inputs until the backward pass reaches it."""
        return inputs

    def add(self, slot: int, d_outputs: Tensor, right: Tensor, places: Tensor | None) -> None:
        """Without `places` there is a row for each token. A place of -1 is somewhere in the batch's only example."""
        assert places is None or len(self.layout.lengths) == 1, "fused experts have no Kronecker factors"
        self._uses[slot].append((d_outputs, right))

    def through_head(self, model: Any, hidden: Tensor, fuse: Fuse) -> Tensor:
        """The loss's gradient at the labelled tokens' `hidden`."""
        return self._head_gradients(model, hidden, fuse)[0]

    def _head_gradients(self, model: Any, hidden: Tensor, fuse: Fuse, *projections: Tensor) -> list[Tensor]:
        matrices = [model.get_output_embeddings().weight, *projections]
        found = head_loss(model, hidden, self.layout.targets, matrices, fuse, temperature_of(self.modules))[1]
        return [one.mul_(self.layout.weights[:, None]) for one in found]

    def by_example(self) -> list[tuple[Tensor, Tensor]]:
        """Takes out each module's two factors, as [examples, tokens, width], with a run of tokens for each use."""
        layout, found = self.layout, []
        zeros = partial(layout.weights.new_zeros, layout.offsets[-1])

        def stacked(uses: Sequence[Tensor]) -> Tensor:
            if len(layout.runs) == 1:
                runs = [use.unflatten(0, (len(layout.lengths), -1)) for use in uses]
            else:
                runs = [pad_sequence(list(use.tensor_split(layout.offsets[1:-1])), batch_first=True) for use in uses]
            return torch.cat(runs, 1) if len(runs) > 1 else runs[0]

        for own, module in zip(self._uses, self.modules, strict=True):
            left, right = map(stacked, zip(*own or [(zeros(module.outputs), zeros(module.inputs))], strict=True))
            found.append((left, right))
            own.clear()
        return found


class ProjectedFactors(Factors):
    """Projects each factor as it comes, so that little is held."""

    def __init__(self, projections: Projections, layout: Layout) -> None:
        super().__init__(projections.modules, layout)
        self.projections = projections
        self._routed: list[tuple[int, Tensor, Tensor, Tensor]] = []

    def right(self, slot: int, inputs: Tensor) -> Tensor:
        return product(inputs, self.projections.right[slot])

    def add(self, slot: int, d_outputs: Tensor, right: Tensor, places: Tensor | None) -> None:
        left = product(d_outputs, self.projections.left[slot])
        if places is None:
            self._uses[slot].append((left, right))
        else:
            self._routed.append((slot, left, right, places))

    def through_head(self, model: Any, hidden: Tensor, fuse: Fuse) -> Tensor:
        """Also adds the head's own factors, if it is scored."""
        slots, spread = [slot for slot, one in enumerate(self.modules) if one.name == HEAD], self.layout.spread
        d_hidden, *lefts = self._head_gradients(model, hidden, fuse, *(self.projections.left[slot] for slot in slots))
        for slot, left in zip(slots, lefts, strict=True):
            self._uses[slot].append((spread(left.to(hidden.dtype)), spread(self.right(slot, hidden))))
        return d_hidden

    def by_token(self, weights: Tensor) -> Tensor:
        """Each position's term of the sketch, dotted with `weights` [projections, modules, dim * dim]."""
        total, matrices = weights.new_zeros(self.layout.offsets[-1]), weights.unflatten(-1, (self.projections.dim, -1))
        every = torch.arange(len(total), device=total.device)
        unrouted = [(slot, *pair, every) for slot, own in enumerate(self._uses) for pair in own]
        for slot, left, right, places in unrouted + self._routed:
            if places is not every and (places < 0).any():
                name = self.modules[slot].name
                raise CapprovError(f"the layer {name} does not see one row per token, so a score has no parts by token")
            terms = torch.einsum("tpi,pij->tpj", self._split(left), matrices[:, slot]) * self._split(right)
            total.index_add_(0, places, terms.sum((1, 2)))
        return total

    def _split(self, side: Tensor) -> Tensor:
        return side.float().unflatten(-1, (self.projections.count, -1))

    def sketches(self) -> Tensor:
        """[examples, projections, modules, dim * dim], in fp32."""
        shape = (len(self.layout.lengths), self.projections.count, len(self._uses), self.projections.dim**2)
        total = torch.zeros(shape, device=self.layout.ids.device)
        entries = self.layout.offsets[-1] * self.projections.count * self.projections.dim
        together = -(-_CACHED_ENTRIES // entries) if total.is_cpu else len(self._uses)
        for turn in range(max(map(len, self._uses))):
            used = [slot for slot, own in enumerate(self._uses) if turn < len(own)]
            for slots in (used[start : start + together] for start in range(0, len(used), together)):
                pairs = [self._uses[slot][turn] for slot in slots]
                left, right = (self.layout.split(torch.stack(side), 1) for side in zip(*pairs, strict=True))
                sums = torch.cat([self.projections.contract(*run) for run in zip(left, right, strict=True)], dim=1)
                total.index_add_(2, upload(slots, total.device), sums.permute(1, 2, 0, 3))
        for slot, d_outputs, inputs, places in self._routed:
            outer = self._split(d_outputs)[..., None] * self._split(inputs)[..., None, :]
            examples = torch.bucketize(places, self.layout.starts[1:], right=True)
            total[:, :, slot].index_add_(0, examples, outer.flatten(2))
        return total
