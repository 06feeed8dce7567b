"""How large and how skewed the bins of a corpus are, and how much they hold to train on."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from capprov.corpus.writing import TableWriter
from capprov.files.database import connect, parquet_paths
from capprov.schemas import Row
from capprov.schemas.corpus import TEXT_COPIES
from capprov.study.corpus import AxisName
from capprov.study.draws import proportional_quotas
from capprov.study.taxonomy import Taxonomy

EXTREME_BINS = 20


@dataclass(frozen=True)
class BinCounts:
    """Each is indexed by bin_id - 1."""

    documents: np.ndarray
    tokens: np.ndarray
    eligible: np.ndarray


def count_bins(manifests: Sequence[Path], bins: int, min_tokens: int) -> BinCounts:
    with connect({"manifest": manifests}) as db:
        rows = db.execute(
            "SELECT bin_id, count(*), sum(token_count), count(*) FILTER (token_count >= $floor) "
            "FROM manifest WHERE bin_id IS NOT NULL GROUP BY bin_id",
            {"floor": min_tokens},
        ).fetchall()
    counts = np.zeros((3, bins), np.int64)
    for bin_id, *values in rows:
        counts[:, bin_id - 1] = values
    return BinCounts(*counts)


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
           coalesce(topic, format) AS label, token_count AS tokens, {documents} AS n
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


def lengths(manifests: Sequence[Path]) -> list[Row]:
    """Exact percentiles, from a histogram so that no list of lengths is held. The whole corpus comes first."""
    with connect({"manifest": manifests}) as db:
        return list(db.sql(_LENGTHS.format(documents="count(*)")).to_arrow_table().to_pylist())


def weighted_lengths(db: duckdb.DuckDBPyConnection) -> list[Row]:
    """Of a view `manifest` whose documents each stand for `weight` of the corpus."""
    return list(db.sql(_LENGTHS.format(documents="sum(weight)")).to_arrow_table().to_pylist())


_COPIES = """
SELECT text_hash, arg_min(doc_id, place) AS first_id, arg_min_null(bin_id, place) AS first_bin, count(*) AS copies
FROM (
    SELECT *, (file_index::BIGINT << 40) + file_row_number AS place FROM read_parquet($files, hive_partitioning = false)
)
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


def write_text_copies(manifests: Sequence[Path], out: Path) -> None:
    """`manifests` are in the order of the corpus."""
    with connect({"manifest": manifests}, out.parent) as db, TableWriter(out, TEXT_COPIES) as writer:
        for piece in db.sql(_COPIES, params={"files": parquet_paths(manifests)}).to_arrow_reader(2**17):
            writer.write(piece)


def file_scales(names: Sequence[str], by_folder: Mapping[str, float]) -> pa.Table:
    """How many files like it each file that was read stands for."""
    scales = [by_folder.get(posixpath.dirname(name), 1.0) for name in names]
    return pa.table({"source_file": names, "scale": scales})


def supply_rows(
    manifests: Sequence[Path], copies: Path, scales: pa.Table, counts: BinCounts, lengths: Row, min_tokens: int
) -> list[Row]:
    """The rows of `corpus_supply`. `lengths` is the whole corpus's row of `corpus_lengths`.

    Where only some documents are labelled, `counts` holds estimates, and those documents divide each bin.
    """
    sums = np.zeros((4, len(counts.tokens) + 1, 2))  # [measures, no bin and then the bins, too short or not]
    with connect({"manifest": manifests, "copies": [copies]}, copies.parent) as db:
        db.register("files", scales)
        for bin_id, drawable, *values in db.execute(_SUMS, {"floor": min_tokens}).fetchall():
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
_BINS = """
SELECT coalesce(bin_id, 0), count(*), sum(weight), sum(weight * token_count),
       coalesce(sum(weight) FILTER (token_count >= $floor), 0)
FROM manifest GROUP BY ALL
"""


@contextmanager
def weighted(slices: Sequence[Path], first_axis: AxisName, documents: int) -> Iterator[duckdb.DuckDBPyConnection]:
    """With the view `manifest`, in which a document's `weight` is how many of the corpus it stands for."""
    with connect({"looked_at": slices}) as db:
        db.execute(_WEIGHTED.format(axis=first_axis, documents=documents))
        yield db


@dataclass(frozen=True)
class Sizes:
    """Each is indexed by bin_id - 1."""

    labelled: np.ndarray
    doc_count: np.ndarray
    low: np.ndarray
    high: np.ndarray
    token_count: np.ndarray
    eligible: np.ndarray


def bin_sizes(db: duckdb.DuckDBPyConnection, shape: tuple[int, int], first: AxisName, floor: int) -> Sizes:
    """`shape` counts the topics and formats."""
    sums = np.zeros((4, shape[0] * shape[1] + 1))
    for bin_id, *values in db.execute(_BINS, {"floor": floor}).fetchall():
        sums[:, bin_id] = values
    documents = round(sums[1].sum())
    # With those in no bin they add up to the corpus, of which a mixture takes what no bin has for a region.
    counts = np.array(proportional_quotas([round(size * 2**20) for size in sums[1].tolist()], documents))[1:]
    seen, sizes, tokens, eligible = sums[:, 1:]
    along = 1 if first == "topic" else 0
    row_seen, row_size = (values.reshape(shape).sum(along, keepdims=True) for values in (seen, sizes))
    [(looked_at,)] = db.execute("SELECT count(*) FROM looked_at").fetchall()
    rates = np.divide(row_seen, row_size, out=np.full(row_seen.shape, looked_at / documents), where=row_seen > 0)
    low, high = size_intervals(seen, np.broadcast_to(rates, shape).ravel() * documents, documents)
    whole = (np.rint(values).astype(np.int64) for values in (tokens, np.minimum(eligible, counts)))
    return Sizes(seen.astype(np.int64), counts, np.minimum(low, counts), np.maximum(high, counts), *whole)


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
