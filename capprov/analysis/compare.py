"""Compares the maps of different studies: contrasts of their bin-score files, and which regions moved between two."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from capprov.analysis import contrasts
from capprov.analysis.bin_files import read_bin_files
from capprov.analysis.intervals import LEVEL, intervals
from capprov.analysis.maps import FEWEST_BINS, Bins, membership, values_at
from capprov.analysis.noise import Evidence, noisy_map
from capprov.analysis.reliability import assess
from capprov.messages import CapprovError
from capprov.schemas import Row

_MOST_DRAWS, _MOST_DRAWN_BINS = 1_000_000, 600_000_000


def compare_files(
    paths: Sequence[str], draws: int = 10_000, seed: int = 0, encoding: str | None = None
) -> dict[str, Any]:
    """What `capprov compare --json` prints. Neither the order of the files nor that of their rows changes a number."""
    files = read_bin_files([str(path) for path in paths], encoding)
    return compare_maps(files.maps, files.bins, {}, draws, seed) | {"notes": files.notes}


def compare_maps(
    maps: contrasts.Maps, bins: Bins, tests: Mapping[tuple[str, str], Row], draws: int, seed: int
) -> dict[str, Any]:
    """The contrast statistics of the maps, nested by name. `tests` are those of `delta_noise`.

    Without one a Delta has no `p_value`, since scores alone cannot tell a map that differs from a noisier one.
    """
    if draws > (most := min(_MOST_DRAWS, _MOST_DRAWN_BINS // len(bins))):
        raise CapprovError(f"--draws: with {len(bins):,} bins the limit is {most:,}")
    for a, b in combinations(maps, 2):
        if (shared := int(np.isfinite(maps[a] + maps[b]).sum())) < FEWEST_BINS:
            raise CapprovError(
                f"{a} and {b} have {shared} bins in common, too few to compare. Is the taxonomy the same?"
            )
    result: dict[str, Any] = {
        "pearson": {name: {} for name in maps},
        "spearman": {name: {} for name in maps},
        "delta": {"grid": {}, "topic": {}, "format": {}},
        "register_loading": {name: contrasts.register_loading(z, bins) for name, z in maps.items()},
        "leverage": {row.pop("benchmark"): row for row in contrasts.leverage(maps, bins)},
        "gap": {"topic": {}, "format": {}},
        "bins": {name: int(np.isfinite(z).sum()) for name, z in maps.items()},
        "notes": [],
    }
    for row in contrasts.correlations(maps, draws=0):
        for kind in ("pearson", "spearman"):
            result[kind][row["benchmark"]][row["other"]] = row[kind]
    for row in contrasts.deltas(maps, bins, draws, seed):
        found = {"value": row["delta"], "low": row["low"], "high": row["high"]}
        found["p_value"] = tests.get((row["benchmark"], row["level"]), {}).get("p_value")
        result["delta"][row["level"]][row["benchmark"]] = found | {"permutation_p": row["permutation_p"]}
    for row in contrasts.gaps(maps, bins, draws, seed):
        found = {"value": row["gap"], "low": row["low"], "high": row["high"]}
        result["gap"][row["axis"]].setdefault(row["benchmark"], {})[row["label"]] = found
    return result


_LEAST_RELIABILITY = 0.25
"""Below it, the spread of the true map is too unsure to divide by."""


def movement(first: Evidence, second: Evidence, bins: Bins, draws: int, seed: int) -> Iterator[Row]:
    """A row for each bin, topic and format. Each map is in standard deviations of itself without noise.

    Two models' scores have no common scale, and a noisier map must not look flatter. The difference is resampled as
    one map, so the noise that the two have in common cancels.
    """
    _require_same_design(first, second)
    units = [_true_spread(side, draws, seed) for side in (first, second)]

    def difference(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        return after / units[1] - before / units[0]

    paired = Evidence(
        replace(first.blocks, sums=difference(first.blocks.sums, second.blocks.sums)),
        difference(first.queries, second.queries),
        difference(first.projections, second.projections),
    )
    if first.cells is not None and second.cells is not None:
        paired = replace(paired, cells=difference(first.cells, second.cells))
    bins, noisy = bins[first.filled], noisy_map(paired, draws, seed).rescaled(1)
    before = first.blocks.sums.sum(0)[first.filled] / first.blocks.counts.sum(0)[first.filled] / units[0]
    levels = [("bin", bins.rows({}), membership(np.arange(len(bins))))]
    for axis, labels, members in bins.marginals():
        if len(labels) < len(bins):
            levels.append((axis, [{axis: label} for label in labels], members))
    for level, places, members in levels:
        own = noisy if level == "bin" else noisy.averaged(members)
        start, found = (before - before.mean()) @ members / members.sum(0), intervals(own)
        columns = {"first": start, "second": start + own.values, "difference": own.values, **found.columns()}
        columns["moved"] = found.q_value < 1 - LEVEL
        yield from ({"level": level, **place, **values_at(columns, at)} for at, place in enumerate(places))


def _require_same_design(first: Evidence, second: Evidence) -> None:
    if not np.array_equal(first.blocks.counts, second.blocks.counts):
        raise CapprovError(
            "the studies' samples differ, or one has it as a probe. Give both the same corpus, labels and sample, "
            "and if their tokenizers differ also corpus.token_count: estimate."
        )
    for part in ("queries", "projections"):
        if len(set(counts := [len(getattr(side, part)) for side in (first, second)])) > 1:
            raise CapprovError(f"one study has {counts[0]:,} {part} and the other {counts[1]:,}. Give both the same.")


def _true_spread(evidence: Evidence, draws: int, seed: int) -> float:
    noisy = noisy_map(evidence, draws, seed)
    if not noisy.is_measured:
        raise CapprovError("its noise cannot be measured. It needs two bins, and two documents in a bin.")
    return float(noisy.values.std(ddof=1) * np.sqrt(max(assess(noisy).reliability or 0, _LEAST_RELIABILITY)))
