"""Every finished table as one Parquet file."""

from pathlib import Path

import pyarrow.parquet as pq

from capprov.errors import CapprovError
from capprov.pipeline import Pipeline
from capprov.progress import console
from capprov.sql import complete_tables, table_names
from capprov.storage import atomic_file
from capprov.summary import some


def export_tables(run: Pipeline, out: Path) -> list[Path]:
    files, problems = complete_tables(run, table_names(run))
    if not files:
        raise CapprovError("no table of this study is built yet. `capprov run` builds them.")
    if problems:
        console.print(f"Not built, so not exported: {some(list(problems))}.")
    schemas = {table: schema for stage in run.stages.values() for table, schema in stage.tables.items()}
    for table, parts in files.items():
        schema = schemas[table]
        with atomic_file(out / f"{table}.parquet") as path, pq.ParquetWriter(path, schema, compression="zstd") as to:
            for part in parts:
                with pq.ParquetFile(part) as source:
                    for batch in source.iter_batches():
                        to.write_batch(batch.cast(schema))
    return [out / f"{table}.parquet" for table in files]
