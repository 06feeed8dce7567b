"""The stages that describe what lies behind the maps: scores, documents, wording, and simpler explanations."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from scipy import sparse

from capprov.analysis.distributions import distribution_tables, extreme_documents
from capprov.analysis.lexical import Document, LexicalSample, source_name
from capprov.analysis.maps import Array, standardize
from capprov.analysis.patterns import consensus_bins, profile_clusters, recurrent_documents
from capprov.analysis.reliability import is_top, top_count
from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import tracked
from capprov.schemas import analysis as schemas
from capprov.schemas.analysis import RIVAL_MAPS, SCORE_DISTRIBUTIONS
from capprov.schemas.attribution import BIN_DOCUMENTS
from capprov.stages.analysis.matrices import MapEvidence, Scores, corpus_counts
from capprov.stages.attribution.controls import TEMPLATES_FILE, Controls
from capprov.stages.attribution.documents import ScoredShards, ScoredTexts
from capprov.stages.attribution.exact import ExactScores
from capprov.stages.attribution.gradients import QueryGradients, QueryVectors, stored_gradients
from capprov.stages.attribution.method import Method
from capprov.stages.attribution.probes import IndexScores
from capprov.stages.corpus.rendering import Reading
from capprov.stages.corpus.statistics import CorpusStatistics
from capprov.stages.corpus.words import StoredCounts, WordCounts
from capprov.stages.evaluation.items import query_set_key
from capprov.stages.evaluation.results import BenchmarkGate
from capprov.stages.models import ModelPins, pinned_model


class LexicalProfiles(Stage):
    """How the most supporting bins are worded.

    One row for each map and each feature of wording, such as the use of pronouns: how far the text of the map's top
    bins differs in it from the whole corpus.
    """

    name = "lexical_profiles"
    tables = schemas.LEXICAL_PROFILES

    maps = Uses(MapEvidence)
    corpus = Input(CorpusStatistics, through=maps)
    texts = Uses(ScoredTexts)
    preset = Setting(STUDY.corpus.preset)
    top_bins = Setting(STUDY.analysis.top_bins)
    lexical_docs_per_bin = Setting(STUDY.analysis.lexical_docs_per_bin)

    def build(self, out: Path) -> Facts:
        # Each bin's first priority ranks are a random sample of it.
        documents = (
            Document(row["bin_id"], row["text"], row["url"], source_name(row["source_file"], self.preset == "dolma3"))
            for row in self.texts.read("Counting words", lambda row: row["rank"] < self.lexical_docs_per_bin)
        )
        sample, profiles, cues = LexicalSample(documents, self.maps.bins, corpus_counts(self.corpus)), [], []
        for name, means in self.maps.column("mean_score").items():
            top = is_top(means, top_count(self.top_bins, int(np.isfinite(means).sum())))
            if sample.counts[top].any():
                profiles += [{"benchmark": name, **row} for row in sample.profile(top)]
                cues += [{"benchmark": name, **row} for row in sample.cues(top)]
        self.write_tables(out, lexical_profiles=profiles, lexical_bins=sample.bin_rows(), provenance_cues=cues)
        return {"documents": int(sample.counts.sum())}


class Consensus(Stage):
    """The bins that support several benchmarks.

    One row for each bin, in order of how many of the query sets in `analysis.consensus` it supports. Other tables
    group the maps that are alike, and list the documents that strongly support several of those query sets.
    """

    name = "consensus"
    tables = schemas.CONSENSUS

    maps = Uses(MapEvidence)
    index = Input(IndexScores, through=maps, optional=True)
    gate = Input(BenchmarkGate)
    chosen = Setting(STUDY.analysis.consensus)

    @stands_for(gate, chosen)
    def _voters(self) -> Recipe:
        sets, chosen = self.maps.sets, self.chosen
        if chosen is None:  # a variant would give its benchmark a second vote
            main = [row["benchmark"] for row in self.gate.rows("benchmark_gate") if row["tier"] == "main"]
            chosen = [name for name in main if not sets[name].variant_of]
        return {"voters": [name for name in sets if name in chosen]}

    def build(self, out: Path) -> Facts:
        maps, voters = self.maps.column("zscore"), self._voters["voters"]
        lists = self.index.table_files("query_top_documents")
        recurrent = recurrent_documents(lists, voters) if lists and len(voters) > 1 else []
        self.write_tables(
            out,
            consensus_bins=consensus_bins({name: maps[name] for name in voters}, self.maps.bins),
            profile_clusters=[row | {"votes": row["benchmark"] in voters} for row in profile_clusters(maps)],
            recurrent_documents=recurrent,
        )
        return {"voters": len(voters), "recurrent_documents": len(recurrent)}


class ScoreDistributions(Stage):
    """How the documents' scores are spread.

    One row for each benchmark: the mean, spread and shape of its documents' scores, and their correlation with length.
    """

    name = "score_distributions"
    version = 2
    tables = SCORE_DISTRIBUTIONS

    scores = Uses(Scores)

    def build(self, out: Path) -> Facts:
        tables = distribution_tables(self.scores.files)
        self.write_tables(out, **tables)
        return {"distributions": len(tables["score_summaries"])}


class BinDocuments(Stage):
    """The strongest documents of each bin.

    One row for each of a bin's most supporting and most opposing documents, with an excerpt of the scored text.
    """

    name = "bin_documents"
    version = 2
    tables = {"bin_documents": BIN_DOCUMENTS}
    only_if = STUDY.report.include_documents

    scores = Uses(Scores)
    texts = Uses(ScoredTexts)
    exact = Input(ExactScores, optional=True)
    reading = Uses(Reading, through=scores)
    pins = Input(ModelPins, through=scores)
    max_tokens = Setting(STUDY.attribution.max_tokens, through=scores)
    documents_per_cell = Setting(STUDY.report.documents_per_cell)
    excerpt_chars = Setting(STUDY.report.excerpt_chars)

    def build(self, out: Path) -> Facts:
        rows = extreme_documents(self.scores.files, self.documents_per_cell, self.exact.table("exact_scores"))
        wanted = {row["doc_id"] for row in rows}
        reader, found = self.reading.reader(pinned_model(self.pins, "documents"), self.max_tokens), {}
        for row in self.texts.read("Reading excerpts", lambda row: row["doc_id"] in wanted):
            excerpt = _excerpt(reader.stretch(row["doc_id"], row["text"]), self.excerpt_chars)
            found[row["doc_id"]] = {"url": row["url"], "excerpt": excerpt}
        self.write_tables(out, bin_documents=[row | found[row["doc_id"]] for row in rows])
        return {"documents": len(found)}


def _excerpt(text: str, length: int) -> str:
    text = text.strip()
    return text if len(text) <= length else f"{text[:length].rstrip()}…"


class RivalMaps(Stage):
    """The maps that simpler explanations would give.

    One row for each benchmark or probe and each scored bin: its z if only the words that it shares with the questions
    counted, and its z for the prompt's template without any content. The table `item_scores` gives scores a scale:
    what one of a benchmark's own items scores for the others.
    """

    name = "rival_maps"
    tables = RIVAL_MAPS

    maps = Uses(MapEvidence)
    scored = Uses(ScoredShards)
    vectors = Input(QueryVectors)
    gradients = Input(QueryGradients, through=vectors)
    method = Uses(Method, through=vectors)
    controls = Input(Controls, optional=True)
    word_counts = Input(WordCounts)

    def build(self, out: Path) -> Facts:
        counts, bins, templates = StoredCounts(self.word_counts.output), self.maps.bins, self._template_maps()
        each_bin, unknown = sparse.csr_array(sparse.diags_array(counts.words, dtype=float)), np.full(len(bins), np.nan)
        rows, scales = [], []
        for name, scores in self.maps.column("mean_score").items():
            by_words, filled = unknown, np.isfinite(scores)
            if counts.words.any() and name in counts.names and counts.occurrences[name].any():
                by_words = -counts.model(name, each_bin).losses_alone()
            rivals = {"words_z": by_words, "template_z": templates.get(query_set_key(name), unknown)}
            rows += bins[filled].rows({key: standardize(own[filled]) for key, own in rivals.items()}, benchmark=name)
            scales.append({"benchmark": name, "item_score": self._item_score(name)})
        self.write_tables(out, rival_maps=rows, item_scores=scales)
        return {"maps": len(scales), "templates": len(templates)}

    def _template_maps(self) -> dict[str, Array]:
        if not (templates := load_file(self.controls.output.file(TEMPLATES_FILE)) if self.controls.on else {}):
            return {}
        vectors = np.array([vector.ravel() for vector in templates.values()])
        totals, documents = np.zeros((len(self.maps.bins), len(vectors))), np.zeros((len(self.maps.bins), 1))
        for shard in tracked("Bin sums for the templates", self.scored.shards.outputs, "shards"):
            own = load_file(shard.file("bin_sums.safetensors"))
            totals[own["bin_ids"] - 1] += own["sums"].sum(1).reshape(-1, vectors.shape[1]) @ vectors.T
            documents[own["bin_ids"] - 1, 0] += own["counts"].sum(1)
        return dict(zip(templates, (totals / documents.clip(1)).T, strict=True))

    def _item_score(self, name: str) -> float | None:
        """The mean score of a benchmark's items when they are read as documents. None is scored against itself."""
        from capprov.attribution.scoring import query_groups

        asked = load_file(self.vectors[query_set_key(name)].file("vectors.safetensors"))["groups"].astype(float)
        gradients, (count, projections, _) = self.gradients[query_set_key(name)], asked.shape
        read = query_groups(stored_gradients(gradients), self.method.metric(), gradients.facts["queries"])[1].numpy()
        pairs = (asked.sum(0) * read.sum(0, dtype=float)).sum() - (asked * read).sum()
        return float(pairs / (count * (count - 1) * projections)) if count > 1 else None
