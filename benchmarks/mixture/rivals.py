"""The mixtures that `capprov mix` has to beat. Each rival scores regions, and our rule turns that into weights."""

import numpy as np
from scipy import stats

from benchmarks.retraining.truth import PAGES_IN_A_MIXTURE
from capprov.mixing.weights import mixture_weights

MAX_REPEATS = 4


class Groups:
    """The corpus's pages, grouped by a label of each."""

    def __init__(self, labels):
        self.labels, positions = np.unique(labels, axis=0, return_inverse=True)
        self.pages = np.split(np.argsort(positions, kind="stable"), np.bincount(positions).cumsum()[:-1])
        self.sizes = np.array([len(pages) for pages in self.pages])
        self.natural = self.sizes / self.sizes.sum()

    def draw(self, weights, count, seed):
        """Positions in the corpus. No page repeats before its group is used up, and a seed fixes their order."""
        rng = np.random.default_rng(seed)
        counts = np.diff(np.floor(np.cumsum([0, *weights]) / weights.sum() * count + rng.random())).astype(int)
        chosen = [np.resize(rng.permutation(pages), n) for pages, n in zip(self.pages, counts, strict=True)]
        return np.concatenate(chosen).tolist()

    def capped(self, logits):
        return mixture_weights(self.sizes, PAGES_IN_A_MIXTURE, MAX_REPEATS, logits, self.sizes > 0)

    def by_our_rule(self, page_scores, strength):
        return self.capped(strength * np.arcsinh(stats.zscore([page_scores[own].mean() for own in self.pages])))


def axes_of(bins):
    """For topics and for formats: [bins, labels], 0 or 1."""
    return [side[:, None] == np.unique(side) for side in bins.labels.T]


def proxy_weights(bins, count):
    """Products of Dirichlet draws over topics and over formats, from peaked to even."""
    rng, found = np.random.default_rng(0), []
    for concentration in np.exp(rng.uniform(np.log(0.1), np.log(2), count)):
        shares = [axis @ rng.dirichlet(np.full(axis.shape[1], concentration)) for axis in axes_of(bins)]
        found.append(bins.capped(np.log(np.maximum(shares, 1e-9)).sum(0)))
    return np.array(found)


def regression_scores(bins, proxies, losses):
    """After RegMix (Liu et al. 2024): how much more of each page lowers the loss, by a fit to the proxies' losses.

    The fit is a ridge regression on the roots of the topics' and formats' shares, with the penalty that leaving one
    out prefers. There are too few proxies for trees, or for a term for each bin.
    """
    members = np.hstack(axes_of(bins))
    x, y = (roots := np.sqrt(proxies @ members)) - roots.mean(0), losses - losses.mean()
    fits = [np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T) for penalty in np.geomspace(1e-3, 10, 13)]
    best = min(fits, key=lambda fit: (((y - x @ fit @ y) / (1 - 1 / len(y) - np.diag(x @ fit))) ** 2).sum())
    slopes, scores = members @ (best @ y / np.sqrt(bins.natural @ members)), np.zeros(bins.sizes.sum())
    scores[np.concatenate(bins.pages)] = -slopes.repeat(bins.sizes)
    return scores
