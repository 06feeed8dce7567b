"""The stages that score the working set and gather the scores."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from safetensors import safe_open
from safetensors.numpy import load_file

from capprov.attribution.repeats import repeats_by_bin
from capprov.attribution.tables import score_table, write_extremes
from capprov.graph import STUDY, Facts, Input, Inputs, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import NotBuilt, console, first_few, tracked
from capprov.schemas.attribution import DOCUMENT_SCORES, EXCLUDED_DOCUMENTS, SHARD_DOCUMENTS, TOP_DOCUMENTS
from capprov.schemas.corpus import DOCUMENTS_FILE, stored_documents
from capprov.stages.attribution.gradients import BenchmarkGradients, QueryVectors
from capprov.stages.attribution.method import Method, Sketch
from capprov.stages.corpus.rendering import Reading
from capprov.stages.corpus.sampling import SHARDS, WorkingSetManifest, content_digest, wave_of
from capprov.stages.corpus.texts import WorkingSet
from capprov.stages.evaluation.items import query_set_key
from capprov.stages.models import ModelPins, Preflight, pinned_model
from capprov.store import Output

REPEATS_FILE, INDEX_FOLDER = "repeats.json", "index"


class ShardScores(Stage):
    """Documents' scores, a shard at a time.

    One row for each document of one topic in one wave. A single gradient pass scores it against every benchmark and
    adds it to its bin's gradient sum.
    """

    name = asset = "shard_scores"
    tables = {"shard_documents": SHARD_DOCUMENTS}
    partitions = SHARDS
    after = (Preflight,)
    partial = True
    gpu = True

    working_set = Input(WorkingSet)
    manifest = Input(WorkingSetManifest)
    pins = Input(ModelPins)
    vectors = Input(QueryVectors)
    queries = Uses(BenchmarkGradients)
    sketch = Uses(Sketch)
    method = Uses(Method)
    reading = Uses(Reading)
    max_tokens = Setting(STUDY.attribution.max_tokens)
    keep_index = Setting(STUDY.attribution.keep_index)
    allow_partial = Setting(STUDY.attribution.allow_partial, changes_result=False)

    @stands_for(working_set, manifest, pins, vectors)
    def _content(self) -> Recipe:
        """The recipe names the shard's own documents, so a larger sample or a moved file scores nothing again."""
        return {
            "documents": content_digest(self.manifest, self.key),
            "model": pinned_model(self.pins, "documents").reading(self.max_tokens),
            "vectors_code": QueryVectors.version,
        }

    @stands_for(keep_index)
    def _index(self) -> Recipe:
        """An unset `keep_index` counts as false in the recipe, so only an explicit `true` has a shard scored again."""
        return {"keep_index": bool(self.keep_index)}

    def usable(self, missing: list[str]) -> list[str]:
        """With `allow_partial`, later stages go on with the shards of the complete waves."""
        broken = set(map(wave_of, missing))
        complete = [shard for shard in SHARDS.keys(self.manifest) if wave_of(shard) not in broken]
        if complete and self.allow_partial:
            return complete
        advice = "Backfill them, or set attribution.allow_partial to use the complete waves."
        error = NotBuilt(self.name, missing[0])
        error.args = (
            f"{self.name} is missing for {first_few(missing, 30)}. {advice if complete else 'No wave is complete.'}",
        )
        raise error

    def build(self, out: Path) -> Facts:
        import torch
        from safetensors.torch import save_file

        from capprov.attribution.index import is_kept
        from capprov.attribution.passes import GradientPass, document_windows
        from capprov.attribution.scoring import ShardScorer

        documents, pin = self.working_set.table("working_set"), pinned_model(self.pins, "documents")
        vectors = [self.vectors[query_set_key(name)] for name in self.queries.names]
        means = torch.from_numpy(np.stack([load_file(v.file("vectors.safetensors"))["mean"] for v in vectors]))
        engine = self.sketch.load_engine(pin)
        places = list(zip(documents["bin_id"].to_pylist(), documents["rank"].to_pylist(), strict=True))
        keep = is_kept(self.keep_index, self.manifest.output.facts["documents"], means[0].numel())
        scorer = ShardScorer(self.method.metric(engine.device.type), means.to(engine.device), places, keep)
        work = GradientPass(f"Scoring {self.key}", "documents", len(documents), scorer.totals, scorer.update)
        reader = self.reading.reader(pin, self.max_tokens)
        windows = document_windows(self.working_set.output.file(DOCUMENTS_FILE), reader)
        facts = work.run(engine, windows, out / INDEX_FOLDER if keep else None, self.own.checkpoints)
        scores = scorer.totals["scores"]  # [documents, benchmarks, projections]
        save_file({"scores": scores, "digests": torch.from_numpy(work.digests)}, out / "scores.safetensors")
        save_file(scorer.bin_sums(), out / "bin_sums.safetensors")
        columns = {name: documents[name] for name in SHARD_DOCUMENTS.names[:-1]} | {"scored_tokens": work.tokens}
        self.write_tables(out, shard_documents=columns)
        return facts | {"device": engine.device.type}


class ScoredShards(Inputs):
    """The scored shards that later stages may use, and the documents in them."""

    shards = Input(ShardScores)
    working_set = Input(WorkingSet, through=shards)

    @property
    def texts(self) -> list[Output]:
        return [self.working_set[key] for key in self.shards.keys]

    def documents(self, key: str) -> pa.Table:
        """A shard's rows of the working set and their `scored_tokens`, in the order of its stored arrays."""
        scored, documents = self.shards[key].table("shard_documents"), self.working_set[key].table("working_set")
        if not scored["doc_id"].equals(documents["doc_id"]):
            raise RuntimeError(f"shard_scores[{key}] does not list the documents of working_set[{key}] in their order")
        return documents.append_column("scored_tokens", scored["scored_tokens"])

    def repeats(self, keys: list[str], left_out: pa.ChunkedArray | None = None) -> list[dict[str, Any]]:
        """Gives each bin whose passages recur in its topic or format, with the mean number of copies of a passage."""
        parts = []
        for key in keys:
            with safe_open(self.shards[key].file("scores.safetensors"), "np") as file:
                if "digests" in file.keys():  # noqa: SIM118
                    documents = self.documents(key).append_column("digests", pa.array(list(file.get_tensor("digests"))))
                    parts.append(documents.select(["doc_id", "topic", "format", "bin_id", "digests", "scored_tokens"]))
        if not parts:
            return []
        kept = pa.concat_tables(parts)
        return repeats_by_bin(kept.filter(~pc.field("doc_id").isin(left_out)) if left_out else kept)


class ScoredTexts(Inputs):
    """The texts of the scored documents, for a stage whose result does not depend on their scores."""

    scored = Uses(ScoredShards)

    @stands_for(scored)
    def _texts(self) -> Recipe:
        return {"texts": self.scored.texts}

    def read(self, title: str, wanted: Callable[[dict[str, Any]], bool]) -> Iterator[dict[str, Any]]:
        """Yields the rows of the working set that `wanted` accepts, each with its `text` and `url`."""
        for shard in tracked(title, self.scored.texts, "shards"):
            listing = shard.table("working_set", ["doc_id", "bin_id", "rank", "source_file"]).to_pylist()
            if rows := {line: row for line, row in enumerate(listing) if wanted(row)}:
                documents = stored_documents(shard.file(DOCUMENTS_FILE), rows)
                for row, document in zip(rows.values(), documents, strict=True):
                    yield row | {"text": document["text"], "url": document.get("url")}


class DocumentScores(Stage):
    """Each document's influence on each benchmark.

    One row for each document and benchmark. A positive score supports the benchmark.
    """

    name = "document_scores"
    tables = {name: DOCUMENT_SCORES, "top_documents": TOP_DOCUMENTS, "excluded_documents": EXCLUDED_DOCUMENTS}
    scored = Uses(ScoredShards)
    queries = Uses(BenchmarkGradients)
    top_k = Setting(STUDY.attribution.top_k)

    @stands_for(queries)
    def _names(self) -> Recipe:
        return {"planned": self.scored.shards.all_keys, "benchmarks": self.queries.names}

    def build(self, out: Path) -> Facts:
        shards, excluded = self.scored.shards, []
        with pq.ParquetWriter(out / "document_scores.parquet", DOCUMENT_SCORES, compression="zstd") as writer:
            for key in tracked("Gathering scores", shards.keys, "shards"):
                documents = self.scored.documents(key)
                scores = load_file(shards[key].file("scores.safetensors"))["scores"]
                tables = [score_table(documents, name, scores[:, i]) for i, name in enumerate(self.queries.names)]
                writer.write_table(pa.concat_tables(tables))
                excluded += documents["doc_id"].filter(documents["scored_tokens"].to_numpy() == 0).to_pylist()
        write_extremes(out / "document_scores.parquet", out / "top_documents.parquet", self.top_k)
        reasons = [{"doc_id": doc_id, "reason": "fewer than two tokens, or none with loss"} for doc_id in excluded]
        self.write_tables(out, excluded_documents=reasons)
        if excluded:
            console.print(f"warning: {len(excluded):,} documents have no token with loss: {first_few(excluded)}.")
        if repeats := self.scored.repeats(shards.keys):
            (out / REPEATS_FILE).write_text(json.dumps(repeats))
        return {"excluded": len(excluded), **self._coverage()}

    def _coverage(self) -> Facts:
        done, planned = (len(set(map(wave_of, keys))) for keys in (self.scored.shards.keys, self._names["planned"]))
        if done < planned:
            console.print(f"warning: these scores are partial: {done} of {planned} waves are complete.")
        facts = [output.facts for output in self.scored.shards.outputs]
        tokens = sum(shard["tokens"] for shard in facts)
        seconds = sum(shard["tokens"] / shard["tokens_per_second"] for shard in facts if shard["tokens_per_second"])
        return {
            "documents": sum(shard["documents"] for shard in facts),
            "tokens": tokens,
            "tokens_per_second": round(tokens / seconds, 1) if seconds else 0,
            "partial": done < planned,
            "waves": done,
            "waves_planned": planned,
        }
