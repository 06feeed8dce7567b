"""Draws by hash priority, in one pass and in memory that grows with the sample alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capprov.study.corpus import SampleSettings
from capprov.study.draws import priorities, proportional_quotas

_SLACK_ROWS = 2**17
_NO_LIMIT = np.iinfo(np.uint64).max
_LARGEST_QUOTA = 2**62


@dataclass(frozen=True)
class Quotas:
    amounts: Sequence[int]
    unit: Literal["documents", "tokens"] = "documents"


def bin_quotas(settings: SampleSettings, eligible: Sequence[int]) -> Quotas:
    """`eligible` counts each bin's documents that reach the token floor."""
    if settings.proportional_docs:
        return Quotas(proportional_quotas(eligible, min(settings.proportional_docs, _LARGEST_QUOTA)))
    if settings.tokens_per_bin:
        return Quotas([min(settings.tokens_per_bin, _LARGEST_QUOTA)] * len(eligible), "tokens")
    return Quotas([min(settings.docs_per_bin, _LARGEST_QUOTA)] * len(eligible))


class Draw:
    """Keeps, for each group, the documents of lowest priority until its quota is met. Ties go by id."""

    def __init__(self, schema: pa.Schema, quotas: Quotas, key: str) -> None:
        self._amounts, self._unit, self._key = np.array(quotas.amounts, np.int64), quotas.unit, key
        self._limits = np.full(len(self._amounts), _NO_LIMIT, np.uint64)
        """The highest priority that can still enter each group."""
        schema = schema.append(pa.field("group", pa.int64())).append(pa.field("priority", pa.uint64()))
        self._held, self._waiting, self._kept = [schema.empty_table()], 0, 0

    def offer(self, documents: pa.RecordBatch, groups: np.ndarray) -> None:
        found = priorities(documents["doc_id"], self._key)
        chosen = np.flatnonzero((found <= self._limits[groups]) & (self._amounts[groups] > 0))
        table = pa.table(documents.take(chosen)).append_column("group", pa.array(groups[chosen], pa.int64()))
        self._held.append(table.append_column("priority", pa.array(found[chosen])))
        self._waiting += len(chosen)
        if self._waiting > self._kept // 2 + _SLACK_ROWS:
            self._trim()

    def result(self) -> pa.Table:
        """Sorted by group and priority, with each document's `rank` in its group."""
        table = self._trim()
        groups = table["group"].to_numpy()
        ranks = np.arange(len(table)) - np.searchsorted(groups, groups)
        return table.drop_columns(["group", "priority"]).append_column("rank", pa.array(ranks, pa.int32()))

    def _trim(self) -> pa.Table:
        table = pa.concat_tables(self._held)
        order = pc.sort_indices(table, [(name, "ascending") for name in ("group", "priority", "doc_id")]).to_numpy()
        groups = table["group"].to_numpy()[order]
        weights = table["token_count"].to_numpy()[order] if self._unit == "tokens" else np.ones(len(order), np.int64)
        before = np.cumsum(weights) - weights
        before -= before[np.searchsorted(groups, groups)]
        keep = before < self._amounts[groups]
        last = keep & (before + weights >= self._amounts[groups])
        self._limits[groups[last]] = table["priority"].to_numpy()[order[last]]
        kept = table.take(order[keep])
        self._held, self._waiting, self._kept = [kept], 0, len(kept)
        return kept
