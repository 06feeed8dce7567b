"""Files for other tools. The kind `x` is written by `export_x(run, out)` in the module `capprov.exports.x`."""

from importlib import import_module
from pathlib import Path

from capprov.errors import CapprovError, suggest
from capprov.pipeline import Pipeline

EXPORTS = {
    "tables": "every finished table as Parquet",
}
"""Each kind, and what `capprov export --help` says of it."""


def export(run: Pipeline, kind: str, out: Path) -> list[Path]:
    """Writes one kind of export into the folder `out`, which is made if need be, and returns the files."""
    if kind not in EXPORTS:
        raise CapprovError(f"unknown export {kind!r}. {suggest(kind, EXPORTS)}")
    module = kind.replace("-", "_")
    write = getattr(import_module(f"{__name__}.{module}"), f"export_{module}")
    out.mkdir(parents=True, exist_ok=True)
    return write(run, out)
