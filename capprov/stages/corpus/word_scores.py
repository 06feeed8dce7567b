"""The stage that ranks the whole corpus without a model."""

from pathlib import Path

import numpy as np

from capprov.corpus.census import target_terms, word_scores
from capprov.corpus.enrichment import rows_by_file
from capprov.corpus.writing import TableWriter, streamed
from capprov.graph import STUDY, Facts, Input, Recipe, Stage, Uses, stands_for
from capprov.messages import progress
from capprov.schemas import BENCHMARK, DOC_ID, real, table
from capprov.stages.corpus.census import StoredCounts, WordCounts
from capprov.stages.corpus.dedup import DedupManifest, kept_digest
from capprov.stages.corpus.rendering import Rendering
from capprov.stages.corpus.scan import ScannedBatch
from capprov.stages.corpus.sources import BATCHES
from capprov.stages.evaluation.contamination import SoughtItems

WORD_SCORES = table(DOC_ID, BENCHMARK, real("score", "How much of its text is in the benchmark's rare words."))
_PIECE_DOCUMENTS = 64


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
        targets = {
            name: (target_terms([item.whole_text for item in self.items.benchmarks[name].items])[0], weights)
            for name in counts.names
            if len(weights := counts.term_weights(name))
        }
        with streamed(self.firsts.output.file(f"dedup_manifest/{self.key}.parquet")) as manifest:
            rows, total = rows_by_file(manifest.iter_batches(2**18)), manifest.metadata.num_rows
        batch, holding = self.batch.open(), 0
        with (
            TableWriter(out / f"{self.name}.parquet", WORD_SCORES) as writer,
            progress(f"Scoring the words of {self.key}", total, "documents") as advance,
        ):
            for found in batch.reread(batch.files, rows):
                texts = renderer.for_labels(found).texts.to_pylist()
                clean = np.flatnonzero([not finder.find(text) for text in texts])
                for start in range(0, len(clean), _PIECE_DOCUMENTS):
                    own = clean[start : start + _PIECE_DOCUMENTS]
                    scored = word_scores([texts[at] for at in own], targets.values())
                    for name, scores in zip(targets, scored, strict=True):
                        writer.write({"doc_id": found.ids.take(own), "benchmark": [name] * len(own), "score": scores})
                holding += len(found) - len(clean)
                advance(len(found))
        return {"documents": total, "hold_test_items": holding}
