"""Shrinks each bin towards what its topic and format predict.

A bin's true mean is a level, plus an effect of its topic, one of its format, and one of its own. Queries and
projections add noise of each of those kinds, and documents add to the last. How large the true effects are is not
known, so the estimate is the posterior mean over a grid of sizes, with a flat prior on each standard deviation.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from capprov.analysis.intervals import LEVEL, moderated_variance
from capprov.analysis.maps import Array, Bins, membership
from capprov.analysis.noise import Evidence, NoisyMap, noisy_map

_AXIS_SIZES, _OWN_SIZES = np.geomspace(0.005, 2, 10), np.geomspace(0.003, 1.5, 32)  # in the map's standard deviations
_FARTHEST_MOVE = 3
"""In standard errors (Efron and Morris 1971). Normal effects would flatten a lone bin that is far from all others."""
NORMAL_MARGIN = stats.norm.ppf((1 + LEVEL) / 2)
POOLING_DRAWS = 500


@dataclass(frozen=True)
class BinNoise:
    """Variances of a map's error."""

    documents: Array  # [bins]
    shared: Array  # from queries and projections: of a topic, of a format and of one bin
    level_margin: float = 0
    """Half the interval of the error that moves all bins alike."""
    unmoderated: Array | float = 0  # `documents`, before each bin borrowed from the others

    @classmethod
    def of(cls, noisy: NoisyMap, bins: Bins) -> "BinNoise":
        shared, level = np.zeros(3), 0.0
        for source in (source for source in noisy.sources.values() if source.shared):
            *parts, alike = _components(source.draws / np.sqrt(len(source.draws)), bins)
            shared += parts
            level += stats.t.ppf((1 + LEVEL) / 2, source.freedom[0]) ** 2 * max(alike, 0)
        for key, rows in noisy.crossings.items():  # counted with each of their sources
            shared -= (-1) ** len(key) * _components(rows, bins)[:3]
        documents = noisy.sources["documents"]
        return cls(moderated_variance(documents)[0], shared.clip(0), level**0.5, documents.variance)


def _positions(bins: Bins) -> list[Array]:
    """Each bin's topic and format as numbers. An axis that has one label leaves the bins nothing to share."""
    axes = [np.unique(labels, return_inverse=True)[1] for labels in (bins.topics, bins.formats)]
    return axes if all(axis.any() for axis in axes) else []


def _components(rows: Array, bins: Bins) -> Array:
    """Variances of a topic, a format, one bin and the level, from rows whose outer products sum to a covariance."""

    def within(groups: Array) -> Array:
        """The summed covariance of the pairs of different bins that share a group, and their number."""
        members = membership(groups)
        return np.array([((rows @ members) ** 2).sum() - squares, (members.sum(0) ** 2).sum() - len(bins)])

    squares = (rows**2).sum()
    related = [within(axis) for axis in _positions(bins)] or [np.zeros(2)] * 2
    total, pairs = within(np.zeros(len(bins), int)) - sum(related)
    level = total / max(pairs, 1)
    topic, format = (total / pairs - level if pairs else 0 for total, pairs in related)
    return np.array([topic, format, squares / len(bins) - topic - format - level, level])


def pooled_columns(evidence: Evidence, bins: Bins) -> dict[str, Array]:
    """The pooled columns of `bin_matrices`. They are NaN for an empty bin, and for all if noise is unmeasured."""
    columns = {name: np.full(len(bins), np.nan) for name in ("score", "zscore", "low", "high")}
    noisy, filled = noisy_map(evidence, POOLING_DRAWS), evidence.filled
    if noisy.is_measured:
        for name, values in pool(noisy.values, BinNoise.of(noisy, bins[filled]), bins[filled]).items():
            columns[name][filled] = values
    return {f"pooled_{name}": values for name, values in columns.items()}


def pool(values: Array, noise: BinNoise, bins: Bins) -> dict[str, Array]:
    """The `score`, `zscore`, `low` and `high` of filled bins."""
    centre, unit = values.mean(), values.std()
    fits = _fits((values - centre) / unit, noise.documents / unit**2, noise.shared / unit**2, bins)
    evidences, means, squares = (np.array(part) for part in zip(*fits, strict=True))
    weights = special.softmax(evidences)
    score, variance = centre + unit * weights @ means, unit**2 * (weights @ squares - (weights @ means) ** 2).clip(0)
    margin = np.hypot(NORMAL_MARGIN * np.sqrt(variance), noise.level_margin)
    low, high = score - margin, score + margin

    # One wild document must not pass for a bin that differs, so here a bin's own spread counts in full.
    error = np.sqrt(np.maximum(noise.documents, noise.unmoderated) + noise.shared.sum())
    apart, alone = np.abs(score - values) > _FARTHEST_MOVE * error, np.hypot(NORMAL_MARGIN * error, noise.level_margin)
    low, high = (
        np.where(apart, np.minimum(low, values - alone), low),
        np.where(apart, np.maximum(high, values + alone), high),
    )
    score = score.clip(values - _FARTHEST_MOVE * error, values + _FARTHEST_MOVE * error)
    # The unit is the spread of the true map. That of the pooled one would blow pure noise up to z again.
    zscore = (score - score.mean()) / np.sqrt(score.var(ddof=1) + variance.mean())
    return {"score": score, "zscore": zscore, "low": low, "high": high}


def _fits(values: Array, documents: Array, shared: Array, bins: Bins) -> Iterator[tuple[float, Array, Array]]:
    """For each size of the bins' own effects: its log posterior weight, and each true mean's first two moments."""
    *axis_noise, cell_noise = shared
    axes, sizes = _positions(bins), _AXIS_SIZES
    if not axes:
        axes, sizes = [np.zeros(len(bins), int)] * 2, np.array([1e-6])
    if axes[0].max() < axes[1].max():  # the longer axis is eliminated, so only the shorter needs a matrix inverse
        axes, axis_noise = axes[::-1], axis_noise[::-1]
    (i, j), (row_noise, column_noise) = axes, axis_noise
    rows, columns = i.max() + 1, j.max() + 1
    row_size, column_size = (grid.reshape(-1, 1) for grid in np.meshgrid(sizes, sizes))  # [pairs of sizes, 1]
    row_variance, column_variance = row_size**2 + row_noise, column_size**2 + column_noise
    row_share, column_share = row_size**2 / row_variance, column_size**2 / column_variance
    for size in _OWN_SIZES:
        # values = a[i] + b[j] + the rest, where a and b hold both effect and noise, and b also the level.
        weights, weighted = np.zeros((2, rows, columns))
        weights[i, j] = precision = 1 / (size**2 + cell_noise + documents)
        weighted[i, j] = precision * values
        row_precision = weights.sum(1) + 1 / row_variance
        pull = weights / row_precision[..., None]
        column_precision = (
            np.diag(weights.sum(0)) + (np.eye(columns) - 1 / columns) / column_variance[..., None] - weights.T @ pull
        )
        b_covariance = np.linalg.inv(column_precision)
        b = np.einsum("pjk,pk->pj", b_covariance, weighted.sum(0) - weighted.sum(1) @ pull)
        a = (weighted.sum(1) - b @ weights.T) / row_precision
        ab_covariance = -pull @ b_covariance
        a_variance = 1 / row_precision - (ab_covariance * pull).sum(2)
        misfit = precision @ values**2 - a @ weighted.sum(1) - b @ weighted.sum(0)
        volume = (rows * np.log(row_variance) + (columns - 1) * np.log(column_variance))[:, 0] - np.log(precision).sum()
        volume += np.log(row_precision).sum(1) + np.linalg.slogdet(column_precision)[1]
        evidence = np.log(size * row_size * column_size)[:, 0] - (misfit + volume) / 2  # the grid is geometric

        own_share = size**2 * precision
        of_a, of_b, of_level = row_share - own_share, column_share - own_share, 1 - column_share
        mean = own_share * values + of_a * a[:, i] + of_b * b[:, j] + of_level * b.mean(1, keepdims=True)
        variance = (
            of_a**2 * a_variance[:, i]
            + of_b**2 * b_covariance[:, j, j]
            + of_level**2 * (b_covariance.mean((1, 2))[:, None] + column_variance / columns)
            + 2 * of_a * of_b * ab_covariance[:, i, j]
            + 2 * of_level * (of_a * ab_covariance.mean(2)[:, i] + of_b * b_covariance.mean(2)[:, j])
            + (row_share * row_noise + column_share * column_noise + size**2 * (1 - own_share))
        )
        shares = special.softmax(evidence)
        yield float(special.logsumexp(evidence)), shares @ mean, shares @ (variance + mean**2)
