"""Every finished table as one Parquet file."""

from pathlib import Path

import pyarrow.parquet as pq

from capprov.files.storage import atomic_file
from capprov.graph.pipeline import Pipeline
from capprov.messages.errors import CapprovError, first_few
from capprov.messages.progress import console
from capprov.operations.sql import complete_tables, table_names


def export_tables(pipeline: Pipeline, out: Path) -> list[Path]:
    files, problems = complete_tables(pipeline, table_names(pipeline))
    if not files:
        raise CapprovError("no table of this study is built yet. `capprov run` builds them.")
    if problems:
        console.print(f"Not built, so not exported: {first_few(list(problems))}.")
    schemas = {table: schema for stage in pipeline.stages.values() for table, schema in stage.tables.items()}
    for table, parts in files.items():
        schema = schemas[table]
        with atomic_file(out / f"{table}.parquet") as path, pq.ParquetWriter(path, schema, compression="zstd") as to:
            for part in parts:
                with pq.ParquetFile(part) as source:
                    for batch in source.iter_batches():
                        to.write_batch(batch.cast(schema))
    return [out / f"{table}.parquet" for table in files]
