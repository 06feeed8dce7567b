"""The stages that describe the documents' scores, before any map is made."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from capprov.analysis.distributions import distribution_tables, extreme_documents
from capprov.graph import STUDY, Facts, Input, Inputs, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import tracked
from capprov.schemas.analysis import SCORE_DISTRIBUTIONS
from capprov.schemas.attribution import BIN_DOCUMENTS
from capprov.schemas.corpus import DOCUMENTS_FILE, stored_documents
from capprov.stages.attribution.documents import DocumentScores, ScoredShards
from capprov.stages.attribution.probes import IndexScores


class Scores(Inputs):
    """Each document's score against the benchmarks, and against the probes where the index is kept."""

    benchmarks = Input(DocumentScores)
    probes = Input(IndexScores, optional=True)

    @stands_for(benchmarks, probes)
    def _together(self) -> Recipe:
        return {"scores": [*self.benchmarks.outputs, *self.probes.outputs]}

    @property
    def files(self) -> list[Path]:
        return [*self.benchmarks.table_files("document_scores"), *self.probes.table_files("probe_scores")]


class ScoredTexts(Inputs):
    scored = Uses(ScoredShards)

    @stands_for(scored)
    def _texts(self) -> Recipe:
        return {"texts": self.scored.texts}

    def read(self, title: str, wanted: Callable[[dict[str, Any]], bool]) -> Iterator[dict[str, Any]]:
        """The wanted rows of the working set, with their `text` and `url`."""
        for shard in tracked(title, self.scored.texts, "shards"):
            listing = shard.table("working_set", ["doc_id", "bin_id", "rank", "source_file"]).to_pylist()
            if rows := {line: row for line, row in enumerate(listing) if wanted(row)}:
                documents = stored_documents(shard.file(DOCUMENTS_FILE), rows)
                for row, document in zip(rows.values(), documents, strict=True):
                    yield row | {"text": document["text"], "url": document.get("url")}


class ScoreDistributions(Stage):
    """One row for each benchmark: the shape of its document scores, and how they depend on document length."""

    name = "score_distributions"
    tables = SCORE_DISTRIBUTIONS

    scores = Uses(Scores)

    def build(self, out: Path) -> Facts:
        tables = distribution_tables(self.scores.files)
        self.write_tables(out, **tables)
        return {"distributions": len(tables["score_summaries"])}


class BinDocuments(Stage):
    """One row for each of a bin's most supporting and most opposing documents, with the start of its text."""

    name = "bin_documents"
    tables = {"bin_documents": BIN_DOCUMENTS}
    only_if = STUDY.report.include_documents

    scores = Uses(Scores)
    texts = Uses(ScoredTexts)
    documents_per_cell = Setting(STUDY.report.documents_per_cell)
    excerpt_chars = Setting(STUDY.report.excerpt_chars)

    def build(self, out: Path) -> Facts:
        rows = extreme_documents(self.scores.files, self.documents_per_cell)
        wanted = {row["doc_id"] for row in rows}
        found = {
            row["doc_id"]: {"url": row["url"], "excerpt": _excerpt(row["text"], self.excerpt_chars)}
            for row in self.texts.read("Reading excerpts", lambda row: row["doc_id"] in wanted)
        }
        self.write_tables(out, bin_documents=[row | found[row["doc_id"]] for row in rows])
        return {"documents": len(found)}


def _excerpt(text: str, length: int) -> str:
    text = text.strip()
    return text if len(text) <= length else f"{text[:length].rstrip()}…"
