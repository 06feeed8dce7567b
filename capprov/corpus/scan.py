"""The first pass over the corpus: every row's id, text hash and place."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capprov.corpus.documents import RecordLayout, read_documents
from capprov.corpus.sources import SourceFile, unchanged
from capprov.corpus.writing import TableWriter
from capprov.files.digests import Digests
from capprov.files.records import BadRow, ReadPolicy
from capprov.messages import CapprovError
from capprov.schemas.corpus import ID_SCAN, SKIPPED_ROWS

REMOVED = "[REMOVED]"
"""What Dolma3 has in place of a text that was taken down."""


def scan_files(
    files: Sequence[SourceFile],
    layout: RecordLayout,
    digests: Digests,
    out: Path,
    *,
    max_line_bytes: int,
    skip_bad_rows: bool,
    advance: Callable[[float], None],
) -> dict[str, int]:
    """Writes the tables `id_scan` and `skipped_rows`, and returns their counts."""
    names = {file.path: file.name for file in files}
    dictionary = pa.array(list(names.values()), pa.string())
    removed = 0
    with (
        TableWriter(out / "id_scan.parquet", ID_SCAN, compression="lz4") as scanned,
        TableWriter(out / "skipped_rows.parquet", SKIPPED_ROWS) as skipped,
    ):

        def skip(name: str, rows: list[int], reason: str) -> None:
            skipped.write({"source_file": [name] * len(rows), "source_row": rows, "reason": [reason] * len(rows)})

        def on_bad_row(problem: BadRow) -> None:
            if not skip_bad_rows:
                raise CapprovError(f"{problem}. To list such rows and go on, set corpus.skip_bad_rows: true.") from None
            skip(names[problem.path], [problem.line], problem.reason)

        for position, file in enumerate(files):
            with unchanged(file, digests):
                for documents in read_documents(file, layout, ReadPolicy(max_line_bytes, on_bad_row)):
                    gone = pc.equal(documents.texts, pa.scalar(REMOVED, pa.large_string()))
                    if gone.true_count:
                        removed += gone.true_count
                        mask = gone.to_numpy(zero_copy_only=False)
                        skip(file.name, documents.rows[mask].tolist(), f"the text is {REMOVED}")
                        documents = documents.take(np.flatnonzero(~mask))
                    positions = np.full(len(documents), position, np.int32)
                    scanned.write(
                        {
                            "doc_id": documents.ids,
                            "text_hash": documents.text_hashes(),
                            "source_file": pa.DictionaryArray.from_arrays(positions, dictionary, safe=False),
                            "source_row": documents.rows,
                        }
                    )
            advance(file.size / 1e6)
    return {"files": len(files), "rows": scanned.rows, "bad_rows": skipped.rows - removed, "removed_texts": removed}
