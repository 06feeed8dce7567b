"""Token shares that lean towards the regions which the maps favour, and stay as near the natural ones as that allows.

They maximise sum(w * pull) - KL(w, natural) under the constraints, so w = natural * exp(pull), cut at each cap. The
natural mixture repeats all regions alike and has no effect, so it meets every constraint if any mixture does.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse

from capprov.messages import CapprovError
from capprov.schemas import Row
from capprov.study.mixing import Level
from capprov.study.taxonomy import Taxonomy

Array = NDArray[Any]
STRENGTH = 2.0
"""Chosen by `benchmarks/mixture/run.py`, on its split for choosing."""
_MARGIN, _DEAREST = 1e-6, 1e3
"""A protected effect is held this far above 0, so that the solver's tolerance cannot leave it below, at this price."""


def pull_of(lead: Array) -> Array:
    """The pull of a lead that is in standard deviations of the true map. Returns diminish, so the tails are damped."""
    return STRENGTH * np.arcsinh(lead)


def averaged_where_alike(z: Array, available: Array, leads: Sequence[Array]) -> Array:
    """`z`, with one mean for all regions that have the same `leads`, so that protecting it moves none by its noise.

    Such regions then keep their proportions, and so a mixture has the same effect by either z.
    """
    groups = np.unique(np.round(leads, 9), axis=1, return_inverse=True)[1].ravel()
    return (np.bincount(groups, available * z) / np.bincount(groups, available))[groups]


def highest_ratio(total: int, budget: int, max_repeats: float) -> float:
    """The largest that a weight may be, over its natural weight, in a corpus of `total` tokens."""
    if budget > max_repeats * total:
        raise CapprovError(
            f"max-repeats cannot be kept: {budget:,} tokens would read the corpus's {total:,} tokens "
            f"{budget / max(total, 1):,.3g} times, and the most is {max_repeats:g}. Ask for at most "
            f"{int(max_repeats * total):,} tokens, and for fewer if any weight is to move, or allow more repeats."
        )
    return max_repeats * total / budget


def mixture_weights(
    available: Array, budget: int, max_repeats: float, pull: Array, movable: Array, protected: Sequence[Array] = ()
) -> Array:
    """`available` holds each region's tokens. Those that are not `movable` keep their natural share.

    For each z in `protected`, (weights - natural) @ z is at least 0.
    """
    natural, most = available / available.sum(), highest_ratio(available.sum(), budget, max_repeats)
    share = natural[movable].sum()
    if not pull[movable].any() or most < 1 + 1e-9:
        return natural
    start, guards = natural[movable] / share, np.array([z[movable] for z in protected]).reshape(-1, movable.sum())
    guards = guards[np.ptp(guards, axis=1) > 0]
    guards = guards - (guards @ start)[:, None]

    def dual(prices: Array) -> tuple[float, Array]:
        logits = pull[movable] + prices @ guards
        logs = capped_log_ratios(logits, start, most)
        weights = start * np.exp(logs)
        return weights @ (logits - logs) - _MARGIN * prices.sum(), guards @ weights - _MARGIN

    prices = np.zeros(len(guards))
    if len(guards):
        options = {"ftol": 0, "gtol": _MARGIN / 100, "maxiter": 500}
        prices = optimize.minimize(dual, prices, jac=True, bounds=[(0, _DEAREST)] * len(prices), options=options).x
    moved = start * np.exp(capped_log_ratios(pull[movable] + prices @ guards, start, most))
    if (guards @ moved < 0).any():  # as with two protected maps that are each other's opposite
        return natural
    weights = natural.copy()
    weights[movable] = share * moved
    return weights


def capped_log_ratios(logits: Array, start: Array, most: float) -> Array:
    """log(weights / start), shifted so that the capped weights sum to 1."""

    def shifted(shift: float) -> Array:
        return np.minimum(logits + shift, np.log(most))

    ends = -logits.max() - 1, np.log(most) - logits.min()
    return shifted(optimize.brentq(lambda shift: start @ np.exp(shifted(shift)) - 1, *ends, xtol=1e-14))


TOO_SHORT, DRAWABLE = 0, 1
"""A region's parts, as positions on the last axis."""


@dataclass(frozen=True)
class Regions:
    """The regions that have tokens. The documents without a bin are one more, which comes last."""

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
