"""What a corpus has to train on, when the copies of a text count once."""

import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from capprov.corpus.statistics import BinCounts
from capprov.corpus.writing import TableWriter
from capprov.files.database import connect, parquet_paths
from capprov.schemas.corpus import TEXT_COPIES
from capprov.schemas.rows import Row

_COPIES = """
SELECT text_hash, arg_min(doc_id, place) AS first_id, arg_min_null(bin_id, place) AS first_bin, count(*) AS copies
FROM (
    SELECT *, (file_index::BIGINT << 40) + file_row_number AS place FROM read_parquet($files, hive_partitioning = false)
)
WHERE text_hash IN (SELECT text_hash FROM manifest GROUP BY ALL HAVING count(*) > 1)
GROUP BY text_hash ORDER BY text_hash
"""
_SUMS = """
SELECT coalesce(bin_id, 0), token_count >= $floor, count(*), sum(token_count), sum(worth), sum(worth * token_count)
FROM (
    SELECT bin_id, token_count, IF(coalesce(first_id, doc_id) = doc_id, scale, 0) AS worth
    FROM manifest JOIN files USING (source_file) LEFT JOIN copies USING (text_hash)
    WHERE token_count IS NOT NULL
) GROUP BY ALL
"""


def write_text_copies(manifests: Sequence[Path], out: Path) -> None:
    """`manifests` are in the order of the corpus."""
    with connect({"manifest": manifests}, out.parent) as db, TableWriter(out, TEXT_COPIES) as writer:
        for piece in db.sql(_COPIES, params={"files": parquet_paths(manifests)}).to_arrow_reader(2**17):
            writer.write(piece)


def file_scales(names: Sequence[str], by_folder: Mapping[str, float]) -> pa.Table:
    """How many files like it each file that was read stands for."""
    scales = [by_folder.get(posixpath.dirname(name), 1.0) for name in names]
    return pa.table({"source_file": names, "scale": scales})


def supply_rows(
    manifests: Sequence[Path], copies: Path, scales: pa.Table, counts: BinCounts, lengths: Row, min_tokens: int
) -> list[Row]:
    """The rows of `corpus_supply`. `lengths` is the whole corpus's row of `corpus_lengths`.

    Where only some documents are labelled, `counts` holds estimates, and those documents divide each bin.
    """
    sums = np.zeros((4, len(counts.tokens) + 1, 2))  # [measures, no bin and then the bins, too short or not]
    with connect({"manifest": manifests, "copies": [copies]}, copies.parent) as db:
        db.register("files", scales)
        for bin_id, drawable, *values in db.execute(_SUMS, {"floor": min_tokens}).fetchall():
            sums[:, bin_id, int(drawable)] = values
    wholes = [(lengths["doc_count"], counts.documents), (lengths["mean"] * lengths["doc_count"], counts.tokens)]
    sizes = np.array([[max(whole - binned.sum(), 0), *binned] for whole, binned in wholes])
    documents, tokens = np.rint(sums[2:] * (sizes / sums[:2].sum(2).clip(1))[..., None]).astype(int)
    return [
        {"bin_id": bin_id or None, "drawable": bool(drawable)}
        | {"doc_count": documents[bin_id, drawable], "token_count": tokens[bin_id, drawable]}
        for bin_id, drawable in np.argwhere((documents > 0) & (tokens > 0)).tolist()
    ]
