"""How many documents and tokens a study will read."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capprov.corpus.documents import Documents, read_documents
from capprov.corpus.enrichment import estimate_tokens_in_any_script
from capprov.corpus.hunt import Reach, reach
from capprov.corpus.labels import NO_LABEL, FieldLabeller, FolderLabeller
from capprov.corpus.listing import list_study_corpus
from capprov.corpus.reserve import reserve_share
from capprov.corpus.sources import SourceFile, make_batches
from capprov.corpus.statistics import count_bins
from capprov.files.records import ReadPolicy
from capprov.files.tokenized import Tokenized
from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, NotBuilt
from capprov.models.loading import load_tokenizer
from capprov.stages.corpus.labelling import Labelling, no_labels_advice
from capprov.stages.corpus.rendering import Rendering
from capprov.stages.corpus.scan import SourceBatch
from capprov.stages.models import ModelPins, pinned_model
from capprov.store.revisions import Revisions
from capprov.study import Study
from capprov.study.corpus import AxisName

_AXES: tuple[AxisName, ...] = ("topic", "format")
_MOST_COUNTED = 10**8
_PEEK_DOCUMENTS = 2000
_PEEK_IDS = 100_000
_PEEK_FILES = 200
_PEEK_SECONDS = 20
_TOKENISED_CHARS = 20_000


class LabelTally:
    """Counts the labels that need no model. A label that a model would give is counted as missing."""

    def __init__(self, labelling: Labelling) -> None:
        self.labellers = [None if name in labelling.by_model else labelling.labeller(name) for name in _AXES]
        self.counts = np.zeros((len(labelling.taxonomy.topics) + 1, len(labelling.taxonomy.formats) + 1))
        """Topics by formats. Documents without a label are at `NO_LABEL`, -1: the last row or column."""
        self.is_mixed = [False, False]
        """For each axis, whether one file has held several of its labels."""

    def add(self, documents: Documents) -> None:
        unknown = np.full(len(documents), NO_LABEL)
        positions = tuple(one.label(documents).positions if one else unknown for one in self.labellers)
        np.add.at(self.counts, positions, 1)
        self.is_mixed = [mixed or len(set(own)) > 1 for mixed, own in zip(self.is_mixed, positions, strict=True)]

    def shares(self, read_share: float, unread: Sequence[SourceFile]) -> np.ndarray:
        """Each bin's share of the corpus. Documents without a label are in no bin, so the sum may be below 1."""
        rest = np.outer(self._unread_shares(0, unread), self._unread_shares(1, unread))
        return (read_share * self.counts[:-1, :-1] / max(self.counts.sum(), 1) + (1 - read_share) * rest).ravel()

    def _unread_shares(self, axis: int, unread: Sequence[SourceFile]) -> np.ndarray:
        """Folders tell by their files' sizes. Files of one label each tell nothing of the others."""
        seen = self.counts.sum(1 - axis)
        if unread and isinstance(folders := self.labellers[axis], FolderLabeller):
            seen = np.zeros(len(seen))
            np.add.at(seen, [max(folders.position_of(file), -1) for file in unread], [one.size + 1 for one in unread])
        elif not self.is_mixed[axis]:
            seen = np.append(np.ones(len(seen) - 1), 0)
        return seen[:-1] / seen.sum()


@dataclass(frozen=True)
class IdBytes:
    """The size of one id: in memory, and in a Parquet file under each compression."""

    raw: float
    lz4: float
    zstd: float


@dataclass(frozen=True)
class Corpus:
    """A corpus's sizes, extrapolated from a few of its files or stated by the user."""

    batches: list[list[SourceFile]]
    rows: float | None
    """None if even one file is too long to read for an estimate."""
    documents: float | None
    """How many rows are unique. Until that is known, all are taken to be."""
    rows_per_second: float
    lengths: np.ndarray
    tokens_per_second: float
    """The rate of the document model's tokenizer."""
    mean_text_bytes: float
    packing: float
    """The share of a text's bytes that zstd leaves."""
    id_bytes: IdBytes
    warnings: list[str]
    bin_shares: np.ndarray
    """Each bin's share of all documents. Those that have no label are in no bin."""
    known_share: float = 0
    """The share of the corpus whose labels were read."""
    counted: np.ndarray | None = None
    """Each bin's documents that can be drawn, if a run has labelled them."""

    @property
    def files(self) -> list[SourceFile]:
        return [file for batch in self.batches for file in batch]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def bytes_per_token(self) -> float:
        return self.mean_text_bytes / max(float(self.lengths.mean()), 1)

    def reach(self, study: Study) -> Reach:
        """How far `scope: sample` may look."""
        documents = max(round(self.documents or 1e15), 1)
        return reach(study.labels.max_docs, reserve_share(study.corpus.reserve, self.size), documents)

    def eligible(self, study: Study) -> np.ndarray:
        """How many documents of each bin can be drawn."""
        if self.counted is not None:
            return self.counted
        labelled = self.reach(study).documents if study.labels.only_sample else self.documents or np.inf
        long_enough = max(int(np.sum(self.lengths >= study.sample.min_tokens)), 1) / len(self.lengths)
        return labelled * long_enough * self.bin_shares.clip(1e-30)  # an uncounted corpus is endless


@dataclass(frozen=True)
class Sample:
    documents: int
    lengths: np.ndarray
    """The lengths of all its documents if the sample is drawn, and otherwise of some like them."""
    shards: int
    shard_bins: int
    """Bins summed over shards, which is how many gradient sums are stored."""
    largest_shard: float
    """That shard's share of the tokens that are scored."""
    drawn: bool


def peek_corpus(pipeline: Pipeline) -> Corpus:
    settings = pipeline.study.corpus
    found = list_study_corpus(settings, pipeline.study.sample.seed, Revisions(pipeline.store).pinned_path).files
    files = [SourceFile(f.name, f.path, f.size, "") for f in found]
    policy = ReadPolicy(settings.max_line_mb * 2**20)
    if settings.skip_bad_rows:
        policy = replace(policy, on_bad_row=lambda row: None)
    # Middling files first: the smallest may be empty, and the largest take long.
    by_size = sorted(files, key=lambda file: file.size)
    order = sorted(range(len(files)), key=lambda place: abs(place - len(files) // 2))
    whole_files, ids, documents_seen = True, set[str](), set[tuple[str, int]]()
    rows = read_bytes = text_bytes = 0
    tally, unread, heads = LabelTally(Labelling(pipeline)), set(files), list[Documents]()
    by_field = {at: one for at, one in enumerate(tally.labellers) if isinstance(one, FieldLabeller)}
    paths = tuple(path for one in by_field.values() for path in (one.field, one.probabilities) if path)
    layout = SourceBatch(pipeline).layout(paths, tuple(one.confidence for one in by_field.values()))
    start = time.perf_counter()
    for file in (by_size[place] for place in order[:_PEEK_FILES]):
        for documents in read_documents(file, layout, policy):
            tally.add(documents)
            if rows < _PEEK_IDS:
                ids.update(own := documents.ids.to_pylist())
                documents_seen.update(zip(own, documents.text_hashes().tolist(), strict=True))
            if rows < _PEEK_DOCUMENTS:
                heads.append(documents.take(np.arange(min(len(documents), _PEEK_DOCUMENTS - rows))))
            rows, text_bytes = rows + len(documents), text_bytes + documents.texts.nbytes
            if rows >= _PEEK_DOCUMENTS and time.perf_counter() - start > _PEEK_SECONDS:
                whole_files = False
                break
        read_bytes += file.size
        unread.remove(file)
        if rows >= _PEEK_DOCUMENTS:
            break
    if not rows:
        raise CapprovError(f"corpus.paths: found no document in {by_size[order[0]].path}")
    size = sum(file.size for file in files)
    rate = rows / (time.perf_counter() - start)
    first = Documents.join(heads)
    texts = Rendering(pipeline).renderer().texts(first.take(np.arange(0, len(first), max(len(first) // 500, 1))))
    lengths, tokens_per_second = _token_counts(pipeline, texts)
    unlabelled = [one for at, one in by_field.items() if not tally.counts.sum(1 - at)[:-1].any()]
    warnings = [
        f"labels.{one.axis.name}: none of the {rows:,} documents read has a known {one.axis.name} in the field "
        f"{one.field!r}."
        for one in unlabelled
    ]
    if warnings and whole_files and read_bytes == size:
        raise CapprovError(f"{warnings[0]} {no_labels_advice(unlabelled[0].axis.name)}")
    if lost := len(documents_seen) - len(ids):
        warnings.append(
            f"corpus.fields.id: {lost:,} of the documents read have the id of a different text, and will be dropped "
            "as copies. To tell documents apart by their text, set it to null."
        )
    if lengths.max() < pipeline.study.sample.min_tokens:
        warnings.append(
            f"sample.min_tokens is {pipeline.study.sample.min_tokens}, but the longest of {len(lengths):,} documents "
            f"measured has {lengths.max():.0f} tokens, so few or none will be drawn."
        )
    total = unique = rows * size / read_bytes if whole_files else None
    known = read_bytes / size if whole_files and all(tally.labellers) else 0
    corpus = Corpus(
        batches=list(make_batches(files, settings.files_per_batch).values()),
        rows=total,
        documents=unique,
        rows_per_second=rate,
        lengths=lengths,
        tokens_per_second=tokens_per_second,
        mean_text_bytes=text_bytes / rows,
        packing=_stored_bytes(first.texts, "zstd") * len(first) / first.texts.nbytes,
        id_bytes=IdBytes(first.ids.nbytes / len(first), *(_stored_bytes(first.ids, one) for one in ("lz4", "zstd"))),
        warnings=warnings,
        bin_shares=tally.shares(known, list(unread)),
        known_share=known,
    )
    return _with_stored_counts(pipeline, corpus)


def _with_stored_counts(pipeline: Pipeline, corpus: Corpus) -> Corpus:
    """Takes what a run has counted in the same files in place of the estimates."""
    study = pipeline.study
    with suppress(NotBuilt):
        if pipeline.output("source_shards").facts["bytes"] != corpus.size:
            return corpus
        facts = pipeline.output("dedup_manifest").facts
        corpus = replace(corpus, rows=facts["rows"], documents=facts["documents"])
        manifest = pipeline.output("corpus_manifest")
        if manifest.facts["documents"] <= _MOST_COUNTED:
            counts = count_bins(manifest.table_files("corpus_manifest"), study.taxonomy.size, study.sample.min_tokens)
            if (labelled := counts.documents.sum()) and counts.eligible.any():
                scale = corpus.reach(study).documents / labelled if study.labels.only_sample else 1
                return replace(corpus, bin_shares=counts.documents / labelled, counted=scale * counts.eligible)
    return corpus


def _stored_bytes(column: pa.Array, compression: str) -> float:
    """The bytes that a Parquet file takes for each value."""
    options = {"compression": compression, "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table([column], ["value"]), file := pa.BufferOutputStream(), **options)
    return pq.read_metadata(pa.BufferReader(file.getvalue())).row_group(0).column(0).total_compressed_size / len(column)


def _token_counts(pipeline: Pipeline, texts: list[str]) -> tuple[np.ndarray, float]:
    """Each text's length, taking a long one to go on as it starts, and the tokenizer's rate."""
    if not pipeline.study.model:
        return np.array(estimate_tokens_in_any_script(texts)), np.inf
    heads = [text[:_TOKENISED_CHARS] for text in texts]
    tokenizer = load_tokenizer(pinned_model(Reader(pipeline, ModelPins), "documents"))
    start = time.perf_counter()
    counts = np.array([len(ids) for ids in tokenizer(heads, verbose=False)["input_ids"]])
    rate = max(counts.sum(), 1) / (time.perf_counter() - start)
    lengths = [
        len(text.ids) if isinstance(text, Tokenized) else count * max(len(text) / _TOKENISED_CHARS, 1)
        for text, count in zip(texts, counts, strict=True)
    ]
    return np.round(lengths), rate


def drawn_sample(pipeline: Pipeline) -> Sample | None:
    try:
        plan = pipeline.table("sampling_plan", ["sample", "partition", "bin_id", "token_count"]).to_pandas()
    except NotBuilt:
        return None
    plan = plan[plan["sample"] == "working_set"]
    cells, lengths = plan.groupby(["partition", "bin_id"]).ngroups, plan["token_count"].astype(int)
    scored = lengths.clip(1, pipeline.study.attribution.max_tokens).groupby(plan["partition"]).sum()
    return Sample(len(plan), lengths.to_numpy(), len(scored), cells, float(scored.max() / scored.sum()), drawn=True)


def expected_sample(study: Study, corpus: Corpus) -> Sample:
    """What full bins would give, or all that the corpus has."""
    settings, taxonomy, eligible = study.sample, study.taxonomy, corpus.eligible(study)
    lengths = corpus.lengths[corpus.lengths >= settings.min_tokens]
    lengths = lengths if len(lengths) else np.array([settings.min_tokens])
    per_bin = (
        -(-settings.tokens_per_bin // max(lengths.mean(), 1)) if settings.tokens_per_bin else settings.docs_per_bin
    )
    drawn = np.minimum(eligible, per_bin)
    if wanted := settings.proportional_docs:
        drawn = np.minimum(eligible, wanted * corpus.bin_shares / corpus.bin_shares.sum())
    documents, waves = max(round(drawn.sum()), 1), np.ceil(drawn.round(6) / settings.wave_size)
    topics = waves.reshape(len(taxonomy.topics), -1).any(1).sum()
    shards, cells = (min(max(int(count), 1), documents) for count in (waves.max() * topics, waves.sum()))
    full_shard = min(drawn.max(), settings.wave_size) * len(taxonomy.formats) / documents
    return Sample(documents, lengths, shards, cells, min(max(full_shard, 1 / shards), 1), drawn=False)
