"""A benchmark's loss under a mixture, from how often each region has its words, and the mixture with the least.

The constants were chosen by `benchmarks/outside_runs/run.py`, on its tasks for choosing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special

from capprov.mixing.weights import capped_log_ratios

_OWN_SHARE = 0.5
"""How much of a region's word frequencies is its own. The rest is the mean region's: one subject teaches others."""
_FLOOR = 1e-6
_PENALTIES = np.geomspace(1e-2, 1e2, 9)
_FREE = 1e4
"""The prior variance of a coefficient that is not penalised."""
_CHUNK_CELLS = 2**23


@dataclass(frozen=True)
class WordModel:
    """A loss that is a weighted sum over terms of -log(shares @ `parts`), which is convex in the shares."""

    parts: NDArray  # [regions, terms]
    weights: NDArray  # [terms]

    @classmethod
    def of_benchmark(cls, frequencies: NDArray, mean: NDArray, occurrences: NDArray) -> "WordModel":
        """A word's chance under a mixture is the root of the weighted mean of its squared frequencies in the regions.

        The region that has a word most thus counts most, and more of it helps less and less. `occurrences` says
        how often the benchmark has each term.
        """
        weights = occurrences * -np.log(mean)  # rare words are the ones that a model must learn
        return cls(frequencies**2, weights / weights.sum() / 2)

    @classmethod
    def of_corpus(cls, frequencies: NDArray, natural: NDArray) -> "WordModel":
        """The cross-entropy of the natural mixture's words, with all other terms as one. That mixture has the least."""
        parts = np.column_stack([frequencies, (1 - frequencies.sum(1)).clip(_FLOOR)])
        parts /= parts.sum(1, keepdims=True)
        return cls(parts, natural @ parts)

    def losses(self, mixtures: NDArray) -> NDArray:
        """The loss of each mixture, from its shares [mixtures, regions]."""
        pieces = np.array_split(mixtures, -(-len(mixtures) * len(self.weights) // _CHUNK_CELLS))
        return np.concatenate([-np.log(piece @ self.parts) @ self.weights for piece in pieces])

    def losses_alone(self) -> NDArray:
        """The loss of each region, if it were the whole mixture."""
        return -np.log(self.parts) @ self.weights

    def change(self, before: NDArray, after: NDArray) -> float:
        return float(np.diff(self.losses(np.array([before, after])))[0])

    def loss_and_slope(self, shares: NDArray) -> tuple[float, NDArray]:
        mixed = shares @ self.parts
        return -np.log(mixed) @ self.weights, self.parts @ (-self.weights / mixed)


def smoothed_frequencies(counts: sparse.csr_array, words: NDArray, tokens: sparse.csr_array) -> tuple[NDArray, NDArray]:
    """Each region's word frequencies [regions, terms], and the mean region's.

    `counts` [bins, terms] and `words` [bins] are the census's. `tokens` [bins, regions] are the corpus's.
    """
    tokens = sparse.csr_array(tokens * (words > 0)[:, None])
    sizes, shares = words @ (tokens > 0), tokens / tokens.sum(0).clip(1)
    frequencies = ((shares / words.clip(1)[:, None]).T @ counts).toarray()
    usual = np.median(sizes[sizes > 0])
    mean = np.average(frequencies, 0, np.minimum(sizes, usual))
    own = np.minimum(sizes / (sizes + usual), _OWN_SHARE)[:, None]  # a small region's counts are mostly chance
    return own * frequencies + (1 - own) * mean + _FLOOR, mean + _FLOOR


def fitted_to_runs(mixtures: NDArray, forecast: NDArray, measured: NDArray) -> tuple[NDArray, NDArray]:
    """Each mixture's loss in the runs' units, and for each run what the other runs predict of it.

    `measured` is NaN for a mixture that was not trained. The fit is a line in `forecast`, plus a ridge regression on
    the roots of the shares for what that misses. It is averaged over penalties by how well each explains the runs.
    """
    runs, roots = np.isfinite(measured), np.sqrt(mixtures)
    line = np.column_stack([np.ones(len(forecast)), (forecast - forecast.mean()) / (forecast.std() or 1)])
    centre = measured[runs].mean()
    losses, evidences, predictions, left_out = measured[runs] - centre, [], [], []
    for penalty in _PENALTIES:
        features = np.column_stack([np.sqrt(_FREE) * line, roots / np.sqrt(penalty)])
        covariance = features[runs] @ features[runs].T + np.eye(len(losses))
        precision = np.linalg.inv(covariance)
        solved = precision @ losses
        misfit = max(losses @ solved, 1e-300)
        evidences.append(-(np.linalg.slogdet(covariance)[1] + (len(losses) - 2) * np.log(misfit)) / 2)
        predictions.append(features @ (features[runs].T @ solved))
        left_out.append(losses - solved / precision.diagonal())
    shares = special.softmax(evidences)
    return centre + shares @ predictions, centre + shares @ left_out


# The best shares are found by exponentiated gradient descent. The method of multipliers prices each protected loss.
_STIFFNESSES = np.geomspace(3, 1e5, 24)
_STEPS, _TOLERANCE = 300, 1e-9
_MARGIN = 1e-5
"""A protected loss is held this far below the natural mixture's, so that the tolerance cannot leave it above."""
_LOWEST_LOG = -20
"""The lowest logarithm of a share over its natural one. From there a share can still come back."""


def least_loss(
    targets: Sequence[tuple[float, WordModel]],
    protected: Sequence[WordModel],
    natural: NDArray,
    most: float,
    movable: NDArray,
) -> NDArray:
    """Minimises the targets' weighted losses. No share exceeds `most` times its natural one, and no protected loss
    that of the `natural` shares. With a negative weight, it finds the minimum that lies downhill from those."""
    if most < 1 + 1e-9:
        return natural
    ceilings = np.array([model.loss_and_slope(natural)[0] - _MARGIN for model in protected])

    def shares_of(logs: NDArray) -> NDArray:
        shares = natural.copy()
        shares[movable] *= np.exp(logs)
        return shares

    def penalised(prices: NDArray, stiffness: float, logs: NDArray) -> tuple[float, NDArray]:
        shares, value, slope = shares_of(logs), 0.0, np.zeros(len(natural))
        for weight, model in targets:
            loss, own = model.loss_and_slope(shares)
            value, slope = value + weight * loss, slope + weight * own
        for price, ceiling, model in zip(prices, ceilings, protected, strict=True):
            loss, own = model.loss_and_slope(shares)
            pressure = max(price + stiffness * (loss - ceiling), 0)
            value, slope = value + pressure**2 / (2 * stiffness), slope + pressure * own
        return value, slope[movable]

    def excess(shares: NDArray) -> NDArray:
        return np.array([model.change(natural, shares) for model in protected])

    logs, prices, start = np.zeros(movable.sum()), np.zeros(len(protected)), natural[movable] / natural[movable].sum()
    for stiffness in _STIFFNESSES:
        logs = _descend(partial(penalised, prices, stiffness), logs, start, most)
        earlier, prices = prices, (prices + stiffness * (excess(shares_of(logs)) + _MARGIN)).clip(0)
        if np.abs(prices - earlier).max(initial=0) < stiffness * _MARGIN:
            break
    # A protected loss may end a little too high. It is convex, so a small step back to the natural shares mends that.
    nearer = (shares_of(logs) * (1 - back) + natural * back for back in (0, *np.geomspace(1e-5, 0.9, 30)))
    return next((shares for shares in nearer if (excess(shares) <= 1e-12).all()), natural)


def _descend(loss: Callable[[NDArray], tuple[float, NDArray]], logs: NDArray, start: NDArray, most: float) -> NDArray:
    """`logs` are those of the shares over `start`. Momentum builds up for as long as the steps succeed."""
    (value, slope), velocity, rate = loss(logs), np.zeros(len(logs)), 1.0
    for _ in range(_STEPS):
        moved = capped_log_ratios((logs + velocity - rate * slope).clip(_LOWEST_LOG), start, most)
        new_value, new_slope = loss(moved)
        if abs(new_value - value) < _TOLERANCE * min(rate, 1):
            break
        if new_value < value:
            logs, value, slope, velocity, rate = moved, new_value, new_slope, 0.8 * (moved - logs), 1.2 * rate
        else:
            velocity, rate = 0 * velocity, rate / 2
    return logs
