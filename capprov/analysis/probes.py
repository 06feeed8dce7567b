"""What benchmarks and probes have in common: consensus bins, recurrent documents and clusters of profiles."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from capprov.analysis.design import STRONG
from capprov.analysis.maps import Array, Bins, Row, nullable, pearson
from capprov.files.database import connect

CLUSTER_R = 0.5
RECURRENT_Z = 2.0

_RECURRENT = f"""
WITH lists AS (SELECT * FROM top_documents WHERE side = 'top' AND score > 0 AND list_contains($voters, benchmark)),
sizes AS (SELECT benchmark, count(DISTINCT query_id) AS queries FROM top_documents GROUP BY ALL),
support AS (
    SELECT benchmark, doc_id, topic, format, bin_id, sum(1 / log2(1 + place)) / any_value(queries) AS support
    FROM lists JOIN sizes USING (benchmark) GROUP BY ALL
),
standardized AS (
    SELECT *, (support - avg(support) OVER own) / nullif(stddev_samp(support) OVER own, 0) AS z
    FROM support WINDOW own AS (PARTITION BY benchmark)
)
SELECT doc_id, topic, format, bin_id, list(benchmark ORDER BY benchmark) AS benchmarks, sum(z) AS recurrence
FROM standardized WHERE z >= {RECURRENT_Z} GROUP BY ALL HAVING count(*) >= 2
ORDER BY count(*) DESC, recurrence DESC, doc_id
"""


def consensus_bins(maps: Mapping[str, Array], bins: Bins) -> list[Row]:
    """Bins in order of the maps with positive z, then those with z of at least 1, then mean z. It takes two maps."""
    z = np.array([values for values in maps.values() if np.isfinite(values).any()])
    if len(z) < 2:
        return []
    filled = np.isfinite(z).all(0)
    z = np.ascontiguousarray(z.T[filled])  # [bins, maps]
    votes = {"positive": (z > 0).sum(1), "strong": (z >= STRONG).sum(1)}
    rows = bins[filled].rows({**votes, "mean_z": z.mean(1), "sd_z": z.std(1, ddof=1)})
    rows.sort(key=lambda row: (-row["positive"], -row["strong"], -row["mean_z"]))
    return [{"place": place, **row} for place, row in enumerate(rows, 1)]


def profile_clusters(maps: Mapping[str, Array]) -> list[Row]:
    """Average linkage on 1 - r, in the dendrogram's order. A correlation that is undefined counts as 0."""
    names, z = list(maps), np.array(list(maps.values()))
    if len(names) == 1:
        return [{"benchmark": names[0], "position": 0, "cluster": 1, "mean_r": None}]
    r = np.array([pearson(own, z) for own in z])
    tree = hierarchy.linkage(squareform(1 - np.nan_to_num(r), checks=False), "average", optimal_ordering=True)
    order, labels = hierarchy.leaves_list(tree), hierarchy.fcluster(tree, 1 - CLUSTER_R, "distance")
    clusters = list(dict.fromkeys(labels[order]))
    return [
        {
            "benchmark": names[at],
            "position": position,
            "cluster": clusters.index(labels[at]) + 1,
            "mean_r": nullable(np.delete(r[at], at).mean()),
        }
        for position, at in enumerate(order)
    ]


def recurrent_documents(files: Sequence[Path], voters: Collection[str]) -> list[Row]:
    """Documents that strongly support two or more query sets, from files of each query's top documents.

    A query gives its document at place k the weight 1 / log2(1 + k). The mean over a set's queries is standardised
    among the documents that any of them lists, and strong means a z of at least 2.
    """
    with connect({"top_documents": files}) as db:
        return db.sql(_RECURRENT, params={"voters": list(voters)}).to_arrow_table().to_pylist()
