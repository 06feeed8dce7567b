"""The update rules, over all adapter weights as one flat vector.

The direction is NGDiff's (Bu et al., arXiv 2410.22086).
The guard and smoothing of the rate are GeN's (arXiv 2407.02772).
"""

import math

import torch

_SMOOTHING = 0.9
_LARGEST_CHANGE = 2.0


def ngdiff_direction(forget: torch.Tensor, retain: torch.Tensor) -> torch.Tensor:
    """Descending it never raises the retain loss or lowers the forget loss, to first order."""
    return _unit(retain) - _unit(forget)


def difference_direction(forget: torch.Tensor, retain: torch.Tensor, retain_weight: float) -> torch.Tensor:
    return retain_weight * retain - forget


def clipped(direction: torch.Tensor, longest: float) -> torch.Tensor:
    return direction * (longest / direction.double().norm()).clamp(max=1).item()


def _unit(gradient: torch.Tensor) -> torch.Tensor:
    wide = gradient.double()  # squares of very small or large entries leave fp32's range
    return (wide / wide.norm()).to(gradient.dtype)


def best_rate(rate: float, behind: float, here: float, ahead: float) -> float | None:
    """The minimum of the parabola through the losses at theta + rate * u, theta and theta - rate * u.

    None unless the step goes downhill and the parabola opens upward.
    """
    slope, curvature = behind - ahead, behind - 2 * here + ahead
    if not (0 < slope < math.inf and 0 < curvature < math.inf):
        return None
    return rate / 2 * slope / curvature


def adapted_rate(rate: float, behind: float, here: float, ahead: float) -> float:
    best = best_rate(rate, behind, here, ahead)
    if best is None:
        return rate
    bounded = min(max(best, rate / _LARGEST_CHANGE), rate * _LARGEST_CHANGE)
    return _SMOOTHING * rate + (1 - _SMOOTHING) * bounded


class UnitAdam:
    """Adam's step per unit rate, apart from the weights, so that a rate can be probed before the step is taken."""

    def __init__(self, like: torch.Tensor) -> None:
        self._moved = torch.zeros_like(like)
        self.optimizer = torch.optim.Adam([self._moved], lr=1.0)

    def step(self, direction: torch.Tensor) -> torch.Tensor:
        self._moved.zero_()
        self._moved.grad = direction
        self.optimizer.step()
        return -self._moved
