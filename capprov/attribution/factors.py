"""A batch's projected inputs and output gradients, and their sums over each example's tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from capprov.attribution.modules import HEAD, temperature_of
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
    def __init__(self, projections: Projections, layout: Layout) -> None:
        self.projections, self.layout = projections, layout
        self._uses: list[list[tuple[Tensor, Tensor]]] = [[] for _ in projections.modules]
        self._routed: list[tuple[int, Tensor, Tensor, Tensor]] = []

    def right(self, slot: int, inputs: Tensor) -> Tensor:
        return product(inputs, self.projections.right[slot])

    def add(self, slot: int, d_outputs: Tensor, right: Tensor, places: Tensor | None = None) -> None:
        """Without `places` there is a row for each token. A place of -1 is somewhere in the first example."""
        left = product(d_outputs, self.projections.left[slot]) if self.projections.count else d_outputs
        if places is None:
            self._uses[slot].append((left, right))
        else:
            self._routed.append((slot, left, right, places))

    def through_head(self, model: Any, hidden: Tensor, fuse: Fuse) -> Tensor:
        """The loss's gradient at the labelled tokens' `hidden`. Adds the head's own factors, if it is scored."""
        layout, slots = self.layout, [slot for slot, one in enumerate(self.projections.modules) if one.name == HEAD]
        matrices = [model.get_output_embeddings().weight, *(self.projections.left[slot] for slot in slots)]
        found = head_loss(model, hidden, layout.targets, matrices, fuse, temperature_of(self.projections.modules))[1]
        d_hidden, *lefts = (one.mul_(layout.weights[:, None]) for one in found)
        for slot, left in zip(slots, lefts, strict=True):
            self._uses[slot].append((layout.spread(left.to(hidden.dtype)), layout.spread(self.right(slot, hidden))))
        return d_hidden

    def by_example(self) -> list[tuple[Tensor, Tensor]]:
        """Takes out each module's two factors, as [examples, tokens, width], with a run of tokens for each use."""
        lengths, found = [length - 1 for length in self.layout.lengths], []
        for own in self._uses:
            left, right = (
                torch.cat([pad_sequence(list(use.split(lengths)), batch_first=True) for use in side], 1)
                for side in zip(*own, strict=True)
            )
            found.append((left, right))
            own.clear()
        return found

    def by_token(self, weights: Tensor) -> Tensor:
        """Each position's term of the sketch, dotted with `weights` [projections, modules, dim * dim]."""
        total, matrices = weights.new_zeros(self.layout.offsets[-1]), weights.unflatten(-1, (self.projections.dim, -1))

        def terms(slot: int, left: Tensor, right: Tensor) -> Tensor:
            return (torch.einsum("tpi,pij->tpj", self._split(left), matrices[:, slot]) * self._split(right)).sum((1, 2))

        for slot, own in enumerate(self._uses):
            for pair in own:
                total += terms(slot, *pair)
        for slot, left, right, places in self._routed:
            if (places < 0).any():
                name = self.projections.modules[slot].name
                raise CapprovError(f"the layer {name} does not see one row per token, so a score has no parts by token")
            total.index_add_(0, places, terms(slot, left, right))
        return total

    def _split(self, side: Tensor) -> Tensor:
        return side.float().unflatten(1, (self.projections.count, -1))

    def sketches(self) -> Tensor:
        """[examples, projections, modules, dim * dim]. A layer may have been used never, or several times."""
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
