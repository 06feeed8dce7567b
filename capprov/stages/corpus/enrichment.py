"""The stages that label and measure each document."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from capprov.corpus.enrichment import partly_labelled, write_sidecars
from capprov.corpus.writing import TableWriter, pieces_of
from capprov.graph import CheckResult, Facts, Input, Stage, Uses, check
from capprov.messages import CapprovError, console, progress
from capprov.schemas.corpus import CORPUS_MANIFEST, ENRICHED_SIDECARS
from capprov.stages.corpus.dedup import DedupManifest, differing_column, first_copies_file, stray_id
from capprov.stages.corpus.hunt import NONE_WITHIN_REACH, LabelCandidates, LabelSlices
from capprov.stages.corpus.label_models import LabelModels
from capprov.stages.corpus.labelling import Labelling, Measuring, no_labels_advice
from capprov.stages.corpus.sources import BATCHES, SourceShards, source_batches
from capprov.stages.models import ModelShapes
from capprov.study import Study


class EnrichedSidecars(Stage):
    """The topic and format of each document.

    One row for each first copy in a batch of source files: its labels, their probabilities and its token count.
    """

    name = asset = "enriched_sidecars"
    version = 2
    tables = {"enriched_sidecars": ENRICHED_SIDECARS}
    partitions = BATCHES
    after = (ModelShapes,)

    measuring = Uses(Measuring)

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return not study.labels.only_sample

    @classmethod
    def uses_gpu(cls, study: Study) -> bool:
        return LabelModels.enabled(study)

    def build(self, out: Path) -> Facts:
        (batch, enricher), firsts = self.measuring.open(), first_copies_file(self.measuring.firsts, self.key)
        with progress(f"Enriching {self.key}", pq.read_metadata(firsts).num_rows, "documents") as advance:
            counts = write_sidecars(batch, firsts, enricher, out / self.name, advance)
        return {**counts, "unknown_labels": enricher.unknown_labels, "files_read": len(batch.opened)}


class CorpusManifest(Stage):
    """The bin of each document in the corpus.

    One row for each unique document, with its bin and token count. A document without both labels has no bin.
    """

    name = "corpus_manifest"
    asset = "enriched_sidecars"
    tables = {"corpus_manifest": CORPUS_MANIFEST}

    sidecars = Input(EnrichedSidecars, optional=True)
    slices = Input(LabelSlices, optional=True)
    candidates = Input(LabelCandidates, through=slices, optional=True)
    firsts = Input(DedupManifest, through=sidecars)
    listing = Input(SourceShards, through=sidecars)
    labelling = Uses(Labelling, through=sidecars)

    def build(self, out: Path) -> Facts:
        unknown = sum(output.facts["unknown_labels"] for output in [*self.sidecars.outputs, *self.candidates.outputs])
        facts = {"documents": self.firsts.output.facts["documents"], "unlabelled": 0, "unknown_labels": unknown}
        facts |= {"without_topic": 0, "without_format": 0, "tokens": 0}
        with progress("Joining the labels", facts["documents"], "documents") as advance:
            for key, pieces in zip(source_batches(self.listing), self._rows_by_batch(out), strict=True):
                with TableWriter(out / self.name / f"{key}.parquet", CORPUS_MANIFEST) as writer:
                    for piece in pieces:
                        writer.write(piece)
                        facts["unlabelled"] += piece["bin_id"].null_count
                        facts["without_topic"] += piece["topic"].null_count
                        facts["without_format"] += piece["format"].null_count
                        facts["tokens"] += pc.sum(piece["token_count"], min_count=0).as_py()
                        advance(len(piece))
        if facts["unlabelled"] == facts["documents"]:
            raise CapprovError(self._why_no_bins(facts))
        if facts["unlabelled"] and not self.slices.on:
            console.print(f"Documents without both labels, so in no bin: {facts['unlabelled']:,}.")
        return facts

    def _rows_by_batch(self, spill: Path) -> Iterator[Iterator[pa.RecordBatch]]:
        if self.slices.on:
            batches = {first_copies_file(self.firsts, key): own for key, own in source_batches(self.listing).items()}
            yield from partly_labelled(self.slices.table_files("label_slices"), batches, spill)
        for output in self.sidecars.outputs:
            files = output.table_files("enriched_sidecars")
            yield (piece for path in files for piece in pieces_of(path, CORPUS_MANIFEST.names, 2**16))

    def _why_no_bins(self, facts: Facts) -> str:
        if self.slices.on and not any(output.facts["looked_at"] for output in self.slices.outputs):
            return NONE_WITHIN_REACH
        for name, axis in self.labelling.axes.items():
            if facts[f"without_{name}"] == facts["documents"] and not axis.model:
                advice = no_labels_advice(name)
                return f"labels.{name}: no document has a known {name} in the field {axis.field!r}. {advice}"
        return "labels: no document has both a topic and a format, so every bin is empty."

    @check("Every sidecar lists exactly the first copies in its source.")
    def sidecars_match_sources(self) -> CheckResult:
        if self.slices.on:
            if stray := stray_id(self.store, self.slices.table_files("label_slices"), self.firsts):
                return CheckResult(False, f"{stray!r} was labelled, but differs from its first copy in the scan")
            return CheckResult(True, "every labelled document has the id, text and row of a first copy")
        for key in self.sidecars.keys:
            sidecars = self.sidecars[key].table_files("enriched_sidecars")
            if column := differing_column(self.store, sidecars, first_copies_file(self.firsts, key)):
                return CheckResult(False, f"the sidecars of {key} differ from the scan of its files in {column}")
        return CheckResult(True, "every sidecar has the ids, texts and rows of its file's first copies")
