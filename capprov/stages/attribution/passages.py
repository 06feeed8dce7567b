"""The stage that splits the top documents' scores among their passages."""

from pathlib import Path

from capprov.attribution.passages import passage_rows, token_rows
from capprov.graph import STUDY, Facts, Input, Setting, Stage, Uses
from capprov.messages import tracked
from capprov.schemas import BENCHMARK, BIN, DOC_ID, table
from capprov.schemas.attribution import PLACE
from capprov.schemas.requests import PASSAGE_PARTS
from capprov.stages.attribution.documents import DocumentScores, ScoredTexts
from capprov.stages.attribution.exact import ExactScores
from capprov.stages.attribution.texts import TextScoring
from capprov.study import Study


class Passages(Stage):
    """The passages that earn a document its score.

    One row for each passage of each benchmark's most supporting documents: its part of the document's score.
    """

    name = "passages"
    tables = {name: table(BENCHMARK, PLACE, DOC_ID, *BIN, *PASSAGE_PARTS)}
    gpu = True

    scores = Input(DocumentScores)
    exact = Input(ExactScores, optional=True)
    texts = Uses(ScoredTexts)
    scoring = Uses(TextScoring)
    documents = Setting(STUDY.report.passages)

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return bool(study.report.passages and study.report.include_documents)

    def build(self, out: Path) -> Facts:
        import torch

        from capprov.attribution.tokenwise import token_parts

        ranked = (self.exact if self.exact.on else self.scores).rows("top_documents")
        top = [row for row in ranked if row["side"] == "top" and row["place"] <= self.documents]
        wanted = {row["doc_id"] for row in top}
        found = self.texts.read("Reading the top documents", lambda row: row["doc_id"] in wanted)
        texts, reader = {row["doc_id"]: row["text"] for row in found}, self.scoring.reader()
        engine, rows = self.scoring.engine(), []
        metric = self.scoring.method.metric(engine.device.type)
        for row in tracked("Splitting scores", top, "documents"):
            text, query = texts[row["doc_id"]], torch.from_numpy(self.scoring.query_vectors(row["benchmark"])[0])
            [example] = reader.examples([row["doc_id"]], [text])
            parts, _ = token_parts(engine, metric, query.to(engine.device), example)
            tokens = list(token_rows(text, reader.token_bounds(text, example), parts.tolist()))
            rows += [row | passage for passage in passage_rows(tokens)]
        self.write_tables(out, passages=rows)
        return {"documents": len(top)}
