"""What the UI shows of an output: its counts, schema, first rows and pictures."""

import base64
import math
import re
from typing import Any

import dagster as dg
import pyarrow.parquet as pq

from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Check, Stage
from capprov.messages.secrets import masked, masked_cell
from capprov.operations.previews import preview
from capprov.store import Output, table_files
from capprov_resources.pages import page_url

DATA_VERSION_TAG = "dagster/data_version"
_VERDICTS = "verdicts"
_PREVIEW_ROWS = 5
_CELL_CHARACTERS = 80


def column_metadata(stage: type[Stage]) -> dict[str, dg.TableSchema]:
    """Of its first table. A stage with a page has none, since they would push its link and verdicts out of sight."""
    if stage.pages or (schema := next(iter(stage.tables.values()), None)) is None:
        return {}
    notes = {field.name: (field.metadata or {}).get(b"description", b"").decode() for field in schema}
    columns = [dg.TableColumn(field.name, str(field.type), notes[field.name]) for field in schema]
    return {"dagster/column_schema": dg.TableSchema(columns)}


def output_metadata(pipeline: Pipeline, output: Output) -> dict[str, Any]:
    tables, receipt = pipeline.stage(output.stage).tables, output.receipt
    metadata, shown = dict[str, Any](), preview(pipeline, output.stage)
    for page in pipeline.stage(output.stage).pages:
        metadata[f"open {page}"] = dg.MetadataValue.url(page_url(output, page))
    if _VERDICTS in tables:  # as text, since the UI folds long Markdown away
        metadata |= {f"verdict on {row['benchmark']}": row["text"] for row in output.table(_VERDICTS).to_pylist()}
    for title, png in shown.pictures.items():
        address = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        metadata[title] = dg.MetadataValue.md(f"![{_escaped(title)}]({address})")
    if shown.summary or "summary.md" in output.names:
        metadata["summary"] = dg.MetadataValue.md(shown.summary or output.file("summary.md").read_text("utf-8"))
    if first := next(iter(tables), None):
        metadata["dagster/row_count"] = receipt["rows"][first]
        metadata |= column_metadata(pipeline.stage(output.stage))
        if first != _VERDICTS:  # they are shown whole, and a wide table would cut them off
            metadata["preview"] = dg.MetadataValue.md(_first_rows(output, first))
        metadata |= {f"{table} rows": rows for table, rows in receipt["rows"].items() if table != first}
    path = dg.MetadataValue.path(masked(f"{pipeline.store.files.url}/{output.prefix}"))
    return {
        "study": pipeline.study.name + (" (synthetic)" if pipeline.study.example else ""),
        **metadata,
        **{name: _fact(value) for name, value in output.facts.items() if name not in metadata},
        "build seconds": receipt["seconds"],
        **({} if _VERDICTS in tables else {"path": path}),  # a path does not wrap, and would cut them off too
    }


def materialization(pipeline: Pipeline, output: Output) -> dg.AssetMaterialization:
    return dg.AssetMaterialization(
        output.stage,
        partition=output.key,
        metadata=output_metadata(pipeline, output),
        tags={DATA_VERSION_TAG: output.fingerprint},
    )


def check_fields(pipeline: Pipeline, name: str, check: Check) -> dict[str, Any]:
    result = pipeline.check(name, check)
    return {
        "check_name": check.name,
        "passed": bool(result.passed),
        "description": result.message,
        "severity": dg.AssetCheckSeverity.ERROR if check.blocking else dg.AssetCheckSeverity.WARN,
    }


def _fact(value: Any) -> Any:
    """GraphQL has no NaN or infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _first_rows(output: Output, table: str) -> str:
    with pq.ParquetFile(output.file(table_files(output.names, table)[0])) as file:
        columns = file.schema_arrow.names
        batch = next(file.iter_batches(batch_size=_PREVIEW_ROWS), None)
    rows = [[_cell(*cell) for cell in row.items()] for row in batch.to_pylist()] if batch else []
    lines = [[_escaped(name) for name in columns], ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cell(column: str, value: Any) -> str:
    text = "" if value is None else f"{value:.5g}" if isinstance(value, float) else " ".join(str(value).split())
    text = masked_cell(column, text)
    return _escaped(text if len(text) <= _CELL_CHARACTERS else text[:_CELL_CHARACTERS] + "…")


def _escaped(text: str) -> str:
    """Corpus text must not become Markdown: an image in it would make the browser call another host."""
    return re.sub(r"([\\`*_\[\]<>|!~&:@#])", r"\\\1", text)
