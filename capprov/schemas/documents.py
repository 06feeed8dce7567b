"""Reading the texts that a partition of documents stores."""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import orjson


def stored_documents(path: Path, rows: Container[int] | None = None) -> Iterator[dict[str, Any]]:
    """The `{id, text, url}` lines of a `documents.jsonl`. With `rows`, no other line is parsed."""
    with path.open("rb") as lines:
        yield from (orjson.loads(line) for row, line in enumerate(lines) if rows is None or row in rows)
