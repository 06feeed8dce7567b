"""The index: each document's vector, in at most `MOST_BYTES`.

A vector that fits is kept whole. Of a larger one, each block keeps its entries' signs and one scale. A sketch's entries
are noise around a faint signal, so many rough ones say more than a few precise ones in the same room.
"""

from collections.abc import Iterable, Iterator
from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_BYTES = 64_000
SMALL_INDEX_BYTES = 4e9
"""An index up to this size is kept by default."""
_BLOCK, _SCALE_BYTES = 256, 2
_BLOCK_BYTES = _BLOCK // 8 + _SCALE_BYTES
_EXPANDED_ENTRIES = 2**22


def _layout(entries: int) -> tuple[int, int]:
    """The step between the entries that are kept, and the number of their blocks."""
    step = ceil(entries / (MOST_BYTES // _BLOCK_BYTES * _BLOCK))
    return step, ceil(ceil(entries / step) / _BLOCK)


def document_bytes(entries: int) -> int:
    return 4 * entries if 4 * entries <= MOST_BYTES else _layout(entries)[1] * _BLOCK_BYTES


def is_kept(setting: bool | None, documents: float, entries: int) -> bool:
    """`setting` is `attribution.keep_index`."""
    return documents * document_bytes(entries) <= SMALL_INDEX_BYTES if setting is None else setting


def compacted(vectors: Tensor) -> Tensor:
    """[documents, projections, D] give bytes of [documents, blocks, signs and scale], unless they fit as they are."""
    if vectors[0].nbytes <= MOST_BYTES:
        return vectors
    step, count = _layout(vectors[0].numel())
    kept = vectors.flatten(1)[:, ::step]
    blocks = F.pad(kept, (0, count * _BLOCK - kept.shape[1])).unflatten(1, (count, _BLOCK))
    # With this scale a block has its true product with itself, so estimates are right on average.
    scales = step * torch.linalg.vecdot(blocks, blocks) / blocks.abs().sum(-1).clamp_min(1e-30)
    bits = (blocks > 0).unflatten(-1, (-1, 8)).to(torch.uint8)
    signs = (bits << torch.arange(8, dtype=torch.uint8, device=bits.device)).sum(-1, dtype=torch.uint8)
    return torch.cat([signs, scales.bfloat16()[..., None].view(torch.uint8)], -1)


def _expanded(stored: Tensor, shape: torch.Size) -> Tensor:
    step, _ = _layout(entries := shape.numel())
    signs_of_byte = 2.0 * (torch.arange(256)[:, None] >> torch.arange(8) & 1) - 1
    blocks = F.embedding(stored[..., :-_SCALE_BYTES].int(), signs_of_byte.to(stored.device)).flatten(2)
    kept = blocks.mul_(stored[..., -_SCALE_BYTES:].contiguous().view(torch.bfloat16).float()).flatten(1)
    spread = kept if step == 1 else F.pad(kept[..., None], (0, step - 1)).flatten(1)
    return spread[:, :entries].unflatten(1, shape)


def index_vectors(parts: Iterable[tuple[Tensor, Tensor]], like: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """A few documents at a time: their rows, and their vectors in the shape and on the device of the vector `like`."""
    count = ceil(_EXPANDED_ENTRIES / like.numel()) * (64 if like.is_cuda else 1)
    for rows, values in parts:
        for own, stored in zip(rows.split(count), values.to(like.device).split(count), strict=True):
            yield own, stored if stored.is_floating_point() else _expanded(stored, like.shape)
