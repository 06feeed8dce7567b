"""Contrast statistics over maps, such as bin-score files from different studies, models or corpora."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from capprov.analysis import contrasts
from capprov.analysis.bin_files import read_bin_files
from capprov.analysis.maps import FEWEST_BINS, Bins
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
