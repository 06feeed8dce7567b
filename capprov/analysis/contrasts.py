"""How maps differ: correlations, Delta, gaps, register loading and leverage.

`low` and `high` resample bins, as the paper's intervals do. That shows how much a figure rests on a few bins, but
misses noise that moves a whole topic or format, as that of queries and projections does. `noise_low` and `noise_high`
cover the three sources of noise, and so do `p_value` and `q_value`.
"""

from collections.abc import Iterator, Mapping
from itertools import compress

import numpy as np
from scipy import sparse

from capprov.analysis.intervals import adjusted, intervals
from capprov.analysis.maps import FEWEST_BINS, Array, Bins, Row, nullable, pearson, spearman, values_at
from capprov.analysis.noise import NoisyMap, chunks, combine, each_and_the_rest
from capprov.analysis.true_maps import difference_q_values, reliability_roots, true_deltas

Maps = Mapping[str, Array]
"""z by name, over the same bins."""

PRESCRIPTIVE = (
    "documentation",
    "knowledge_article",
    "academic_writing",
    "legal_notices",
    "news_org",
    "structured_data",
)
INTERPERSONAL = (
    "personal_blog",
    "about_pers",
    "comment_section",
    "q_a_forum",
    "customer_support",
    "user_review",
    "creative_writing",
    "audio_transcript",
)


def _bin_weights(bins: int, draws: int, seed: int, maps: int = 1) -> Iterator[Array]:
    """Chunks [draws, bins] of how often each bin is drawn."""
    rng = np.random.default_rng([seed, 4])
    return (rng.multinomial(bins, np.full(bins, 1 / bins), size) for size in chunks(draws, bins * maps))


def _percentiles(draws: Array) -> Row:
    defined = draws[np.isfinite(draws)]
    low, high = np.quantile(defined, [0.025, 0.975]) if len(defined) else (None, None)
    return {"low": nullable(low), "high": nullable(high)}


def _stack(maps: Maps) -> tuple[list[str], Array, Array]:
    """The maps that vary, in an order that is not the caller's, as [maps, bins], and the bins that all of them fill."""
    names = sorted(maps)
    z = np.array([maps[name] for name in names])
    varies = np.isfinite(z).any(1)
    return list(compress(names, varies)), z[varies], np.isfinite(z[varies]).all(0)


def correlations(maps: Maps, draws: int = 1000, seed: int = 0, halves: Maps | None = None) -> list[Row]:
    """Every ordered pair; with no draws, no intervals. `halves` holds each map [2, bins] from disjoint documents."""
    names, found = sorted(maps), {}
    z, split = np.array([maps[name] for name in names]), halves and np.array([halves[name] for name in names])
    weights = [chunk.astype(np.uint8) for chunk in _bin_weights(z.shape[1], draws, seed)]
    for at, name in enumerate(names):
        columns = {"pearson": pearson(z[at], z[at:]), "spearman": spearman(z[at], z[at:])}
        if isinstance(split, np.ndarray):
            columns["cross_half"] = pearson(split[at], split[at:, ::-1]).mean(1)
        spreads = np.concatenate([_resampled_pearson(z[at], z[at:], chunk) for chunk in weights]) if weights else None
        for offset, other in enumerate(names[at:]):
            ends = _percentiles(spreads[:, offset]) if offset and spreads is not None else {}
            found[name, other] = found[other, name] = values_at(columns, offset) | ends
    return [{"benchmark": a, "other": b, **found[a, b]} for a in maps for b in maps]


def _resampled_pearson(first: Array, others: Array, weights: Array) -> Array:
    """[draws, others], from weighted moments, which take one matrix product. z is centred, so nothing cancels."""
    both = np.isfinite(first) & np.isfinite(others)
    x, y = np.where(both, first, 0), np.where(both, others, 0)
    moments = np.concatenate([both, x, y, x * x, y * y, x * y]).T
    count, sx, sy, sxx, syy, sxy = np.split(weights @ moments, 6, axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        r = (count * sxy - sx * sy) / np.sqrt((count * sxx - sx**2) * (count * syy - sy**2))
    return np.where((weights > 0) @ both.T.astype(np.float32) >= FEWEST_BINS, np.clip(r, -1, 1), np.nan)


def _delta(z: Array, weights: Array, members: sparse.csr_array | None = None) -> Array:
    """Delta [draws, maps] of `z` [(draws,) maps, bins] under bin weights, on the grid or on the members' marginal."""
    if members is not None:
        sizes = weights @ members
        sums = ((weighted := z * weights[:, None]).reshape(-1, z.shape[-1]) @ members).reshape(*weighted.shape[:2], -1)
        z, weights = sums / np.maximum(sizes, 1)[:, None], sizes > 0
    count, shares = z.shape[-2], (weights / weights.sum(-1, keepdims=True))[:, None]
    residuals = (z - (z * shares).sum(-1, keepdims=True)) * np.sqrt(shares)
    with np.errstate(invalid="ignore", divide="ignore"):
        units = residuals / np.linalg.norm(residuals, axis=-1, keepdims=True)
    own = np.einsum("dmb,db->dm", units, units.sum(1)) - 1  # each map's r with all the others, summed
    among_others = (own.sum(-1, keepdims=True) - 2 * own) / ((count - 1) * (count - 2))
    return np.where(((weights > 0).sum(-1) >= FEWEST_BINS)[:, None], among_others - own / (count - 1), np.nan)


def _levels(bins: Bins) -> dict[str, sparse.csr_array | None]:
    """The grid, and the members of each marginal that has enough labels for a correlation."""
    return {"grid": None} | {axis: members for axis, _, members in bins.marginals(FEWEST_BINS)}


def deltas(maps: Maps, bins: Bins, draws: int = 1000, seed: int = 0) -> list[Row]:
    """Each map's Delta on the grid and on each marginal, over the bins that all maps fill. It takes three maps.

    The permutation test is the paper's. It holds only if bins are independent and all maps are equally noisy.
    """
    names, z, common = _stack(maps)
    if len(names) < 3 or common.sum() < FEWEST_BINS:
        return []
    z, bins = z[:, common], bins[common]
    levels = _levels(bins)
    resampled: dict[str, list[Array]] = {level: [] for level in levels}
    permuted: dict[str, list[Array]] = {level: [] for level in levels}
    rng = np.random.default_rng([seed, 5])
    for weights in _bin_weights(len(bins), draws, seed, len(names)):
        shuffled = rng.permuted(np.broadcast_to(z, (len(weights), *z.shape)), axis=1)
        for level, members in levels.items():
            resampled[level].append(_delta(z, weights, members))
            permuted[level].append(_delta(shuffled, np.ones_like(weights), members))
    rows = []
    for level, members in levels.items():
        observed = _delta(z, np.ones((1, len(bins))), members)[0]
        spread, as_high = np.concatenate(resampled[level]), (np.concatenate(permuted[level]) >= observed - 1e-12).sum(0)
        for name in filter(names.__contains__, maps):
            at = names.index(name)
            if np.isfinite(observed[at]):
                test = {"delta": float(observed[at]), "permutation_p": float(1 + as_high[at]) / (1 + draws)}
                rows.append({"benchmark": name, "level": level, **test, **_percentiles(spread[:, at])})
    return rows


def delta_noise(maps: Mapping[str, NoisyMap], bins: Bins) -> dict[tuple[str, str], Row]:
    """By map and level: the test of each Delta that can have one. `maps` hold z over the filled `bins`."""
    found: dict[tuple[str, str], Row] = {}
    for level, members in _levels(bins).items() if len(maps) > 2 and len(bins) >= FEWEST_BINS else ():
        if rows := true_deltas([z if members is None else z.averaged(members) for z in maps.values()]):
            q_values = adjusted(np.array([row["p_value"] for row in rows]))
            for name, row, q_value in zip(maps, rows, q_values, strict=True):
                found[name, level] = {key: nullable(value) for key, value in (row | {"q_value": q_value}).items()}
    return found


def _resampled_mean(values: Array, draws: int, rng: np.random.Generator) -> Array:
    """Draws [draws, ...] of the mean over the first axis; NaN for a single value, which has no spread to show."""
    count = len(values)
    if count == 1:
        return np.full((draws, *values.shape[1:]), np.nan)
    return rng.multinomial(count, np.full(count, 1 / count), draws) @ values / count


def gaps(maps: Maps, bins: Bins, draws: int = 1000, seed: int = 0) -> list[Row]:
    """For each map, topic and format: the mean over its bins of z minus the other maps' mean z."""
    names, z, common = _stack(maps)
    if len(names) < 2 or not common.any():
        return []
    z, bins = z[:, common], bins[common]
    differences = (z - (z.sum(0) - z) / (len(names) - 1)).T
    rng = np.random.default_rng([seed, 6])
    rows: dict[str, list[Row]] = {name: [] for name in maps}
    for axis, labels, members in bins.marginals():
        for label, inside in zip(labels, members.T.tolil().rows, strict=True):
            spread = _resampled_mean(differences[inside], draws, rng)
            for at, name in enumerate(names):
                gap = {"gap": float(differences[inside, at].mean()), **_percentiles(spread[:, at])}
                rows[name].append({"benchmark": name, "axis": axis, "label": label, **gap})
    return [row for own in rows.values() for row in own]


def gap_noise(maps: Mapping[str, NoisyMap], bins: Bins) -> dict[tuple[str, str, str], Row]:
    """By map, axis and label: the interval and test of each gap. `maps` hold z over the filled `bins`."""
    found: dict[tuple[str, str, str], Row] = {}
    if (count := len(maps)) < 2:
        return found
    roots, with_errors = reliability_roots(list(maps.values()))
    shifts = (roots - (roots.sum() - roots) / (count - 1)) / (roots.sum() or 1)  # as in `true_terms`
    for axis, labels, members in bins.marginals():
        sides = (each_and_the_rest([z.averaged(members) for z in side]) for side in (maps.values(), with_errors))
        for name, shift, observed, true in zip(maps, shifts, *sides, strict=True):
            weights = np.array([1, -1 / (count - 1)])
            gap = combine(list(zip(weights, observed, strict=True)))
            q_values = difference_q_values(gap.values, combine(list(zip(weights - shift, true, strict=True))))
            columns = {**intervals(gap).columns("noise_"), "q_value": q_values}
            found |= {(name, axis, label): values_at(columns, at) for at, label in enumerate(labels)}
    return found


def _registers(z: Array, bins: Bins) -> list[Array]:
    """Marks the filled bins of the prescriptive formats, and those of the interpersonal ones."""
    return [np.isin(bins.formats, formats) & np.isfinite(z) for formats in (PRESCRIPTIVE, INTERPERSONAL)]


def register_loading(z: Array, bins: Bins) -> float | None:
    """Mean z of the prescriptive formats' bins minus the interpersonal formats'; None if either has no filled bin."""
    formal, personal = _registers(z, bins)
    return float(z[formal].mean() - z[personal].mean()) if formal.any() and personal.any() else None


def register_rows(name: str, z: Array, noisy: NoisyMap, bins: Bins, draws: int = 1000, seed: int = 0) -> list[Row]:
    """The register loading with both its intervals, if the map has one. `z` and its noise are over the filled bins."""
    if (loading := register_loading(z, bins)) is None:
        return []
    rng, (formal, personal) = np.random.default_rng([seed, 7]), _registers(z, bins)
    spread = _resampled_mean(z[formal], draws, rng) - _resampled_mean(z[personal], draws, rng)
    noise = intervals(noisy.weighted((formal / formal.sum() - personal / personal.sum())[:, None]))
    return [{"benchmark": name, "loading": loading, **_percentiles(spread), **values_at(noise.columns("noise_"), 0)}]


def leverage(maps: Maps, bins: Bins) -> list[Row]:
    """Each map's heaviest bin, and its statistics when that bin is left out of all maps. z keeps its unit."""
    names, z, common = _stack(maps)
    rows = []
    for name in filter(names.__contains__, maps):
        squares = np.nan_to_num((maps[name] - np.nanmean(maps[name])) ** 2)
        heaviest = int(squares.argmax())
        kept = np.arange(len(bins)) != heaviest
        row = {
            "benchmark": name,
            "topic": bins.topics[heaviest],
            "format": bins.formats[heaviest],
            "variance_share": float(squares[heaviest] / squares.sum()),
            "delta_without": None,
            "mean_r_without": None,
            "register_loading_without": register_loading(maps[name][kept], bins[kept]),
        }
        at, rest = names.index(name), z[:, common & kept]
        if len(names) > 1:
            row["mean_r_without"] = nullable(pearson(z[at, kept], np.delete(z, at, axis=0)[:, kept]).mean())
        if len(names) > 2 and rest.shape[1] >= FEWEST_BINS:
            row["delta_without"] = nullable(_delta(rest, np.ones((1, rest.shape[1])))[0, at])
        rows.append(row)
    return rows
