"""How large and how skewed the bins of a corpus are, and how much they hold to train on."""

import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from capprov.corpus.writing import write_query
from capprov.files.database import connect
from capprov.schemas import Row
from capprov.schemas.corpus import TEXT_COPIES
from capprov.study.corpus import AxisName
from capprov.study.draws import proportional_quotas
from capprov.study.taxonomy import Taxonomy

EXTREME_BINS = 20
_BINS = """
SELECT coalesce(bin_id, 0), count(*), sum({weight}), coalesce(sum({weight} * token_count), 0),
       coalesce(sum({weight}) FILTER (token_count >= $floor), 0)
FROM manifest GROUP BY ALL
"""


class BinCounts(NamedTuple):
    """Each is indexed by bin_id - 1. The `eligible` documents are those that are long enough to be drawn."""

    documents: np.ndarray
    tokens: np.ndarray
    eligible: np.ndarray


def _bin_sums(db: duckdb.DuckDBPyConnection, weight: str, bins: int, min_tokens: int) -> np.ndarray:
    """Gives [rows and then the three weighted counts, no bin and then the bins]."""
    sums = np.zeros((4, bins + 1))
    for bin_id, *values in db.execute(_BINS.format(weight=weight), {"floor": min_tokens}).fetchall():
        sums[:, bin_id] = values
    return sums


def count_bins(manifests: Sequence[Path], bins: int, min_tokens: int) -> BinCounts:
    with connect({"manifest": manifests}) as db:
        return BinCounts(*_bin_sums(db, "1", bins, min_tokens)[1:, 1:].astype(np.int64))


def gini(counts: np.ndarray) -> float:
    """Over all bins, empty ones included: 0 if they are equal, (n - 1) / n if one holds everything."""
    ordered, n = np.sort(counts).astype(float), len(counts)
    return float((2 * np.arange(1, n + 1) - n - 1) @ ordered / (n * ordered.sum())) if ordered.any() else 0.0


def effective_bins(counts: np.ndarray) -> float:
    """exp(entropy): the number of equal bins that would be as diverse."""
    shares = counts[counts > 0] / counts.sum()
    return float(np.exp(-shares @ np.log(shares))) if len(shares) else 0.0


def compare_fill(eligible: np.ndarray, quota: int) -> tuple[np.ndarray, np.ndarray]:
    """Documents in each bin under an equal quota, and under a proportional draw of as many in all."""
    stratified = np.minimum(eligible, min(quota, int(eligible.max())))
    return stratified, np.array(proportional_quotas(eligible.tolist(), int(stratified.sum())))


def marginals(counts: BinCounts, taxonomy: Taxonomy) -> list[Row]:
    shape = len(taxonomy.topics), len(taxonomy.formats)
    rows = []
    for axis, summed in ((taxonomy.topics, 1), (taxonomy.formats, 0)):
        documents, tokens = (values.reshape(shape).sum(axis=summed) for values in (counts.documents, counts.tokens))
        rows += [
            {"axis": axis.name, "label": slug, "doc_count": documents[i], "token_count": tokens[i]}
            | {"doc_share": _share(documents, i), "token_share": _share(tokens, i)}
            for i, slug in enumerate(axis.slugs)
        ]
    return rows


def _share(counts: np.ndarray, position: int) -> float:
    return float(counts[position] / max(counts.sum(), 1))


def extreme_bins(counts: BinCounts, taxonomy: Taxonomy) -> list[Row]:
    """The lightest include empty bins. Ties go by bin_id."""
    bins = taxonomy.bins
    return [
        {"measure": measure, "side": side, "place": place, "topic": bins[i][0], "format": bins[i][1], "bin_id": i + 1}
        | {"count": values[i], "share": _share(values, i)}
        for measure, values in (("documents", counts.documents), ("tokens", counts.tokens))
        for side, sign in (("heaviest", -1), ("lightest", 1))
        for place, i in enumerate(np.argsort(sign * values, kind="stable")[:EXTREME_BINS].tolist(), 1)
    ]


_LENGTHS = """
WITH histogram AS (
    SELECT CASE grouping(topic, format) WHEN 3 THEN 'corpus' WHEN 1 THEN 'topic' ELSE 'format' END AS axis,
           coalesce(topic, format) AS label, token_count AS tokens, sum({weight}) AS n
    FROM manifest
    GROUP BY GROUPING SETS ((token_count), (topic, token_count), (format, token_count))
), cumulative AS (
    SELECT *, sum(n) OVER (PARTITION BY axis, label ORDER BY tokens) / sum(n) OVER (PARTITION BY axis, label) AS share
    FROM histogram
    WHERE axis = 'corpus' OR label IS NOT NULL
)
SELECT axis, label, sum(n)::BIGINT AS doc_count, sum(n * tokens) / sum(n) AS mean, min(tokens) AS min,
       min(tokens) FILTER (share >= 0.1) AS p10, min(tokens) FILTER (share >= 0.5) AS median,
       min(tokens) FILTER (share >= 0.9) AS p90, min(tokens) FILTER (share >= 0.99) AS p99, max(tokens) AS max
FROM cumulative
GROUP BY axis, label
ORDER BY axis, label
"""


def lengths(db: duckdb.DuckDBPyConnection, weight: str = "1") -> list[Row]:
    """The rows of `corpus_lengths` for the view `manifest`, with the whole corpus first.

    The percentiles are exact, and come from a histogram so that no list of lengths is held.
    """
    return list(db.sql(_LENGTHS.format(weight=weight)).to_arrow_table().to_pylist())


_COPIES = """
WITH manifest AS NOT MATERIALIZED (
    SELECT *, (file_index::BIGINT << 40) + file_row_number AS place FROM read_parquet($files, hive_partitioning = false)
)
SELECT text_hash, arg_min(doc_id, place) AS first_id, arg_min_null(bin_id, place) AS first_bin, count(*) AS copies
FROM manifest
WHERE text_hash IN (SELECT text_hash FROM manifest GROUP BY ALL HAVING count(*) > 1)
GROUP BY text_hash ORDER BY text_hash
"""
_SUMS = """
SELECT coalesce(bin_id, 0), token_count >= $floor, count(*), sum(token_count), sum(worth), sum(worth * token_count)
FROM (
    SELECT bin_id, token_count, IF(coalesce(first_id, doc_id) = doc_id, scale, 0) AS worth
    FROM manifest JOIN files USING (source_file) LEFT JOIN copies USING (text_hash)
    WHERE token_count IS NOT NULL
) GROUP BY ALL
"""


def file_scales(names: Sequence[str], by_folder: Mapping[str, float]) -> pa.Table:
    """How many files like it each file that was read stands for."""
    return pa.table({"source_file": names, "scale": [by_folder.get(posixpath.dirname(name), 1.0) for name in names]})


def supply_rows(
    manifests: Sequence[Path], copies: Path, scales: pa.Table, counts: BinCounts, lengths: Row, min_tokens: int
) -> list[Row]:
    """Writes the table `text_copies` to `copies`, and gives the rows of `corpus_supply`.

    `manifests` are in the order of the corpus, and `lengths` is the whole corpus's row of `corpus_lengths`. Where only
    some documents are labelled, `counts` holds estimates, and those documents divide each bin.
    """
    write_query(_COPIES, manifests, copies, TEXT_COPIES)
    sums = np.zeros((4, len(counts.tokens) + 1, 2))  # [measures, no bin and then the bins, too short or not]
    with connect({"manifest": manifests, "copies": [copies]}, copies.parent) as db:
        for bin_id, drawable, *values in db.register("files", scales).execute(_SUMS, {"floor": min_tokens}).fetchall():
            sums[:, bin_id, int(drawable)] = values
    wholes = [(lengths["doc_count"], counts.documents), (lengths["mean"] * lengths["doc_count"], counts.tokens)]
    sizes = np.array([[max(whole - binned.sum(), 0), *binned] for whole, binned in wholes])
    documents, tokens = np.rint(sums[2:] * (sizes / sums[:2].sum(2).clip(1))[..., None]).astype(int)
    return [
        {"bin_id": bin_id or None, "drawable": bool(drawable)}
        | {"doc_count": documents[bin_id, drawable], "token_count": tokens[bin_id, drawable]}
        for bin_id, drawable in np.argwhere((documents > 0) & (tokens > 0)).tolist()
    ]


# A document that was ruled out has only its first label. Those of that label that were not stand for it too.
_WEIGHTED = """
CREATE VIEW manifest AS
WITH strata AS (
    SELECT {axis} AS stratum, count(*) AS seen, count(*) FILTER (NOT ruled_out) AS whole FROM looked_at GROUP BY ALL
)
SELECT looked_at.*, {documents}::DOUBLE / (SELECT sum(seen) FROM strata) * seen / whole AS weight
FROM looked_at JOIN strata ON {axis} IS NOT DISTINCT FROM stratum
WHERE NOT ruled_out
"""


def estimate_bins(
    slices: Sequence[Path], taxonomy: Taxonomy, first: AxisName, documents: int, min_tokens: int
) -> tuple[dict[str, np.ndarray], list[Row]]:
    """Estimates the columns of `bin_estimates` and the rows of `corpus_lengths` from the labelled `slices`.

    `first` is the axis that all of their documents have, and `documents` is the size of the corpus.
    """
    with connect({"looked_at": slices}) as db:
        db.execute(_WEIGHTED.format(axis=first, documents=documents))
        sums, length_rows = _bin_sums(db, "weight", taxonomy.size, min_tokens), lengths(db, "weight")
        [(looked_at,)] = db.execute("SELECT count(*) FROM looked_at").fetchall()
    documents, shape = round(sums[1].sum()), (len(taxonomy.topics), len(taxonomy.formats))
    # With those in no bin they add up to the corpus, of which a mixture takes what no bin has for a region.
    counts = np.array(proportional_quotas([round(size * 2**20) for size in sums[1].tolist()], documents))[1:]
    seen, sizes, tokens, eligible = sums[:, 1:]
    row_seen, row_size = (values.reshape(shape).sum(int(first == "topic"), keepdims=True) for values in (seen, sizes))
    rates = np.divide(row_seen, row_size, out=np.full(row_seen.shape, looked_at / documents), where=row_seen > 0)
    low, high = size_intervals(seen, np.broadcast_to(rates, shape).ravel() * documents, documents)
    columns = {"labelled": seen, "doc_count": counts, "low": np.minimum(low, counts), "high": np.maximum(high, counts)}
    columns |= {"token_count": tokens, "eligible": np.minimum(eligible, counts)}
    return {name: np.rint(values).astype(np.int64) for name, values in columns.items()}, length_rows


def size_intervals(seen: np.ndarray, drawn: np.ndarray, documents: int) -> tuple[np.ndarray, np.ndarray]:
    """95% intervals for a bin of which `seen` came up among `drawn` documents.

    Clopper and Pearson's, applied to the documents that were not drawn, so it closes when all were.
    """
    from scipy.stats import beta

    rest = np.maximum(documents - drawn, 0)
    scale = np.maximum(rest / documents, 1e-9)  # the rest's own randomness, as a smaller number of draws
    hits, misses = seen * scale, np.maximum(drawn - seen, 0) * scale
    low = np.where(seen > 0, beta.ppf(0.025, np.maximum(hits, 1e-9), misses + 1), 0)
    high = np.where(misses > 1e-6 * scale, beta.ppf(0.975, hits + 1, np.maximum(misses, 1e-9)), 1)
    return np.rint(seen + rest * low).astype(np.int64), np.rint(seen + rest * high).astype(np.int64)
