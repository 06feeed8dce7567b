"""The paper's combined file: a row for each document, with a column for each benchmark."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from capprov.files.database import connect
from capprov.files.storage import atomic_file
from capprov.graph.pipeline import Pipeline

_LABELS = ["doc_id", "topic", "format", "bin_id", "token_count"]


def export_scores(pipeline: Pipeline, out: Path) -> list[Path]:
    """Probes are included when the index is kept, since only then do they have document scores."""
    files, names = pipeline.table_files("document_scores"), list(pipeline.study.benchmarks)
    if pipeline.study.attribution.keep_index:
        files, names = files + pipeline.table_files("probe_scores"), list(pipeline.study.query_sets)
    columns = ", ".join("max(score) FILTER (benchmark = ?)" for _ in names)
    path = out / ("scores_partial.parquet" if pipeline.output("document_scores").facts["partial"] else "scores.parquet")
    with connect({"scores": files}) as db, atomic_file(path) as temporary:
        query = f"SELECT {', '.join(_LABELS)}, {columns} FROM scores GROUP BY ALL ORDER BY bin_id, doc_id"
        batches = db.sql(query, params=names).to_arrow_reader()
        schema = pa.schema(zip(_LABELS + [f"score_{name}" for name in names], batches.schema.types, strict=True))
        with pq.ParquetWriter(temporary, schema, compression="zstd") as writer:
            for batch in batches:
                writer.write_batch(batch.rename_columns(schema.names))
    return [path]
