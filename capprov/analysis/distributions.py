"""Document scores before any map: how they are spread, each bin's extremes, and where new documents stand."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy import stats

from capprov.analysis.intervals import LEVEL
from capprov.analysis.maps import Array, Row, nullable
from capprov.files.database import connect
from capprov.schemas.analysis import BAR_WIDTH, HISTOGRAM_REACH

_SUMMARIES = """
WITH documents AS NOT MATERIALIZED (
    SELECT benchmark, bin_id, score::DOUBLE AS score, ln(greatest(token_count, 1)) AS length, token_count FROM scores
),
bins AS (SELECT benchmark, bin_id, avg(score) AS score, avg(length) AS length FROM documents GROUP BY ALL),
whole AS (
    SELECT benchmark, count(*) AS doc_count, avg(score) AS mean_score, stddev_samp(score) AS sd,
        avg((score > 0)::INT) AS positive_share, corr(score, length) AS length_r,
        corr(abs(score), length) AS absolute_length_r, max(token_count) AS most_tokens,
        median(score) AS median_score, mad(score) AS median_deviation
    FROM documents GROUP BY ALL
)
SELECT * FROM whole
JOIN (SELECT benchmark, corr(score, length) AS bin_length_r FROM bins GROUP BY ALL) USING (benchmark)
"""
# Standardised first, because DuckDB takes the tiny moments of raw scores for zero.
_SHAPES = """
SELECT benchmark, skewness((score - mean_score) / nullif(sd, 0)) AS skewness,
    kurtosis((score - mean_score) / nullif(sd, 0)) AS kurtosis
FROM scores JOIN summaries USING (benchmark) GROUP BY ALL
"""
_HISTOGRAMS = f"""
SELECT benchmark,
    (floor(least(greatest(score / sd, {-HISTOGRAM_REACH}), {HISTOGRAM_REACH - BAR_WIDTH}) / {BAR_WIDTH}) + 0.5)
        * {BAR_WIDTH} AS score_in_sd,
    count(*) AS doc_count
FROM scores JOIN summaries USING (benchmark) WHERE sd > 0 GROUP BY ALL ORDER BY ALL
"""
_BY_LENGTH = """
SELECT benchmark, exp(avg(ln(greatest(token_count, 1)))) AS tokens, count(*) AS doc_count, avg(score) AS mean_score,
    stddev_samp(score) / sqrt(count(*)) AS error
FROM scores GROUP BY benchmark, floor(2 * log2(greatest(token_count, 1))) ORDER BY ALL
"""
# `max(x, n)` keeps n rows a group, where a window function would sort every document.
_EXTREMES = """
WITH best AS (
    SELECT scores.* REPLACE (coalesce(exact.score, scores.score) AS score)
    FROM scores LEFT JOIN exact USING (benchmark, doc_id)
),
kept AS (
    SELECT benchmark, topic, format, bin_id, if(score > 0, 'top', 'bottom') AS side,
        max({'size': abs(score), 'doc_id': doc_id, 'token_count': token_count, 'score': score}, $count) AS documents
    FROM best WHERE score <> 0 GROUP BY ALL
)
SELECT * EXCLUDE (size) FROM (
    SELECT * EXCLUDE (documents), generate_subscripts(documents, 1) AS place, unnest(documents, recursive := true)
    FROM kept
)
ORDER BY benchmark, bin_id, side DESC, place
"""


def distribution_tables(files: Sequence[Path]) -> dict[str, list[Row]]:
    """The rows of `score_summaries`, `score_histograms` and `score_by_length`, from files of document scores."""
    with connect({"scores": files}) as db:
        db.execute(f"CREATE TABLE summaries AS {_SUMMARIES}")
        queries = f"SELECT * FROM summaries JOIN ({_SHAPES}) USING (benchmark) ORDER BY 1", _HISTOGRAMS, _BY_LENGTH
        summaries, histograms, bands = (db.sql(query).to_arrow_table().to_pylist() for query in queries)
    for row in summaries:
        row |= {key: nullable(value) for key, value in row.items() if isinstance(value, float)}
    for band in bands:
        if (error := band.pop("error")) is not None:
            margin = stats.t.ppf(0.975, band["doc_count"] - 1) * error
            band |= {"low": band["mean_score"] - margin, "high": band["mean_score"] + margin}
    return {"score_summaries": summaries, "score_histograms": histograms, "score_by_length": bands}


def extreme_documents(files: Sequence[Path], count: int, exact: pa.Table) -> list[Row]:
    """Each bin's most supporting and most opposing documents, by the score in `exact` where it has one.

    One with a negative score never counts as support.
    """
    with connect({"scores": files}) as db:
        db.register("exact", exact)
        return list(db.sql(_EXTREMES, params={"count": count}).to_arrow_table().to_pylist())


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
