import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from capprov.study.unlearning import TrainerSettings
from capprov.unlearning.trainer import UnitAdam, adapted_rate, update_direction


def ngdiff_direction(forget, retain):
    return update_direction(forget, retain, TrainerSettings(clip=9))


def difference_direction(forget, retain, weight, clip=9):
    settings = TrainerSettings(method="gradient_difference", retain_weight=weight, clip=clip)
    return update_direction(forget, retain, settings)


def test_direction_of_known_vectors():
    forget, retain = torch.tensor([3.0, 4.0, 0.0]), torch.tensor([0.0, 0.0, -10.0])
    assert ngdiff_direction(forget, retain).tolist() == pytest.approx([-0.6, -0.8, -1.0])
    assert difference_direction(forget, retain, 0.5).tolist() == [-3.0, -4.0, -5.0]


@given(st.integers(0, 1000), st.integers(-30, 30), st.integers(-30, 30))
def test_direction_ignores_scale_and_serves_both_losses(seed, forget_power, retain_power):
    forget, retain = torch.randn(2, 20, generator=torch.Generator().manual_seed(seed))
    direction = ngdiff_direction(forget * 10.0**forget_power, retain * 10.0**retain_power)
    assert torch.allclose(direction, retain / retain.norm() - forget / forget.norm(), atol=1e-6)
    assert direction @ retain > 0 > direction @ forget


def test_clipping_only_shortens():
    forget, retain = torch.zeros(2), torch.tensor([3.0, 4.0])
    assert difference_direction(forget, retain, 1, clip=1).tolist() == pytest.approx([0.6, 0.8])
    assert difference_direction(forget, retain, 1, clip=9).tolist() == [3.0, 4.0]


def probe(loss, theta, step, rate):
    return [loss(theta + side * rate * step) for side in (1, 0, -1)]


@pytest.mark.parametrize("rate", [0.5, 1.0, 1.9])
def test_rate_moves_towards_the_minimum_of_a_quadratic_along_the_step(rate):
    hessian, theta, step = np.diag([1.0, 4.0, 9.0]), np.array([1.0, -2.0, 0.5]), np.array([1.0, -1.0, 1.0])
    known = (theta @ hessian @ step) / (step @ hessian @ step)
    found = adapted_rate(rate, *probe(lambda x: x @ hessian @ x / 2, theta, step, rate))
    assert found == pytest.approx(0.9 * rate + 0.1 * known)


@pytest.mark.parametrize(("rate", "expected"), [(2.0, 2.1), (0.1, 0.11), (100.0, 95.0)])
def test_rate_moves_a_tenth_of_the_way_to_the_bounded_minimum(rate, expected):
    assert adapted_rate(rate, *probe(lambda x: x**2, 3.0, 1.0, rate)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "losses", [(1, 2, 4), (3, 2.9, 1), (3, 2, 1), (2, 2, 2), (math.nan, 1, 0), (math.inf, 1, 0.5)], ids=str
)
def test_rate_stays_uphill_without_curvature_or_without_numbers(losses):
    assert adapted_rate(0.5, *losses) == 0.5


def test_unit_steps_are_adams():
    reference = torch.nn.Parameter(torch.zeros(5))
    optimizer, ours, weights = torch.optim.Adam([reference], lr=0.01), UnitAdam(torch.zeros(5)), torch.zeros(5)
    for gradient in torch.randn(6, 5, generator=torch.Generator().manual_seed(0)):
        reference.grad = gradient.clone()
        optimizer.step()
        weights -= 0.01 * ours.step(gradient)
    assert torch.allclose(weights, reference, atol=1e-7)
