"""The stages that keep some scored documents out of the evidence: those that hold a test item, and copies."""

import json
from pathlib import Path

import pyarrow.compute as pc

from capprov.attribution.repeats import left_out_documents
from capprov.graph import STUDY, Facts, Input, Partitions, Reader, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import CapprovError, console
from capprov.schemas.attribution import LEFT_OUT_DOCUMENTS
from capprov.stages.attribution.documents import REPEATS_FILE, ScoredShards, ScoredTexts
from capprov.stages.attribution.texts import TextScoring
from capprov.stages.corpus.sampling import WorkingSetManifest
from capprov.stages.corpus.statistics import CorpusStatistics
from capprov.stages.evaluation.contamination import Contamination
from capprov.store import fingerprint
from capprov.study import Study


class LeftOut(Stage):
    """Scored documents that count for nothing.

    One row for each document that holds a test item, or that is a copy of another. Pooled maps, verdicts and mixtures
    leave them out. The paper's tables keep them.
    """

    name = "left_out_documents"
    tables = {name: LEFT_OUT_DOCUMENTS}

    scored = Uses(ScoredShards)
    manifest = Input(WorkingSetManifest, through=scored)
    contamination = Input(Contamination)
    corpus = Input(CorpusStatistics)

    def build(self, out: Path) -> Facts:
        shards = self.scored.shards
        rows = left_out_documents(
            plan=self.manifest.table_files("sampling_plan"),
            contamination=self.contamination.table_files("contamination"),
            copies=self.corpus.table_files("text_copies"),
            scored=shards.table_files("shard_documents"),
        )
        if len(rows) == sum(output.facts["documents"] for output in shards.outputs):
            raise CapprovError(
                "every scored document holds an item of a benchmark or probe, so none is left for a map. If those "
                "items are examples that you are tracing, and no test, give their benchmark `behaviour: true`."
            )
        self.write_tables(out, left_out_documents=rows.to_pydict())
        (out / REPEATS_FILE).write_text(json.dumps(self.scored.repeats(shards.keys, rows["doc_id"])))
        holding = pc.sum(rows["holds_item"], min_count=0).as_py()
        if holding:
            console.print(
                f"Scored documents that hold a test item, and so count for nothing: {holding:,}. The table "
                "contamination lists them. For examples that you are tracing, give their benchmark `behaviour: true`."
            )
        digest = fingerprint(rows["doc_id"].to_pylist())
        return {"hold_test_items": holding, "copies": len(rows) - holding, "digest": digest}


def _one_if_any(left_out: Reader) -> list[str]:
    return ["all"] if left_out.output.receipt["rows"][LeftOut.name] else []


class LeftOutSums(Stage):
    """What the left-out documents added to their bins' gradient sums.

    A probe is scored from those sums alone, so these documents are read once more, and their gradients subtracted.
    """

    name = "left_out_sums"
    partitions = Partitions("left_out_parts", _one_if_any, LeftOut)
    gpu = True

    left_out = Input(LeftOut)
    texts = Uses(ScoredTexts)
    scoring = Uses(TextScoring, through=left_out)
    benchmarks = Setting(STUDY.benchmarks, changes_result=False)

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return len(study.query_sets) > len(study.benchmarks)

    @stands_for(left_out, texts)
    def _documents(self) -> Recipe:
        """The recipe names the left-out documents, so a new probe changes it only if others are then left out."""
        return {"documents": self.left_out.output.facts["digest"], "shards": self.texts.scored.shards.outputs}

    def build(self, out: Path) -> Facts:
        import torch
        from safetensors.torch import save_file

        from capprov.attribution.passes import score_examples
        from capprov.attribution.scoring import ShardScorer

        wanted = set(self.left_out.table(LeftOut.name)["doc_id"].to_pylist())
        reader, names, places, examples = self.scoring.reader(), [], [], []
        for row in self.texts.read("Reading the left-out documents", lambda row: row["doc_id"] in wanted):
            names.append(f"document {row['doc_id']!r}")
            places.append((row["bin_id"], row["rank"]))
            examples += reader.examples([row["doc_id"]], [row["text"]])
        engine = self.scoring.engine()
        any_vector = torch.from_numpy(self.scoring.query_vectors(next(iter(self.benchmarks)))[:1]).to(engine.device)
        scorer = ShardScorer(self.scoring.method.metric(engine.device.type), any_vector, places)
        _, facts = score_examples(engine, scorer, names, examples, self.own.checkpoints)
        sums = scorer.bin_sums()
        # Negated, they are one more shard, which cancels the documents in the others.
        save_file(sums | {"sums": -sums["sums"], "counts": -sums["counts"]}, out / "bin_sums.safetensors")
        return facts
