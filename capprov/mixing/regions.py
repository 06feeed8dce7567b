"""The regions that a mixture weighs. Each has two parts: its texts that could be drawn for scoring, and the rest."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from capprov.schemas.rows import Row
from capprov.study.mixing import Level
from capprov.study.taxonomy import Taxonomy

TOO_SHORT, DRAWABLE = 0, 1
"""A region's parts, as positions on the last axis."""


@dataclass(frozen=True)
class Regions:
    """Those that have tokens. The documents without a bin are one more, which comes last."""

    labels: list[tuple[str | None, str | None]]
    of_bin: NDArray
    """By bin id, with 0 for no bin: the region's position, or -1 if it has no tokens."""
    tokens: NDArray  # [regions, parts]
    documents: NDArray  # [regions, parts]
    tokens_by_bin: sparse.csr_array  # [bins, regions]
    drawable_by_bin: sparse.csr_array  # [bins, regions], in tokens

    @classmethod
    def of(cls, taxonomy: Taxonomy, level: Level, supply: Iterable[Row]) -> "Regions":
        """`supply` holds rows like those of `corpus_supply`, which are added up."""
        sizes = np.zeros((2, taxonomy.size + 1, 2), np.int64)
        for row in supply:
            sizes[:, row["bin_id"] or 0, int(row["drawable"])] += row["token_count"], row["doc_count"]
        keys = [(t if level != "format" else None, f if level != "topic" else None) for t, f in taxonomy.bins]
        keys = [(None, None), *keys]
        filled = {keys[bin_id] for bin_id in np.flatnonzero(sizes[0].any(1))}
        labels = [key for key in dict.fromkeys([*keys[1:], keys[0]]) if key in filled]
        positions = {key: at for at, key in enumerate(labels)}
        of_bin = np.array([positions.get(key, -1) for key in keys])
        bins = np.flatnonzero(of_bin >= 0)
        members = sparse.csr_array((np.ones(len(bins), np.int64), (bins, of_bin[bins])), (len(keys), len(labels)))
        by_bin = (sparse.csr_array(members * own[:, None])[1:] for own in (sizes[0].sum(1), sizes[0][:, DRAWABLE]))
        return cls(labels, of_bin, members.T @ sizes[0], members.T @ sizes[1], *by_bin)
