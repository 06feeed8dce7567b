"""Draws documents by hash priority, and lays them out in shards and preconditioner parts."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from capprov.corpus.writing import pieces_of, split_by
from capprov.messages import Advance
from capprov.schemas.corpus import CORPUS_MANIFEST, SAMPLING_PLAN
from capprov.study.base import require_few_partitions
from capprov.study.corpus import SampleSettings
from capprov.study.draws import priorities, proportional_quotas
from capprov.study.taxonomy import Taxonomy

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


SHARD_CONTENT = ("doc_id", "text_hash", "topic", "format", "bin_id", "rank", "token_count")
PART_CONTENT = ("doc_id", "text_hash")


def digest_columns(table: pa.Table, names: Sequence[str] = SAMPLING_PLAN.names) -> str:
    digest = hashlib.sha256()
    for name in names:
        digest.update(orjson.dumps(table[name].to_pylist()))
    return digest.hexdigest()[:32]


def uniform_sample_key(seed: int) -> str:
    """The preconditioner's sample has its own priorities, so that it is independent of the working set."""
    return f"{seed}/preconditioner"


def draw_samples(
    manifests: Sequence[Path], settings: SampleSettings, quotas: Quotas, preconditioner_docs: int, advance: Advance
) -> tuple[pa.Table, pa.Table]:
    """The working set, and the preconditioner sample, which is uniform and knows no bins or token floor."""
    working_set = Draw(CORPUS_MANIFEST, quotas, str(settings.seed))
    uniform = Draw(CORPUS_MANIFEST, Quotas([preconditioner_docs]), uniform_sample_key(settings.seed))
    for piece in (piece for path in manifests for piece in pieces_of(path)):
        long_enough = pc.greater_equal(piece["token_count"], settings.min_tokens)
        eligible = piece.filter(pc.and_(piece["bin_id"].is_valid(), long_enough))
        working_set.offer(eligible, eligible["bin_id"].to_numpy() - 1)
        if preconditioner_docs:
            uniform.offer(piece, np.zeros(len(piece), np.int64))
        advance(len(piece))
    return working_set.result(), uniform.result()


def underfilled_bins(drawn: pa.Table, quotas: Quotas, taxonomy: Taxonomy) -> list[dict[str, Any]]:
    bins = drawn["bin_id"].to_numpy() - 1
    documents = np.bincount(bins, minlength=taxonomy.size).tolist()
    tokens = np.bincount(bins, drawn["token_count"].to_numpy(), taxonomy.size).astype(np.int64).tolist()
    held = tokens if quotas.unit == "tokens" else documents
    return [
        {"topic": topic, "format": format, "bin_id": i + 1, "doc_count": documents[i], "token_count": tokens[i]}
        | {"wanted": quotas.amounts[i], "unit": quotas.unit}
        for i, (topic, format) in enumerate(taxonomy.bins)
        if held[i] < quotas.amounts[i]
    ]


def _planned(rows: pa.Table, sample: str, key: str) -> pa.Table:
    """Drawn documents as rows of `sampling_plan`."""
    rows = rows.append_column("sample", pa.repeat(sample, len(rows)))
    return rows.append_column("partition", pa.repeat(key, len(rows))).select(SAMPLING_PLAN.names).cast(SAMPLING_PLAN)


def shard_key(topic: str, position: int, wave: int) -> str:
    if not re.fullmatch(r"[a-z0-9_]{1,60}", topic):
        topic = f"topic.{position}"
    return f"{topic}-w{wave:03d}"


def make_shards(drawn: pa.Table, taxonomy: Taxonomy, wave_size: int) -> dict[str, pa.Table]:
    """The rows of each shard, by bin and rank. A shard is one topic in one wave, and they come wave by wave."""
    waves = drawn["rank"].to_numpy().astype(np.int64) // wave_size
    topics = (drawn["bin_id"].to_numpy() - 1) // len(taxonomy.formats)
    shards = {}
    require_few_partitions("shards", len(np.unique(codes := waves * len(taxonomy.topics) + topics)))
    for code, rows in split_by(drawn, codes):
        wave, topic = divmod(code, len(taxonomy.topics))
        key = shard_key(taxonomy.topics.labels[topic].slug, topic, wave)
        shards[key] = _planned(rows, "working_set", key)
    return shards


def make_parts(drawn: pa.Table, size: int) -> dict[str, pa.Table]:
    """The rows of each part of the preconditioner sample, by rank."""
    require_few_partitions("preconditioner_parts", -(-len(drawn) // size))
    starts = {f"part-{start // size:04d}": start for start in range(0, len(drawn), size)}
    return {key: _planned(drawn[start : start + size], "preconditioner", key) for key, start in starts.items()}
