"""What the scores of new documents say of them, and of the data sets that they come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import stats

from capprov.analysis.intervals import LEVEL
from capprov.analysis.maps import Array
from capprov.files.database import connect


class Percentiles:
    """Gives the percentiles of new scores among the study's own. Of equal scores, half count as below."""

    def __init__(self, files: Sequence[Path], benchmark: str) -> None:
        with connect({"scores": files}) as db:
            self._scores = np.sort(
                db.execute("SELECT score FROM scores WHERE benchmark = ?", [benchmark]).df()["score"]
            )

    def __call__(self, scores: Array) -> Array:
        below, up_to = self._scores.searchsorted(scores, "left"), self._scores.searchsorted(scores, "right")
        return 50 * (below + up_to) / len(self._scores)


@dataclass
class SetScores:
    """Running sums over one data set's documents, for one benchmark."""

    sums: Array  # [1 + query groups, projections]
    count: int = 0
    squares: float = 0
    percentiles: float = 0

    def add(self, scores: Array, percentiles: Array) -> None:
        """`scores` is [documents, 1 + query groups, projections]."""
        self.sums, self.count = self.sums + scores.sum(0, dtype=float), self.count + len(scores)
        self.squares += float((scores[:, 0].mean(1, dtype=float) ** 2).sum())
        self.percentiles += float(percentiles.sum())


def mean_with_interval(own: SetScores, less: SetScores | None = None) -> tuple[float | None, ...]:
    """A data set's mean score, or its lead over another, and the interval's ends.

    Documents, queries and projections each add a variance. The two sets meet the same queries and projections, so
    what those do to both cancels. Where sources interact, that is counted with each, and the interval errs wide.
    """
    sets = [own, less] if less else [own]
    if not all(one.count for one in sets):
        return None, None, None
    means = own.sums / own.count - (less.sums / less.count if less else 0)
    value = float(means[0].mean())
    if any(one.count < 2 for one in sets):
        return value, None, None
    parts = [
        (units.var(ddof=1) / len(units), len(units) - 1) for units in (means[0], means[1:].mean(1)) if len(units) > 1
    ]
    for one in sets:
        scatter = max(one.squares - one.sums[0].mean() ** 2 / one.count, 0)
        parts.append((scatter / (one.count - 1) / one.count, one.count - 1))
    if not (variance := sum(part for part, _ in parts)):
        return value, value, value
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)  # Satterthwaite
    margin = float(stats.t.ppf((1 + LEVEL) / 2, freedom) * np.sqrt(variance))
    return value, value - margin, value + margin
