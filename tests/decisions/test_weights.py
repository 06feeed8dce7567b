"""The solver of mixtures, against a general one, and how it treats noise."""

import numpy as np
import pytest
from analysis_support import evidence_of, grid, simulate
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special

from capprov import CapprovError
from capprov.analysis.support import region_scores
from capprov.mixing.weights import averaged_where_alike, mixture_weights


@st.composite
def requests(draw, most=60):
    rng, count = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.integers(2, most))
    available = np.ceil(np.exp(rng.normal(8, draw(st.sampled_from([0.1, 1, 4])), count))).astype(int)
    repeats, movable = draw(st.sampled_from([0.5, 1, 2.5, 40])), rng.random(count) < 0.9
    budget = max(int(draw(st.sampled_from([1e-3, 0.2, 0.9, 1])) * repeats * available.sum()), 1)
    pull = draw(st.sampled_from([0.1, 1, 10])) * rng.normal(size=count)
    kinds = draw(st.lists(st.sampled_from([-1, -0.3, 0, 1]), max_size=3))
    protected = [kind * pull / pull.std() + draw(st.sampled_from([0, 1])) * rng.normal(size=count) for kind in kinds]
    return available, budget, repeats, pull, movable, protected


@settings(max_examples=300)
@given(requests())
def test_every_constraint_holds(request):
    available, budget, repeats, pull, movable, protected = request
    weights, natural = mixture_weights(*request), available / available.sum()
    assert weights.sum() == pytest.approx(1, abs=1e-9) and (weights >= 0).all()
    assert (weights * budget <= repeats * available * (1 + 1e-9)).all()
    assert np.array_equal(weights[~movable], natural[~movable])
    assert all((weights - natural) @ z >= -1e-12 for z in protected)
    assert (weights - natural) @ pull >= -1e-4


@pytest.mark.parametrize("seed", range(8))
def test_it_is_the_optimum_that_a_general_solver_finds(seed):
    rng = np.random.default_rng(seed)
    available, pull = rng.integers(100, 1000, 12), rng.normal(size=12)
    natural, guards = available / available.sum(), [rng.normal(size=12) - pull, rng.normal(size=12)]
    rules = [optimize.LinearConstraint(np.ones(12), 1, 1), *(optimize.LinearConstraint(z, z @ natural) for z in guards)]
    best = optimize.minimize(
        lambda w: special.rel_entr(w, natural).sum() - w @ pull,
        natural,
        bounds=optimize.Bounds(1e-9, 1.5 * natural),
        constraints=rules,
        tol=1e-12,
    )
    ours = mixture_weights(available, int(available.sum()), 1.5, pull, np.ones(12, bool), guards)
    assert ours == pytest.approx(best.x, abs=1e-4)


def test_a_budget_past_the_repeats_is_refused_with_the_most_that_fits():
    with pytest.raises(CapprovError, match=r"max-repeats cannot be kept.*at most 600 tokens"):
        mixture_weights(np.array([100, 200]), 601, 2, np.zeros(2), np.ones(2, bool))


def scores_of(seed, truth, level="bin"):
    bins, evidence = grid(6, 6), evidence_of(simulate(np.random.default_rng(seed), truth))
    members = np.eye(36) if level == "bin" else bins.members(level)[1]
    return region_scores(evidence, bins, 1000 * members, level)


@pytest.mark.parametrize("level", ["bin", "topic"])
def test_pure_noise_is_rarely_acted_on(level):
    assert sum(not scores_of(seed, np.zeros(36), level).too_noisy for seed in range(40)) <= 3


@pytest.mark.parametrize("sign", [1, -1])
def test_only_the_bin_that_stands_out_has_a_lead(sign):
    leads = [scores_of(seed, sign * 8.0 * (np.arange(36) == 7)).lead for seed in range(10)]
    assert all(sign * lead[7] > 3 for lead in leads) and sum(np.count_nonzero(lead) == 1 for lead in leads) >= 8


def test_the_bins_of_a_topic_that_stands_out_lead_alike():
    lead = scores_of(0, np.repeat([0, 3.0, 0, 0, 0, 0], 6)).lead.reshape(6, 6)
    assert (lead[1] > 1).all() and not np.delete(lead, 1, axis=0).any()


def test_protection_moves_regions_without_a_lead_alike():
    rng = np.random.default_rng(0)
    available, pull, z = rng.integers(100, 1000, 12), np.array([2.0, 2, 1] + [0] * 9), rng.normal(size=12)
    z[:2] = -2
    weights = mixture_weights(
        available, 1000, 40, pull, np.ones(12, bool), [averaged_where_alike(z, available, [pull])]
    )
    ratios = weights / (natural := available / available.sum())
    assert np.ptp(ratios[3:]) < 1e-9 < np.ptp(ratios) and 0 <= (weights - natural) @ z < 1e-4
