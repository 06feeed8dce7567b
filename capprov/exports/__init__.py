"""Files for other tools. The kind `x` is written by `export_x(pipeline, out)` in the module `capprov.exports.x`."""

from importlib import import_module
from pathlib import Path

from capprov.graph.pipeline import Pipeline
from capprov.messages.errors import CapprovError, suggest

EXPORTS = {
    "tables": "every finished table as Parquet",
    "adapters": "each unlearning run's LoRA adapter, in peft's format",
    "bins": "each map as a CSV in the published layout",
    "figures": "every figure as PNG and PDF",
    "report": "the HTML report",
    "queries": "each benchmark's queries as JSONL that Bergson reads",
    "scores": "one wide Parquet file: a row for each document, a score column for each benchmark",
    "documents": "the working set as round-robin {id, text} JSONL shards",
}
"""Each kind, and what `capprov export --help` says of it."""


def export(pipeline: Pipeline, kind: str, out: Path) -> list[Path]:
    """Writes one kind of export into the folder `out`, which is made if need be, and returns the files."""
    if kind not in EXPORTS:
        raise CapprovError(f"unknown export {kind!r}. {suggest(kind, EXPORTS)}")
    module = kind.replace("-", "_")
    write = getattr(import_module(f"{__name__}.{module}"), f"export_{module}")
    out.mkdir(parents=True, exist_ok=True)
    return write(pipeline, out)
