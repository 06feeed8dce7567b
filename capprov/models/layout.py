"""A batch of examples on the device: packed end to end in one row, or padded to a row each."""

from collections.abc import Sequence
from itertools import accumulate, groupby

import torch
from torch import Tensor

from capprov.models.memory import upload
from capprov.models.tokens import Example


class Layout:
    """An example's last token is only a target, so it takes no place."""

    def __init__(self, batch: Sequence[Example], device: torch.device, packed: bool = True) -> None:
        self.packed = packed
        self.lengths = [len(example.ids) for example in batch]
        self.longest = max(self.lengths) - 1
        lengths = [len(example.ids) - 1 if packed else self.longest for example in batch]
        self.offsets = [0, *accumulate(lengths)]
        self.runs = [(len(list(run)), length) for length, run in groupby(lengths)]  # neighbours of equal length
        ids: list[int] = []
        rows: list[int] = []
        targets: list[int] = []
        weights: list[float] = []
        for example, start, length in zip(batch, self.offsets, lengths, strict=False):
            # Padding on the right needs no mask: no real token attends to it, and it carries no loss.
            ids += example.ids[:-1] + [example.ids[0]] * (length + 1 - len(example.ids))
            places = example.label_places
            rows += [start + place - 1 for place in places]
            targets += [example.ids[place] for place in places]
            weights += [example.weight / example.labelled] * example.labelled
        self.ids = upload(ids, device).view(1 if packed else len(batch), -1)
        self.positions = upload(torch.cat([torch.arange(length) for length in lengths]), device)
        self.starts = upload(torch.tensor(self.offsets, dtype=torch.int32), device)
        # For each labelled token: the place that predicts it, its id, and its weight in its example's loss.
        self.rows, self.targets, self.weights = (upload(values, device) for values in (rows, targets, weights))

    def split(self, tensor: Tensor, axis: int = 0) -> list[Tensor]:
        """Views of each run, with the token axis unfolded into [examples, length]."""
        parts = tensor.split([count * length for count, length in self.runs], dim=axis)
        return [part.unflatten(axis, run) for part, run in zip(parts, self.runs, strict=True)]

    def spread(self, labelled: Tensor) -> Tensor:
        """Rows of the labelled tokens, among zeros for the others."""
        return labelled.new_zeros(self.offsets[-1], labelled.shape[-1]).index_copy_(0, self.rows, labelled)
