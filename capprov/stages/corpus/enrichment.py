"""The stages that label and measure each document."""

from functools import partial
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from capprov.corpus.dolma3 import folder_topic
from capprov.corpus.enrichment import CountTokens, Enricher, count_tokens, estimate_tokens, write_sidecars
from capprov.corpus.labels import FieldLabeller
from capprov.corpus.writing import TableWriter
from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.messages.errors import CapprovError
from capprov.messages.progress import console, progress
from capprov.models.loading import load_tokenizer
from capprov.schemas.corpus import CORPUS_MANIFEST, ENRICHED_SIDECARS
from capprov.stages.corpus.checks import SIDECARS_MATCH_SOURCES
from capprov.stages.corpus.dedup import kept_digest
from capprov.stages.corpus.labelling import (
    axis_recipe,
    label_axes,
    make_labeller,
    no_labels_advice,
    url_paths,
    uses_models,
)
from capprov.stages.corpus.sources import BATCHES, batch_recipe, rereader, source_batches
from capprov.stages.models import pinned_model
from capprov.store.recipes import Recipe, fingerprint
from capprov.study import Study


def _token_counter(pipeline: Pipeline) -> CountTokens:
    if pipeline.study.corpus.token_count == "estimate":
        return estimate_tokens
    return partial(count_tokens, load_tokenizer(pinned_model(pipeline, "documents")))


class EnrichedSidecars(Stage):
    """One row for each first copy in a batch of source files: its labels, their probabilities and its token count."""

    name = "enriched_sidecars"
    version = 2
    deps = ("dedup_manifest", "model_pins", "preflight", "label_models")
    partitions = BATCHES
    tables = {"enriched_sidecars": ENRICHED_SIDECARS}

    def uses_gpu(self, study: Study) -> bool:
        return uses_models(study)

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        corpus = pipeline.study.corpus
        folders = [folder_topic(file.path) for file in source_batches(pipeline)[key]] if corpus.preset else None
        return {
            **batch_recipe(pipeline, key),
            "first_copies": kept_digest(pipeline, key),
            "axes": pipeline.cached(
                "axis_recipes", lambda: [axis_recipe(pipeline, "topic"), axis_recipe(pipeline, "format")]
            ),
            "urls": url_paths(pipeline.study),
            "folder_topics": fingerprint(folders),
            "tokenizer": pinned_model(pipeline, "documents") if corpus.token_count == "tokenizer" else None,
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        topics, formats = make_labeller(pipeline, "topic"), make_labeller(pipeline, "format")
        from_fields = [labeller for labeller in (topics, formats) if isinstance(labeller, FieldLabeller)]
        paths = [path for labeller in from_fields for path in (labeller.field, labeller.probabilities) if path]
        reader = rereader(
            pipeline, (*paths, *url_paths(pipeline.study)), tuple(labeller.confidence for labeller in from_fields)
        )
        enricher = Enricher(pipeline.study.taxonomy, topics, formats, _token_counter(pipeline))
        firsts = pipeline.output("dedup_manifest").file(f"dedup_manifest/{key}.parquet")
        with progress(f"Enriching {key}", pq.read_metadata(firsts).num_rows, "documents") as advance:
            counts = write_sidecars(source_batches(pipeline)[key], firsts, reader, enricher, out / self.name, advance)
        return counts | {"unknown_labels": sum(labeller.unknown_count for labeller in from_fields)}


class CorpusManifest(Stage):
    """One row for each unique document, with its bin and token count. A document without both labels has no bin."""

    name = "corpus_manifest"
    deps = ("enriched_sidecars",)
    tables = {"corpus_manifest": CORPUS_MANIFEST}
    checks = (SIDECARS_MATCH_SOURCES,)

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {"sidecars": pipeline.outputs("enriched_sidecars")}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        sidecars = {batch: pipeline.output("enriched_sidecars", batch) for batch in pipeline.keys("enriched_sidecars")}
        names = ("documents", "unlabelled", "unknown_labels")
        facts = {name: sum(output.facts[name] for output in sidecars.values()) for name in names}
        facts |= {"without_topic": 0, "without_format": 0, "tokens": 0}
        with progress("Joining the sidecars", facts["documents"], "documents") as advance:
            for batch, output in sidecars.items():
                with TableWriter(out / self.name / f"{batch}.parquet", CORPUS_MANIFEST) as writer:
                    for path in output.table_files("enriched_sidecars"):
                        for piece in pq.ParquetFile(path).iter_batches(columns=CORPUS_MANIFEST.names):
                            writer.write(piece)
                            facts["without_topic"] += piece["topic"].null_count
                            facts["without_format"] += piece["format"].null_count
                            facts["tokens"] += pc.sum(piece["token_count"], min_count=0).as_py()
                            advance(len(piece))
        if facts["unlabelled"] == facts["documents"]:
            raise CapprovError(_why_no_bins(pipeline.study, facts))
        if facts["unlabelled"]:
            console.print(f"Documents without both labels, so in no bin: {facts['unlabelled']:,}.")
        return facts


def _why_no_bins(study: Study, facts: Facts) -> str:
    for name, axis in label_axes(study).items():
        if facts[f"without_{name}"] == facts["documents"]:
            advice = no_labels_advice(name)
            return f"labels.{name}: no document has a known {name} in the field {axis.field!r}. {advice}"
    return "labels: no document has both a topic and a format, so every bin is empty."
