"""What the stages that label and measure a batch's first copies share."""

from functools import partial
from pathlib import Path

from capprov.corpus.enrichment import Batch, Enricher, count_tokens, estimate_tokens, estimate_tokens_in_any_script
from capprov.corpus.labels import FieldLabeller, Labeller, folder_topic
from capprov.graph import STUDY, Facts, Input, Inputs, Recipe, Setting, Uses, stands_for
from capprov.models.loading import load_tokenizer
from capprov.models.pins import ModelPin
from capprov.stages.corpus.dedup import DedupManifest, kept_digest
from capprov.stages.corpus.labelling import Labelling
from capprov.stages.corpus.rendering import Rendering
from capprov.stages.corpus.scan import ScannedBatch
from capprov.stages.models import ModelPins, pinned_model
from capprov.store import fingerprint


class Measuring(Inputs):
    batch = Uses(ScannedBatch)
    labelling = Uses(Labelling)
    rendering = Uses(Rendering)
    firsts = Input(DedupManifest)
    pins = Input(ModelPins, optional=True)
    token_count = Setting(STUDY.corpus.token_count)

    @stands_for(firsts, pins, token_count)
    def _documents(self) -> Recipe:
        folders = [folder_topic(file.path) for file in self.batch.files] if self.labelling.preset else None
        firsts = kept_digest(self.firsts, self.key)
        return {"first_copies": firsts, "folder_topics": fingerprint(folders), "tokenizer": self._tokenizer}

    @stands_for()
    def _without_model(self) -> Recipe:
        return {} if self.pins.on else {"estimate": "in any script"}

    @property
    def _tokenizer(self) -> ModelPin | None:
        return pinned_model(self.pins, "documents") if self.token_count == "tokenizer" and self.pins.on else None

    @property
    def first_copies(self) -> Path:
        return self.firsts.output.file(f"dedup_manifest/{self.key}.parquet")

    def open(self, topics: Labeller, formats: Labeller) -> tuple[Batch, Enricher]:
        from_fields = [labeller for labeller in (topics, formats) if isinstance(labeller, FieldLabeller)]
        paths = [path for labeller in from_fields for path in (labeller.field, labeller.probabilities) if path]
        batch = self.batch.open((*paths, *self.labelling.url_paths), tuple(one.confidence for one in from_fields))
        estimate = estimate_tokens if self.pins.on else estimate_tokens_in_any_script
        count = partial(count_tokens, load_tokenizer(self._tokenizer)) if self._tokenizer else estimate
        return batch, Enricher(self.labelling.taxonomy, topics, formats, count, self.rendering.renderer())


def reading_facts(batch: Batch, enricher: Enricher) -> Facts:
    unknown = sum(getattr(one, "unknown_count", 0) for one in (enricher.topics, enricher.formats))
    return {"unknown_labels": unknown, "files_read": len(batch.opened)}
