"""Draws records from each part of a mixture's regions, in a seeded order and only as far as they are needed."""

from collections.abc import Iterator
from typing import IO

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capprov.exports.records import CleanRecords
from capprov.graph.pipeline import Pipeline
from capprov.mixing.filling import SPARE_RECORDS, sure_to_fit
from capprov.mixing.forms import Encoded, Lines
from capprov.mixing.regions import Regions

# The documents of a packed record share a row, and are written together unless half is copies.
# `before` lags, so that some spare records are drawn.
_ORDER = f"""
CREATE TABLE candidates AS
SELECT *, row_number() OVER drawn AS place,
    coalesce(sum(tokens) OVER (drawn ROWS BETWEEN UNBOUNDED PRECEDING AND {SPARE_RECORDS + 1} PRECEDING), 0) AS before
FROM (
    SELECT source_file::VARCHAR AS source_file, source_row, sum(token_count)::BIGINT AS tokens,
           max(2 * region + (token_count >= $floor)::INT) AS part, md5_number($seed || min(doc_id)) AS lot
    FROM manifest JOIN regions ON coalesce(bin_id, 0) = bin LEFT JOIN copies USING (text_hash)
    GROUP BY source_file, source_row
    HAVING 2 * sum(token_count) FILTER (coalesce(first_id, doc_id) = doc_id) > tokens
)
WINDOW drawn AS (PARTITION BY part ORDER BY lot, source_file, source_row)
"""
_NEXT = """
SELECT source_file, source_row, tokens, part, place FROM candidates JOIN reach USING (part)
WHERE before >= reach.old AND before < reach.new
"""
_MARGIN, _MOST_GROWTH = 1.1, 10
_INDEX = np.dtype([(name, np.int64) for name in ("part", "place", "counted", "tokens", "offset", "bytes")])
"""Of a drawn record. `counted` are its tokens in the corpus manifest, and `tokens` those in the form to write."""


class Draw:
    """Parts are numbered as in `Regions.tokens.flat`. The records that are drawn wait in `spool`, encoded."""

    def __init__(
        self, pipeline: Pipeline, regions: Regions, form: Lines, db: duckdb.DuckDBPyConnection, spool: IO[bytes]
    ) -> None:
        """`db` has the views `manifest` and `copies`."""
        self.records, self._form, self._db, self._spool = CleanRecords(pipeline), form, db, spool
        bins, sample = np.flatnonzero(regions.of_bin >= 0), pipeline.study.sample
        db.register("regions", pa.table({"bin": bins, "region": regions.of_bin[bins]}))
        db.execute(_ORDER, {"seed": f"{sample.seed}/", "floor": sample.min_tokens})
        self._reach, self._last = np.zeros(regions.tokens.size), np.full(regions.tokens.size, -1)
        for part, last in db.execute("SELECT part, max(before) FROM candidates GROUP BY part").fetchall():
            self._last[part] = last
        self._index = np.zeros(0, _INDEX)

    @property
    def exhausted(self) -> NDArray:
        """For each part, whether all its records are drawn."""
        return self._reach > self._last

    @property
    def starts(self) -> NDArray:
        """The number of each part's first record."""
        return np.searchsorted(self._index["part"], np.arange(len(self._reach)))

    @property
    def sizes(self) -> list[NDArray]:
        """For each part, the tokens of its records."""
        return np.split(self._index["tokens"], self.starts[1:])

    def totals(self, column: str) -> NDArray:
        """For each part, the sum of its records' `tokens` or `counted`."""
        return np.bincount(self._index["part"], self._index[column], len(self._reach))

    def extend(self, wanted: NDArray) -> bool:
        """Draws more for the parts that lack tokens and have some left. False if there is none."""
        held = np.array(list(map(sure_to_fit, self.sizes, wanted)))
        lacking = (held < wanted) & ~self.exhausted
        if not lacking.any():
            return False
        # The part's yield so far says how far to go, so that a second pass over the files is nearly always the last.
        growth = np.divide(wanted, held, out=np.full(len(held), np.inf), where=held > 0).clip(1, _MOST_GROWTH)
        reach = np.where(lacking, _MARGIN * np.maximum(wanted, growth * self._reach), self._reach)
        self._db.register("reach", pa.table({"part": np.arange(len(reach)), "old": self._reach, "new": reach}))
        places, self._reach = self._db.sql(_NEXT).to_arrow_table(), reach
        known, index = np.column_stack([places[name] for name in ("part", "place", "tokens")]), [self._index]
        for chunk in filter(None, self.records.read(places)):
            own = known[list(chunk)]
            encoded = self._form.encode(list(chunk.values()), own[:, -1].tolist())
            stored = [(tokens, self._spool.tell(), self._spool.write(data)) for data, tokens in encoded]
            index.append(np.column_stack([own, stored]).view(_INDEX).ravel())
        drawn = np.concatenate(index)
        self._index = drawn[np.lexsort((drawn["place"], drawn["part"]))]
        return True

    def pieces(self, records: NDArray, tokens: NDArray) -> Iterator[Encoded]:
        """The bytes of the records with these numbers, each with the tokens to keep of it."""
        offsets, sizes = self._index["offset"], self._index["bytes"]
        for record, kept in zip(records, tokens, strict=True):
            self._spool.seek(offsets[record])
            yield self._spool.read(sizes[record]), int(kept)
