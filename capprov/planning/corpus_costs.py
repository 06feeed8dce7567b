"""What the stages from the corpus's files to the working set will cost."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from capprov.corpus.census import CENSUS_TOKENS
from capprov.corpus.dedup import filter_bytes
from capprov.corpus.hunt import slice_count as priority_slices
from capprov.corpus.reserve import UNIFORM_BYTES, reserve_share
from capprov.files.records import file_kind
from capprov.planning.stage_cost import StageCost
from capprov.planning.workload import Corpus, Sample
from capprov.stages.corpus.dedup import part_count, slice_count
from capprov.study import Study
from capprov.study.attribution import Precision

_LABEL_MODELS = {"classifier": (140e6, 12 * 768, 8192), "zero_shot": (11e6, 6 * 384, 256)}
"""Weights, attention width over all layers, and context of the default models, which stand in for any other."""
_ROWS_PER_SECOND = {
    "id_buckets": 1.2e6,
    "first_copies": 0.7e6,
    "bloom_slices": 1e6,
    "dedup_manifest": 1e6,
    "label_candidates": 1e6,
    "corpus_manifest": 0.8e6,
    "draw_candidates": 0.5e6,
    "working_set_manifest": 0.3e6,
}
"""One core's rates, with each stage's check, rounded down from `benchmarks/speed/corpus.py`."""
_COUNTED_BYTES_PER_SECOND, _CENSUS_BYTES = 20e6, 2.8
"""How fast one core counts the words of text, and the bytes that the census stores for each token."""
_HASH, _PLACE_LZ4, _PLACE_ZSTD, _LABELS, _PROBABILITY = 8, 4, 1.5, 4, 3.8
"""Stored bytes of a row's other columns."""
_DRAWN_ROW, _DRAW_COPIES = 150, 4
"""A drawn row's bytes in memory beside its id, and the copies of it that sorting holds."""
_HELD_TEXT_BYTES = 2**30
"""What a stage that reads texts holds of them, with their copies."""


class CorpusCosts:
    def __init__(self, study: Study, corpus: Corpus, sample: Sample, labelling: Precision) -> None:
        self.study, self.corpus, self.sample, self.labelling = study, corpus, sample, labelling
        self.rows, self.documents, self.ids = corpus.rows or 0, corpus.documents or 0, corpus.id_bytes
        self.batches, self.parts = len(corpus.batches), part_count(len(corpus.batches))
        self.largest = max(sum(file.size for file in batch) for batch in corpus.batches) / max(corpus.size, 1)
        self.remote = [file for file in corpus.files if "://" in file.path]
        self.reserve = reserve_share(study.corpus.reserve, corpus.size) if self.remote or study.corpus.reserve else 0
        self.looked_at = corpus.reach(study).documents if study.labels.only_sample else self.documents
        self.manifest_row = self.ids.zstd + _HASH + _PLACE_ZSTD + _LABELS
        self.packed_text = corpus.mean_text_bytes * corpus.packing

    def stages(self) -> Iterator[StageCost]:
        yield self._scan()
        if self.rows:
            yield from self._dedup()
            yield from self._labelling()
            yield self._rows("corpus_manifest", 1, self.documents, self.documents * self.manifest_row)
            yield from self._draw()
            yield from self._census()
        if self.study.model:
            yield from self._texts()

    def _rows(self, stage: str, partitions: int, rows: float, disk: float) -> StageCost:
        return StageCost(stage, partitions, rows, seconds=rows / _ROWS_PER_SECOND[stage], disk_bytes=disk)

    def _reading(self, stage: str, documents: float, disk: float, from_reserve: bool, working: float = 0) -> StageCost:
        """A stage that takes texts from the reserve or else reads every file, and works on them for so many seconds."""
        held = min(_HELD_TEXT_BYTES, 4 * self.rows * self.corpus.mean_text_bytes)
        seconds = (documents if from_reserve else self.rows) / self.corpus.rows_per_second + working
        cost = StageCost(stage, self.batches, documents, None, None, seconds, disk, largest_share=self.largest)
        if self.remote and not from_reserve:
            requests = sum(4 if file_kind(file.path) == "parquet" else 1 for file in self.remote)
            cost = replace(cost, download_bytes=sum(file.size for file in self.remote), requests=requests)
        return replace(cost, memory_bytes=held)

    def _is_reserved(self, documents: float) -> bool:
        if not self.documents:  # uncounted, so only these cases are sure
            labels = self.study.labels
            return self.reserve == 1 or (self.reserve > 0 and labels.only_sample and not labels.max_docs)
        return self.reserve > 0 and documents <= math.ceil(self.reserve * self.documents)

    def _scan(self) -> StageCost:
        share = min(self.reserve + min(self.reserve, UNIFORM_BYTES / max(self.corpus.size, 1)), 1)
        # Copies that lie together are kept once, and take little room in a compressed file too.
        whole = max(min(self.rows * self.packed_text, self.corpus.size), self.documents * self.packed_text)
        disk = self.rows * (self.ids.lz4 + _HASH + _PLACE_LZ4) + share * (whole + self.documents * self.ids.zstd)
        return self._reading("id_scan", self.rows, disk, from_reserve=False)

    def _dedup(self) -> Iterator[StageCost]:
        rows, documents, ids = self.rows, self.documents, self.ids
        split = self._rows("id_buckets", self.batches, rows, rows * (ids.zstd + _HASH + _PLACE_ZSTD))
        waiting = min(rows * self.largest, self.parts * 2**17) * (ids.raw + 16)
        yield replace(split, largest_share=self.largest, memory_bytes=2 * waiting)
        reduced = self._rows("first_copies", self.parts, rows, 2 * documents)
        yield replace(reduced, spillable_bytes=rows / self.parts * (ids.raw + 80))
        if self.study.corpus.dedup == "bloom":
            slices = slice_count(self.batches)
            filled = self._rows("bloom_slices", slices, rows * slices, rows * slices / 8)
            yield replace(filled, documents=rows, memory_bytes=filter_bytes(rows) / slices)
        joined = self._rows("dedup_manifest", 1, rows, documents * (ids.lz4 + _HASH + _PLACE_LZ4 + 1))
        yield replace(joined, documents=documents, spillable_bytes=40 * documents)  # its check groups the ids' hashes

    def _labelling(self) -> Iterator[StageCost]:
        """Counting tokens, and the models' work. Their probabilities are stored twice: in a table, and as a cache."""
        count, lengths, flops, stored = self.looked_at, self.corpus.lengths, 0.0, 0.0
        for name, axis in self.study.labels.axes().items():
            labels = len(self.study.taxonomy.topics if name == "topic" else self.study.taxonomy.formats)
            if axis.source in _LABEL_MODELS:
                weights, width, context = _LABEL_MODELS[axis.source]
                read = np.minimum(lengths, axis.max_tokens or context)
                flops += count * (2 * weights * read.mean() + 4 * width * np.square(read).mean())
                stored += 4 * labels
            if axis.source in _LABEL_MODELS or axis.probabilities:
                stored += _PROBABILITY * (labels + 1)
        tokens, reserved, by_model = count * lengths.mean(), self._is_reserved(count), flops > 0
        counting = tokens / self.corpus.tokens_per_second * (self.study.corpus.token_count == "tokenizer")
        cost = self._reading("enriched_sidecars", count, 0, reserved, counting)
        if self.study.labels.only_sample:
            disk = count * (self.manifest_row + _HASH + by_model * self.packed_text)
            choosing = self.documents / _ROWS_PER_SECOND["label_candidates"]
            yield self._reading("label_candidates", count, disk, reserved, counting + choosing)
            slices = math.ceil(count / self.documents * priority_slices(math.ceil(self.documents)))
            held, spool = 3 * (self.ids.raw + 200) / slices, by_model * self.corpus.mean_text_bytes / slices
            cost = StageCost("label_slices", slices, count, memory_bytes=count * held, spool_bytes=count * spool)
        disk = count * (self.manifest_row + stored)
        yield replace(cost, tokens=tokens, flops=flops or None, disk_bytes=disk, precision=self.labelling)

    def _draw(self) -> Iterator[StageCost]:
        fit = self.study.attribution.preconditioner
        uniform, row = min(fit.docs if fit else 0, self.documents), _DRAW_COPIES * (self.ids.raw + _DRAWN_ROW)
        drawn = self.sample.documents + uniform
        offered = min(min(self.sample.documents * self.parts, self.looked_at) + uniform * self.parts, self.documents)
        parts = self._rows("draw_candidates", self.parts, self.documents, offered * self.manifest_row)
        yield replace(parts, memory_bytes=offered / self.parts * row)
        joined = self._rows("working_set_manifest", 1, offered, drawn * self.manifest_row)
        checking = self.documents / 3e6
        yield replace(joined, documents=drawn, seconds=(joined.seconds or 0) + checking, memory_bytes=drawn * row)

    def _census(self) -> Iterator[StageCost]:
        """The census keeps to the reserve, where there is one."""
        length, each = max(self.corpus.lengths.mean(), 1), self.corpus.mean_text_bytes / _COUNTED_BYTES_PER_SECOND
        documents = min(self.looked_at, (self.reserve or 1) * self.documents, CENSUS_TOKENS / length)
        working = self.looked_at / _ROWS_PER_SECOND["draw_candidates"] + documents * each
        yield self._reading("census", documents, _CENSUS_BYTES * documents * length, self.reserve > 0, working)
        yield StageCost("word_counts", 1, documents, seconds=documents * each)
        if self.study.analysis.rank_corpus:
            sets, count = len(self.study.query_sets), self.documents
            disk = count * sets * (self.ids.zstd + 8)
            yield self._reading("word_scores", count, disk, False, (2 + sets) * count * each)

    def _texts(self) -> Iterator[StageCost]:
        sample = self.sample
        tokens = sample.documents * sample.lengths.mean()
        text, packing = tokens * self.corpus.bytes_per_token, self.corpus.packing
        disk = text * packing + sample.documents * self.manifest_row
        reserved = self._is_reserved(self.looked_at)  # a rare bin draws from the whole range
        yield self._reading("sampled_texts", sample.documents, disk, reserved)
        disk = text + sample.documents * (self.ids.raw + 30 + self.manifest_row)
        seconds = text / self.corpus.mean_text_bytes / self.corpus.rows_per_second
        cost = StageCost("working_set", sample.shards, sample.documents, tokens, None, seconds, disk)
        yield replace(cost, largest_share=sample.largest_shard, memory_bytes=3 * text * sample.largest_shard)
