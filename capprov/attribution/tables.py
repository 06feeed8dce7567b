"""Score arrays as tables. This module imports no torch."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capprov.files.database import connect
from capprov.messages import CapprovError
from capprov.schemas.attribution import DOCUMENT_SCORES, TOP_DOCUMENTS


def score_table(documents: pa.Table, benchmark: str, scores: np.ndarray) -> pa.Table:
    """Rows of `document_scores` from working-set rows and their [documents, projections] scores.

    A document that the model did not read has no row.
    """
    read = documents["scored_tokens"].to_numpy() > 0
    documents, scores = documents.filter(read), scores[read]
    if len(broken := np.flatnonzero(~np.isfinite(scores).all(axis=1))):
        first = documents.slice(broken[0], 1).to_pylist()[0]
        raise CapprovError(
            f"{benchmark}: {len(broken)} scores in shard {first['shard']} are not finite, "
            f"first that of document {first['doc_id']!r}"
        )
    columns = {
        "benchmark": pa.repeat(benchmark, len(documents)),
        "score": scores.mean(axis=1),
        "projection_scores": pa.FixedSizeListArray.from_arrays(scores.ravel(), scores.shape[1]),
    }
    labels = {name: documents[name] for name in DOCUMENT_SCORES.names if name not in columns}
    return pa.table(columns | labels, schema=DOCUMENT_SCORES)


def write_extremes(scores: Path, out: Path, k: int, only: str | None = None) -> None:
    """Each benchmark's k highest and k lowest documents. DuckDB streams the file past a heap of k rows."""
    tables = [TOP_DOCUMENTS.empty_table()]
    with connect({"scores": [scores]}) as db:
        names = [(only,)] if only else db.execute("SELECT DISTINCT benchmark FROM scores ORDER BY ALL").fetchall()
        for (benchmark,) in names:
            for side, order in (("top", "score DESC, doc_id"), ("bottom", "score, doc_id")):
                query = f"""
                    SELECT $benchmark AS benchmark, $side AS side, row_number() OVER (ORDER BY {order}) AS place, *
                    FROM (
                        SELECT doc_id, score, topic, format, bin_id FROM scores
                        WHERE benchmark = $benchmark ORDER BY {order} LIMIT $k
                    )
                    ORDER BY place
                """
                rows = db.sql(query, params={"side": side, "benchmark": benchmark, "k": k}).to_arrow_table()
                tables.append(rows.cast(TOP_DOCUMENTS))
    pq.write_table(pa.concat_tables(tables), out, compression="zstd")
