"""The stages that describe the documents' scores, before any map is made."""

from pathlib import Path

from capprov.analysis.distributions import distribution_tables, extreme_documents
from capprov.graph import STUDY, Facts, Input, Setting, Stage, Uses
from capprov.schemas.analysis import SCORE_DISTRIBUTIONS
from capprov.schemas.attribution import BIN_DOCUMENTS
from capprov.stages.analysis.matrices import Scores
from capprov.stages.attribution.documents import ScoredTexts
from capprov.stages.attribution.exact import ExactScores
from capprov.stages.corpus.rendering import Reading
from capprov.stages.models import ModelPins, pinned_model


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
