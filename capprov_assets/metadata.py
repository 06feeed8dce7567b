"""What the UI shows of an asset: its counts, schema, first rows and pictures."""

import base64
import math
import re
from collections.abc import Collection
from typing import Any

import dagster as dg
import pyarrow.parquet as pq

from capprov.graph.graph import Graph
from capprov.graph.stage import Stage
from capprov.messages.advice import on_this_study
from capprov.messages.secrets import masked, masked_cell
from capprov.operations.previews import preview
from capprov.store import Output, table_files
from capprov_assets.layout import Asset
from capprov_resources.pages import page_url

_VERDICTS = "verdicts"
_PREVIEW_ROWS = 5
_CELL_CHARACTERS = 80


def column_metadata(stage: type[Stage]) -> dict[str, dg.TableSchema]:
    """The columns of a stage's first table. A stage with a page shows none, since they would hide its verdicts."""
    if stage.pages or (schema := next(iter(stage.tables.values()), None)) is None:
        return {}
    notes = {field.name: (field.metadata or {}).get(b"description", b"").decode() for field in schema}
    columns = [dg.TableColumn(field.name, str(field.type), notes[field.name]) for field in schema]
    return {"dagster/column_schema": dg.TableSchema(columns)}


def asset_metadata(graph: Graph, asset: Asset, partitions: Collection[str]) -> dict[str, Any]:
    """The counts, first rows and facts of the asset's main stage, with the pictures of all its stages."""
    keys = asset.keys(graph, asset.main, partitions)
    outputs, stage = [graph.output(asset.main, key) for key in keys], graph.stage(asset.main)
    metadata: dict[str, Any] = {"study": graph.study.name + (" (synthetic)" if graph.study.example else "")}
    if not outputs:
        return metadata | {"note": "The sample has no document here."}
    output, previews = outputs[0], [preview(graph, name) for name in asset.stages]
    metadata |= {f"open {page}": dg.MetadataValue.url(page_url(output, page)) for page in stage.pages}
    if _VERDICTS in stage.tables:  # as text, since the UI folds long Markdown away
        for row in output.table(_VERDICTS).to_pylist():
            metadata[f"verdict on {row['benchmark']}"] = on_this_study(row["text"], graph.file, graph.store.files.url)
    for title, png in (picture for shown in previews for picture in shown.pictures.items()):
        address = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        metadata[title] = dg.MetadataValue.md(f"![{_escaped(title)}]({address})")
    written = output.file("summary.md").read_text("utf-8") if "summary.md" in output.names else ""
    if summary := "\n".join(shown.summary for shown in previews).strip() or written:
        metadata["summary"] = dg.MetadataValue.md(summary)
    if table := next(iter(stage.tables), None):
        metadata["dagster/row_count"] = sum(one.receipt["rows"][table] for one in outputs)
        if table != _VERDICTS:  # they are shown whole, and a wide table would cut them off
            metadata["preview"] = dg.MetadataValue.md(first_rows(output, table))
    if len(outputs) == 1:
        metadata = metadata | {name: _fact(value) for name, value in output.facts.items() if name not in metadata}
        if _VERDICTS not in stage.tables:  # a path does not wrap, and would cut them off too
            metadata["path"] = dg.MetadataValue.path(masked(f"{graph.store.files.url}/{output.prefix}"))
    return metadata | column_metadata(stage) | {"build seconds": sum(one.receipt["seconds"] for one in outputs)}


def _fact(value: Any) -> Any:
    """GraphQL has no NaN or infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def first_rows(output: Output, table: str) -> str:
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
