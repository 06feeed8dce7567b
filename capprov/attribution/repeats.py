"""Which scored documents repeat each other or a benchmark, so that they do not count as new evidence."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from capprov.files.database import connect
from capprov.models.tokens import Example
from capprov.schemas import Row

DIGESTS = 8
_PASSAGE_TOKENS = 16
_WEIGHTS = np.random.RandomState(0).randint(2**63, size=(_PASSAGE_TOKENS, DIGESTS), dtype=np.uint64) | np.uint64(1)
_REPEATS = """
SELECT bin_id, avg(copies) AS repeats FROM (
    SELECT bin_id, greatest(
        count(*) OVER (PARTITION BY digest, bin_id),
        count(*) FILTER (topic <> 'all') OVER (PARTITION BY digest, topic),
        count(*) FILTER (format <> 'all') OVER (PARTITION BY digest, format)
    ) AS copies
    FROM (SELECT topic, format, bin_id, unnest(digests) AS digest FROM documents WHERE scored_tokens > 0)
) GROUP BY bin_id HAVING repeats > 1 ORDER BY bin_id
"""
_LEFT_OUT = """
SELECT *, coalesce(sum(token_count) FILTER (copy_of IS NULL) OVER (PARTITION BY bin_id), 0)::BIGINT AS sample_tokens
FROM (
    SELECT doc_id, topic, format, bin_id, token_count, doc_id IN (SELECT doc_id FROM contamination) AS holds_item,
           IF(first_bin <> bin_id, first_id, nullif(first(doc_id) OVER alike, doc_id)) AS copy_of
    FROM plan LEFT JOIN copies USING (text_hash)
    WHERE "sample" = 'working_set' AND doc_id IN (SELECT doc_id FROM scored WHERE scored_tokens > 0)
    WINDOW alike AS (PARTITION BY bin_id, text_hash ORDER BY rank)
)
QUALIFY holds_item OR copy_of IS NOT NULL
ORDER BY bin_id, doc_id
"""


def passage_digests(example: Example) -> np.ndarray:
    """MinHashes of the passages that end in a token with loss. Two windows share as many as they share passages."""
    ids = np.pad(np.array(example.ids, np.uint64) + np.uint64(1), (_PASSAGE_TOKENS, 0))
    passages, places = np.lib.stride_tricks.sliding_window_view(ids, _PASSAGE_TOKENS), np.array(example.label_places)
    ends = places[places >= _PASSAGE_TOKENS - 1] + 1
    return (passages[ends if len(ends) else [-1]] @ _WEIGHTS).min(0).view(np.int64)


def repeats_by_bin(documents: pa.Table) -> list[Row]:
    """A text counts as repeated within its topic and within its format, since a verdict can name either."""
    with connect() as db:
        db.register("documents", documents)
        return db.sql(_REPEATS).to_arrow_table().to_pylist()


def left_out_documents(**files: Sequence[Path]) -> pa.Table:
    """That table's rows, from the files of the sampling `plan`, `contamination`, text `copies` and `scored` shards."""
    with connect(files) as db:
        return db.sql(_LEFT_OUT).to_arrow_table()
