"""The stages that count each bin's words, and rank the whole corpus by them without a model."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy import sparse

from capprov.corpus import census
from capprov.corpus.census import PIECE_DOCUMENTS, target_terms, word_scores
from capprov.corpus.statistics import count_bins
from capprov.corpus.writing import TableWriter, pieces_of
from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import CapprovError, tracked
from capprov.mixing.forecast import WordModel, smoothed_frequencies
from capprov.schemas import BENCHMARK, DOC_ID, real, table
from capprov.schemas import corpus as schemas
from capprov.stages.corpus.dedup import DedupManifest, first_copies_file, kept_digest
from capprov.stages.corpus.enrichment import CorpusManifest
from capprov.stages.corpus.rendering import Rendering
from capprov.stages.corpus.scan import ScannedBatch
from capprov.stages.corpus.sources import BATCHES
from capprov.stages.corpus.statistics import BinEstimates
from capprov.stages.evaluation.contamination import SoughtItems
from capprov.store import Output

_ARRAYS_FILE = "counts.safetensors"
_SHARES_FILE, _WORDS_FILE = "shares.json", "words.parquet"
_MUCH_LACKING = 0.1


class CensusShares(Stage):
    """What share of each bin has its words counted."""

    name = "census_shares"
    interim = True

    corpus = Input(CorpusManifest)
    estimates = Input(BinEstimates, optional=True)
    taxonomy = Setting(STUDY.taxonomy, through=corpus)

    def build(self, out: Path) -> Facts:
        tokens = count_bins(self.corpus.table_files("corpus_manifest"), self.taxonomy.size, 0).tokens
        shares = census.census_shares(tokens)
        for row in self.estimates.rows("label_summary"):  # the labelled documents fill only this range of priorities
            shares = np.where(shares < 1, shares * row["looked_at"] / row["documents"], 1)
        (out / _SHARES_FILE).write_text(json.dumps(shares.tolist()))
        return {"sampled_bins": int((shares < 1).sum())}


class Census(Stage):
    """The words of each bin.

    The hashed words of a sample of each bin, for one batch of source files. They serve any benchmark.
    """

    name = "census"
    version = 2
    partitions = BATCHES

    batch = Uses(ScannedBatch)
    rendering = Uses(Rendering)
    corpus = Input(CorpusManifest)
    shares = Input(CensusShares)
    seed = Setting(STUDY.sample.seed)

    @stands_for(corpus, shares)
    def _chosen(self) -> Recipe:
        """Names the batch's labels and the shares by their content, so that other batches seldom cause a new count."""
        return {
            "labels": self.corpus.output.receipt["files"][self._manifest],
            "shares": self.shares.output.receipt["files"][_SHARES_FILE],
            "reserve": self.batch.scan.output.facts.get("reserve", {}).get("share", 1),
        }

    @property
    def _manifest(self) -> str:
        return f"corpus_manifest/{self.key}.parquet"

    def build(self, out: Path) -> Facts:
        shares = np.minimum(json.loads(self.shares.output.file(_SHARES_FILE).read_text()), self._chosen["reserve"])
        chosen = census.chosen_documents(self.corpus.output.file(self._manifest), self.seed, shares)
        batch = self.batch.open()
        chunks = batch.read_listed(f"Counting the words of {self.key}", chosen.to_batches())
        words = census.write_words(chosen, chunks, self.rendering.renderer(), out / _WORDS_FILE)
        return {"documents": len(chosen), "words": words, "files_read": len(batch.opened)}


def _terms(items: SoughtItems, name: str) -> tuple[np.ndarray, np.ndarray]:
    return target_terms([item.whole_text for item in items.benchmarks[name].items])


class WordCounts(Stage):
    """How often each bin has the benchmarks' words.

    One row for each benchmark or probe: how much of its text the census has words for. Documents that hold a test item
    do not count.
    """

    name = "word_counts"
    asset = "forecast"
    tables = {"word_coverage": schemas.WORD_COVERAGE}

    census = Input(Census)
    items = Uses(SoughtItems)
    taxonomy = Setting(STUDY.taxonomy)

    @stands_for(taxonomy)
    def _counted(self) -> Recipe:
        benchmarks = self.items.benchmarks
        sets = [(name, benchmarks.output(name)) for name, own in benchmarks.sets.items() if not own.variant_of]
        return {"bins": self.taxonomy.size, "sets": sets}

    def build(self, out: Path) -> Facts:
        names = [name for name, _ in self._counted["sets"]]
        targets = [_terms(self.items, name) for name in names]
        files = [output.file(_WORDS_FILE) for output in self.census.outputs]
        common = census.common_terms(files, sum(output.facts["words"] for output in self.census.outputs))
        terms = np.unique(np.concatenate([np.zeros(1, np.uint32), common, *(own for own, _ in targets)]))
        occurrences = np.zeros((len(names), len(terms)))
        for row, (own, weights) in zip(occurrences, targets, strict=True):
            row[np.searchsorted(terms, own)] = weights
        counting = tracked("Counting", files, "batches")
        arrays, left_out = census.tally(counting, terms, self.taxonomy.size, self.items.finder().find_among)
        save_file(arrays | {"occurrences": occurrences, "common": np.searchsorted(terms, common)}, out / _ARRAYS_FILE)
        sizes = occurrences.sum(1)
        lacking = occurrences @ np.isin(np.arange(len(terms)), arrays["indices"], invert=True) / sizes.clip(1)
        self.write_tables(out, word_coverage={"benchmark": names, "words": sizes.astype(int), "lacking": lacking})
        return {"words": int(arrays["words"].sum()), "terms": len(terms), "hold_test_items": left_out}


class StoredCounts:
    """Reads an output of `word_counts`. Its `model` fits word frequencies, given each bin's tokens in each region."""

    def __init__(self, output: Output) -> None:
        arrays, self._output = load_file(output.file(_ARRAYS_FILE)), output
        self._coverage = output.table("word_coverage").to_pylist()
        self.names = [row["benchmark"] for row in self._coverage]
        self.occurrences = dict(zip(self.names, arrays["occurrences"], strict=True))
        self.words, self._common = arrays["words"], arrays["common"]
        self.clean_shares = 1 - arrays["left_out_words"] / (self.words + arrays["left_out_words"]).clip(1)
        shape = len(self.words), arrays["occurrences"].shape[1]
        self._counts = sparse.csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), shape)

    def model(self, name: str, tokens: sparse.csr_array) -> WordModel:
        if not len(terms := np.flatnonzero(self.occurrences[name])):
            raise CapprovError(f"the items of {name} have no words to count")
        frequencies, mean = smoothed_frequencies(self._counts[:, terms], self.words, tokens)
        return WordModel.of_benchmark(frequencies, mean, self.occurrences[name][terms])

    def term_weights(self, name: str) -> np.ndarray:
        """How much commoner each of a benchmark's words is in it than in the corpus, in the order of their hashes."""
        terms = np.flatnonzero(self.occurrences[name])
        return census.term_weights(self.occurrences[name][terms], self._counts[:, terms].sum(0), self.words.sum())

    def general_model(self, tokens: sparse.csr_array, natural: np.ndarray) -> WordModel:
        return WordModel.of_corpus(smoothed_frequencies(self._counts[:, self._common], self.words, tokens)[0], natural)

    def cautions(self, names: Collection[str]) -> Iterator[str]:
        yield "Counting knows nothing of quality, of repeats, or of a skill that shares no words with its text."
        for row in (row for row in self._coverage if row["benchmark"] in names and row["lacking"] >= _MUCH_LACKING):
            yield f"{row['lacking']:.0%} of the text of {row['benchmark']} is in words that no region's count has."
        if flagged := self._output.facts["hold_test_items"]:
            yield f"Documents that hold a test item, and so were not counted: {flagged:,}."


WORD_SCORES = table(DOC_ID, BENCHMARK, real("score", "How much of its text is in the benchmark's rare words."))


class WordScores(Stage):
    """Every document's score by its words.

    One row for each benchmark or probe and each document in a batch of source files, but for those that hold a test
    item. `capprov select` goes by it where only a sample has gradients.
    """

    name = "word_scores"
    asset = "forecast"
    tables = {name: WORD_SCORES}
    partitions = BATCHES
    only_if = STUDY.analysis.rank_corpus

    batch = Uses(ScannedBatch)
    rendering = Uses(Rendering)
    firsts = Input(DedupManifest)
    counts = Input(WordCounts)
    items = Uses(SoughtItems, through=counts)

    @stands_for(firsts)
    def _kept(self) -> Recipe:
        return {"kept": kept_digest(self.firsts, self.key)}

    def build(self, out: Path) -> Facts:
        counts, finder, renderer = StoredCounts(self.counts.output), self.items.finder(), self.rendering.renderer()
        weights = {name: counts.term_weights(name) for name in counts.names}
        targets = {name: (_terms(self.items, name)[0], own) for name, own in weights.items() if len(own)}
        firsts, total, holding = pieces_of(first_copies_file(self.firsts, self.key)), 0, 0
        with TableWriter(out / f"{self.name}.parquet", WORD_SCORES) as writer:
            for found in self.batch.open().read_listed(f"Scoring the words of {self.key}", firsts):
                texts = renderer.for_labels(found).texts.to_pylist()
                clean = np.flatnonzero([not finder.find(text) for text in texts])
                for start in range(0, len(clean), PIECE_DOCUMENTS):
                    own = clean[start : start + PIECE_DOCUMENTS]
                    scored = word_scores([texts[at] for at in own], targets.values())
                    for name, scores in zip(targets, scored, strict=True):
                        writer.write({"doc_id": found.ids.take(own), "benchmark": [name] * len(own), "score": scores})
                total, holding = total + len(found), holding + len(found) - len(clean)
        return {"documents": total, "hold_test_items": holding}
