"""The stages that label and measure each document."""

from functools import partial
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from capprov.corpus.dolma3 import folder_topic
from capprov.corpus.enrichment import CountTokens, Enricher, count_tokens, estimate_tokens, write_sidecars
from capprov.corpus.labels import FieldLabeller
from capprov.corpus.writing import TableWriter
from capprov.errors import CapprovError
from capprov.models import load_tokenizer
from capprov.pipeline import Pipeline
from capprov.progress import console, progress
from capprov.recipes import Recipe, fingerprint
from capprov.schemas.corpus import CORPUS_MANIFEST, ENRICHED_SIDECARS
from capprov.stage import Facts, Stage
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
from capprov.study import Study


def _token_counter(run: Pipeline) -> CountTokens:
    if run.study.corpus.token_count == "estimate":
        return estimate_tokens
    return partial(count_tokens, load_tokenizer(pinned_model(run, "documents")))


class EnrichedSidecars(Stage):
    """One row for each first copy in a batch of source files: its labels, their probabilities and its token count."""

    name = "enriched_sidecars"
    version = 2
    deps = ("dedup_manifest", "model_pins", "preflight", "label_models")
    partitions = BATCHES
    tables = {"enriched_sidecars": ENRICHED_SIDECARS}

    def uses_gpu(self, study: Study) -> bool:
        return uses_models(study)

    def recipe(self, run: Pipeline, key: str) -> Recipe:
        corpus = run.study.corpus
        folders = [folder_topic(file.path) for file in source_batches(run)[key]] if corpus.preset else None
        return {
            **batch_recipe(run, key),
            "first_copies": kept_digest(run, key),
            "axes": run.cached("axis_recipes", lambda: [axis_recipe(run, "topic"), axis_recipe(run, "format")]),
            "urls": url_paths(run.study),
            "folder_topics": fingerprint(folders),
            "tokenizer": pinned_model(run, "documents") if corpus.token_count == "tokenizer" else None,
        }

    def build(self, run: Pipeline, key: str, out: Path) -> Facts:
        topics, formats = make_labeller(run, "topic"), make_labeller(run, "format")
        from_fields = [labeller for labeller in (topics, formats) if isinstance(labeller, FieldLabeller)]
        paths = [path for labeller in from_fields for path in (labeller.field, labeller.probabilities) if path]
        reader = rereader(run, (*paths, *url_paths(run.study)), tuple(labeller.confidence for labeller in from_fields))
        enricher = Enricher(run.study.taxonomy, topics, formats, _token_counter(run))
        firsts = run.output("dedup_manifest").file(f"dedup_manifest/{key}.parquet")
        with progress(f"Enriching {key}", pq.read_metadata(firsts).num_rows, "documents") as advance:
            counts = write_sidecars(source_batches(run)[key], firsts, reader, enricher, out / self.name, advance)
        return counts | {"unknown_labels": sum(labeller.unknown_count for labeller in from_fields)}


class CorpusManifest(Stage):
    """One row for each unique document, with its bin and token count. A document without both labels has no bin."""

    name = "corpus_manifest"
    deps = ("enriched_sidecars",)
    tables = {"corpus_manifest": CORPUS_MANIFEST}
    checks = (SIDECARS_MATCH_SOURCES,)

    def recipe(self, run: Pipeline, key: str) -> Recipe:
        return {"sidecars": run.outputs("enriched_sidecars")}

    def build(self, run: Pipeline, key: str, out: Path) -> Facts:
        sidecars = {batch: run.output("enriched_sidecars", batch) for batch in run.keys("enriched_sidecars")}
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
            raise CapprovError(_why_no_bins(run.study, facts))
        if facts["unlabelled"]:
            console.print(f"Documents without both labels, so in no bin: {facts['unlabelled']:,}.")
        return facts


def _why_no_bins(study: Study, facts: Facts) -> str:
    for name, axis in label_axes(study).items():
        if facts[f"without_{name}"] == facts["documents"]:
            advice = no_labels_advice(name)
            return f"labels.{name}: no document has a known {name} in the field {axis.field!r}. {advice}"
    return "labels: no document has both a topic and a format, so every bin is empty."
