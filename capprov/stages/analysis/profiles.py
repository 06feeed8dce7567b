"""The stages that describe the text behind the maps, and what the query sets share."""

from pathlib import Path

import numpy as np

from capprov.analysis.lexical import Document, LexicalSample, source_name
from capprov.analysis.patterns import consensus_bins, profile_clusters, recurrent_documents
from capprov.analysis.reliability import is_top, top_count
from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for
from capprov.schemas import analysis as schemas
from capprov.stages.analysis.matrices import MapEvidence, corpus_counts
from capprov.stages.attribution.documents import ScoredTexts
from capprov.stages.attribution.probes import IndexScores
from capprov.stages.corpus.statistics import CorpusStatistics
from capprov.stages.evaluation.results import BenchmarkGate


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

    One row for each bin, in order of how many benchmarks and probes it supports. Other tables group the maps that
    are alike, and list the documents that strongly support several of them.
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
