"""The stages that describe the scores and the text behind the maps, and what the query sets share."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson

from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.messages.progress import progress
from capprov.report.sections import Row
from capprov.schemas import analysis as schemas
from capprov.schemas.corpus import DOCUMENTS_FILE
from capprov.stages.analysis import inputs
from capprov.store import Output
from capprov.store.recipes import Recipe
from capprov.study import Study


class ScoreDistributions(Stage):
    """One row for each benchmark: the shape of its document scores, and how they depend on document length."""

    name = "score_distributions"
    deps = ("document_scores", "index_scores")
    tables = {
        "score_summaries": schemas.SCORE_SUMMARIES,
        "score_histograms": schemas.SCORE_HISTOGRAMS,
        "score_by_length": schemas.SCORE_BY_LENGTH,
    }

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {"scores": inputs.score_outputs(pipeline)}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.analysis.distributions import distribution_tables

        tables = distribution_tables(inputs.score_files(pipeline))
        inputs.write_tables(self, out, tables)
        return {"distributions": len(tables["score_summaries"])}


class BinDocuments(Stage):
    """One row for each of a bin's most supporting and most opposing documents, with the start of its text."""

    name = "bin_documents"
    deps = ("document_scores", "index_scores", "working_set")
    tables = {"bin_documents": schemas.BIN_DOCUMENTS}

    def enabled(self, study: Study) -> bool:
        return study.report.include_documents

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        settings = pipeline.study.report.model_dump(include={"documents_per_cell", "excerpt_chars"})
        return {"scores": inputs.score_outputs(pipeline), "texts": _scored_shards(pipeline), **settings}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.analysis.distributions import extreme_documents

        settings, shards = pipeline.study.report, _scored_shards(pipeline)
        rows = extreme_documents(inputs.score_files(pipeline), settings.documents_per_cell)
        wanted, found = {row["doc_id"] for row in rows}, {}
        with progress("Reading excerpts", len(shards), "shards") as advance:
            for shard in shards:
                chosen = [row for row in _listing(shard) if row["doc_id"] in wanted]
                for row in _with_texts(shard, chosen):
                    found[row["doc_id"]] = {"url": row["url"], "excerpt": _excerpt(row["text"], settings.excerpt_chars)}
                advance(1)
        inputs.write_tables(self, out, {"bin_documents": [row | found[row["doc_id"]] for row in rows]})
        return {"documents": len(found)}


def _excerpt(text: str, length: int) -> str:
    text = text.strip()
    return text if len(text) <= length else f"{text[:length].rstrip()}…"


def _scored_shards(pipeline: Pipeline) -> list[Output]:
    from capprov.stages.attribution import scored_shards

    return [pipeline.output("working_set", key) for key in scored_shards(pipeline)]


def _listing(shard: Output) -> list[Row]:
    rows = shard.table("working_set", ["doc_id", "bin_id", "rank", "source_file"]).to_pylist()
    return [{"line": line, **row} for line, row in enumerate(rows)]


def _with_texts(shard: Output, rows: list[Row]) -> Iterator[Row]:
    """Adds text and url to some rows of a shard's listing, and parses no other line."""
    by_line = {row["line"]: row for row in rows}
    if by_line:
        with shard.file(DOCUMENTS_FILE).open("rb") as file:
            for line, raw in enumerate(file):
                if line in by_line:
                    document = orjson.loads(raw)
                    yield by_line[line] | {"text": document["text"], "url": document.get("url")}


class LexicalProfiles(Stage):
    """One row for each map and lexical feature: how the text of its top bins differs from the corpus."""

    name = "lexical_profiles"
    deps = ("bin_matrices", "working_set")
    tables = {
        "lexical_profiles": schemas.LEXICAL_PROFILES,
        "lexical_bins": schemas.LEXICAL_BINS,
        "provenance_cues": schemas.PROVENANCE_CUES,
    }

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        settings = pipeline.study.analysis.model_dump(include={"top_bins", "lexical_docs_per_bin"})
        preset = pipeline.study.corpus.preset
        return {
            "maps": pipeline.output("bin_matrices"),
            "texts": _scored_shards(pipeline),
            "preset": preset,
            **settings,
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.analysis.lexical import Document, LexicalSample, source_name
        from capprov.analysis.maps import Bins
        from capprov.analysis.reliability import is_top, top_count

        dolma3 = pipeline.study.corpus.preset == "dolma3"
        documents = (
            Document(row["bin_id"], row["text"], row["url"], source_name(row["source_file"], dolma3))
            for row in self._first_documents(pipeline)
        )
        sample = LexicalSample(documents, Bins.of(pipeline.study.taxonomy), inputs.corpus_counts(pipeline))
        tables: dict[str, list[Row]] = {
            "lexical_profiles": [],
            "lexical_bins": sample.bin_rows(),
            "provenance_cues": [],
        }
        for name, means in inputs.bin_columns(pipeline, "mean_score").items():
            top = is_top(means, top_count(pipeline.study.analysis.top_bins, int(np.isfinite(means).sum())))
            if sample.counts[top].any():
                tables["lexical_profiles"] += [{"benchmark": name, **row} for row in sample.profile(top)]
                tables["provenance_cues"] += [{"benchmark": name, **row} for row in sample.cues(top)]
        inputs.write_tables(self, out, tables)
        return {"documents": int(sample.counts.sum())}

    def _first_documents(self, pipeline: Pipeline) -> Iterator[Row]:
        """Each bin's first priority ranks, which are a random sample of it."""
        shards, limit = _scored_shards(pipeline), pipeline.study.analysis.lexical_docs_per_bin
        with progress("Counting words", len(shards), "shards") as advance:
            for shard in shards:
                yield from _with_texts(shard, [row for row in _listing(shard) if row["rank"] < limit])
                advance(1)


class Consensus(Stage):
    """One row for each bin, in order of how many benchmarks and probes it supports. Also clusters of their maps."""

    name = "consensus"
    deps = ("bin_matrices", "index_scores")
    tables = {
        "consensus_bins": schemas.CONSENSUS_BINS,
        "profile_clusters": schemas.PROFILE_CLUSTERS,
        "recurrent_documents": schemas.RECURRENT_DOCUMENTS,
    }

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {"maps": pipeline.output("bin_matrices"), "voters": _voters(pipeline)}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.analysis.maps import Bins
        from capprov.analysis.probes import consensus_bins, profile_clusters, recurrent_documents

        maps, voters = inputs.bin_columns(pipeline, "zscore"), _voters(pipeline)
        lists = pipeline.table_files("query_top_documents") if "index_scores" in pipeline.stages else []
        tables = {
            "consensus_bins": consensus_bins({name: maps[name] for name in voters}, Bins.of(pipeline.study.taxonomy)),
            "profile_clusters": [row | {"votes": row["benchmark"] in voters} for row in profile_clusters(maps)],
            "recurrent_documents": recurrent_documents(lists, voters) if lists and len(voters) > 1 else [],
        }
        inputs.write_tables(self, out, tables)
        return {"voters": len(voters), "recurrent_documents": len(tables["recurrent_documents"])}


def _voters(pipeline: Pipeline) -> list[str]:
    """A variant would give its benchmark a second vote."""
    sets, chosen = pipeline.study.query_sets, pipeline.study.analysis.consensus
    if chosen is None:
        main = {row["benchmark"] for row in pipeline.table("benchmark_gate").to_pylist() if row["tier"] == "main"}
        return [name for name, settings in sets.items() if name in main and not settings.variant_of]
    return [name for name in sets if name in chosen]
