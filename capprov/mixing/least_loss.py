"""The shares that have the least forecast loss.

They are found by exponentiated gradient descent. A protected loss has a price, which the method of multipliers sets.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from capprov.mixing.forecast import WordModel
from capprov.mixing.weights import capped_log_ratios

_STIFFNESSES = np.geomspace(3, 1e5, 24)
_STEPS, _TOLERANCE = 300, 1e-9
_MARGIN = 1e-5
"""A protected loss is held this far below the natural mixture's, so that the tolerance cannot leave it above."""
_LOWEST_LOG = -20
"""Of a share over its natural one. From there a share can still come back."""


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
