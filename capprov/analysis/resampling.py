"""Bootstrap draws of a map, for each source of noise.

A draw picks n - 1 of n units (Rao and Wu 1988). The usual n of n gives half the true variance at two documents a bin.
Draws are stored as differences from the estimate, so their memory depends on the bins and not on the sample.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from capprov.analysis.maps import Array
from capprov.files.database import connect

BLOCKS = 100
"""A larger bin is resampled as this many blocks. Priority ranks are a hash order, so the blocks are random."""
_CHUNK_CELLS = 2_000_000


@dataclass(frozen=True)
class Blocks:
    """A map's documents, in disjoint random blocks. Block g holds the ranks that leave remainder g."""

    counts: Array  # [blocks, bins]
    sums: Array  # [blocks, bins]
    repeats: Array | float = 1
    """For each bin: how often a document's text was read, on average."""

    @property
    def pieces(self) -> Array:
        """How many pieces of evidence each bin holds. Texts that were read alike count as one."""
        return self.counts.sum(0) / self.repeats

    @property
    def freedom(self) -> Array:
        """The degrees of freedom of each bin's variance."""
        return (np.minimum((self.counts > 0).sum(0), self.pieces.round()) - 1).clip(0).astype(int)

    def of_bins(self, kept: Array) -> "Blocks":
        return Blocks(self.counts[:, kept], self.sums[:, kept], np.broadcast_to(self.repeats, kept.shape)[kept])

    def halves(self) -> Array:
        """The maps [2, bins] of the even and of the odd ranks."""
        with np.errstate(invalid="ignore"):
            return np.array([self.sums[half::2].sum(0) / self.counts[half::2].sum(0) for half in (0, 1)])


def read_blocks(files: Sequence[Path], bins: int, left_out: Sequence[str] = ()) -> dict[str, Blocks]:
    """Each benchmark's blocks, from Parquet files with doc_id, benchmark, bin_id, rank and score."""
    with connect({"scores": files}) as db:
        db.register("left_out", pa.table({"doc_id": pa.array(left_out, pa.string())}))
        found = db.sql(
            f"SELECT benchmark, rank % {BLOCKS} AS block, bin_id, count(*) AS count, sum(score) AS total "
            "FROM scores ANTI JOIN left_out USING (doc_id) GROUP BY ALL"
        ).df()
    blocks = {}
    for name, own in found.groupby("benchmark"):
        counts, sums = np.zeros((2, BLOCKS, bins))
        counts[own["block"], own["bin_id"] - 1] = own["count"]
        sums[own["block"], own["bin_id"] - 1] = own["total"]
        blocks[name] = Blocks(counts, sums)
    return blocks


def chunks(draws: int, width: int) -> Iterator[int]:
    """Sizes that add up to `draws`, each small enough for an array of [size, width]."""
    size = max(1, _CHUNK_CELLS // width)
    return (min(size, draws - start) for start in range(0, draws, size))


def resample_rows(rows: Array, draws: int, rng: np.random.Generator) -> Array:
    """Draws [draws, bins] of the mean of `rows` [queries or projections, bins]. All bins share each draw's picks."""
    count = len(rows)
    residuals = (rows - rows.mean(0, dtype=np.float64)) / (count - 1)
    chances = np.full(count, 1 / count)
    return np.concatenate([rng.multinomial(count - 1, chances, size) @ residuals for size in chunks(draws, count)])


def resample_documents(blocks: Blocks, draws: int, rng: np.random.Generator) -> Array:
    """Draws [draws, bins] of the means of filled bins, each resampled alone. One bin must have two pieces."""
    sizes, pieces, measured = blocks.counts.sum(0), blocks.pieces, blocks.freedom > 0
    result = np.empty((len(sizes), draws))
    for at in np.flatnonzero(measured):
        used = blocks.counts[:, at] > 0
        shares, sums = blocks.counts[used, at] / sizes[at], blocks.sums[used, at]
        residuals, count = (sums - shares * sums.sum()) / sizes[at], len(shares)
        # Makes the variance unbiased for blocks of unequal size too.
        rescale = np.sqrt(count / (count - 1) / (1 - (shares**2).sum()))
        rescale *= np.sqrt((sizes[at] - 1) / (pieces[at] - 1))  # repeats hide spread, and add no evidence
        result[at] = rescale * residuals[rng.integers(count, size=(draws, count - 1))].sum(1)
    # A lone document shows no spread, but is as noisy as any other. Draws lent by other bins also keep how far the
    # noise of two maps is alike.
    for at in np.flatnonzero(~measured):
        lenders = rng.choice(np.flatnonzero(measured), draws)
        result[at] = result[lenders, rng.permutation(draws)] * np.sqrt(pieces[lenders] / pieces[at])
    return result.T
