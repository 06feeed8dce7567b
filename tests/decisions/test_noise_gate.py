"""When a map is sound enough for a mixture to move."""

import numpy as np
import pytest
from analysis_support import evidence_of, grid, simulate

from capprov.analysis.support import region_scores

BINS = grid(20, 20)


def moves(seed, planted):
    scores = simulate(np.random.default_rng(seed), np.zeros(len(BINS)), projections=8, query=0.3, projection=0.3)
    scores[..., 7] += planted
    return not region_scores(evidence_of(scores), BINS, np.eye(len(BINS)), "bin").too_noisy


@pytest.mark.parametrize(("planted", "expected"), [([6, 7, 7, 10], True), ([0, 0, 0, 30], False), (0, False)])
def test_a_bin_of_strong_documents_counts_and_one_wild_document_does_not(planted, expected):
    assert sum(moves(seed, planted) == expected for seed in range(5)) >= 4
