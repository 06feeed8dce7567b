"""What the corpus stages' checks compute. Each reads what was stored, by another route than the stage that wrote it."""

from pathlib import Path

import pyarrow.parquet as pq
import xxhash

from capprov.files.database import connect
from capprov.store import Store

_IDENTITY = ("doc_id", "text_hash", "source_file", "source_row")


def _first_value(store: Store, query: str, **views: list[Path]) -> str | None:
    with store.scratch() as folder, connect(views, spill=folder) as db:
        return str(row[0]) if (row := db.execute(query).fetchone()) else None


def repeated_id(store: Store, files: list[Path]) -> str | None:
    """Grouping by a hash is cheaper, and the ids themselves need a look only if two hashes meet."""
    query = "SELECT {} FROM ids GROUP BY ALL HAVING count(*) > 1 LIMIT 1".format
    return _first_value(store, query("hash(doc_id)"), ids=files) and _first_value(store, query("doc_id"), ids=files)


def stray_id(store: Store, plan: list[Path], firsts: list[Path]) -> str | None:
    """Of a document in the plan that is not a first copy."""
    query = f"SELECT doc_id FROM plan ANTI JOIN firsts USING ({', '.join(_IDENTITY)}) LIMIT 1"
    return _first_value(store, query, plan=plan, firsts=firsts)


def differing_column(expected: list[Path], found: list[Path]) -> str | None:
    digests = zip(_IDENTITY, _identity(expected), _identity(found), strict=True)
    return next((name for name, ours, theirs in digests if ours != theirs), None)


def _identity(files: list[Path]) -> list[str]:
    """Digests of the identifying columns, which do not depend on how the rows are cut into files."""
    digests = {name: xxhash.xxh3_128() for name in _IDENTITY}
    for path in files:
        with pq.ParquetFile(path) as file:
            for piece in file.iter_batches(2**17, columns=list(_IDENTITY)):
                for name in ("doc_id", "source_file"):
                    digests[name].update(b"\xff".join([*piece[name].cast("string").cast("binary").to_pylist(), b""]))
                for name in ("text_hash", "source_row"):
                    digests[name].update(piece[name].to_numpy().tobytes())
    return [digest.hexdigest() for digest in digests.values()]
