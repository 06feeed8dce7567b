"""What the stages that label documents share: each axis's labeller, its stored answers, and token counts."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import orjson
import xxhash
from safetensors.numpy import load_file, save_file

from capprov.corpus.enrichment import Enricher, count_tokens, estimate_tokens, estimate_tokens_in_any_script
from capprov.corpus.labels import (
    NO_LABEL,
    FieldLabeller,
    FolderLabeller,
    Labeller,
    ModelLabeller,
    Predict,
    SameLabel,
    describe_labels,
    folder_topic,
)
from capprov.corpus.scan import Batch
from capprov.graph import STUDY, Input, Inputs, Recipe, Setting, Uses, stands_for
from capprov.models.loading import load_tokenizer
from capprov.models.pins import ModelPin
from capprov.stages.corpus.dedup import DedupManifest, kept_digest
from capprov.stages.corpus.label_models import LabelModelFiles, LabelModels
from capprov.stages.corpus.rendering import Rendering
from capprov.stages.corpus.scan import ScannedBatch
from capprov.stages.models import ModelPins, pinned_model
from capprov.store import DamagedOutput, Output, Store, fingerprint, plain
from capprov.study.corpus import AXES, DOLMA3_LABELS, AxisName, AxisSettings
from capprov.study.taxonomy import Axis

_PREDICTION_VERSION = 1
"""Raise it when a model gives other probabilities for the same recipe."""
_PREDICTIONS_FILE = "labels.safetensors"


@dataclass
class _StoredPredictions:
    """Keeps a model's answers for one group of documents in the store, so that none is paid for twice.

    An answer is found by the hash of its text and URL. Each output of the group holds those that earlier ones lack.
    """

    store: Store
    group: Recipe
    load_model: Callable[[], Predict]
    _answers: dict[int, np.ndarray] = field(default_factory=dict)
    _outputs_read: int = 0

    def predict(self, texts: list[str], urls: list[str | None]) -> np.ndarray:
        keys = np.array([xxhash.xxh3_64_intdigest(orjson.dumps(pair)) for pair in zip(texts, urls, strict=True)], "u8")
        while missing := [at for at, key in enumerate(keys.tolist()) if key not in self._answers]:
            number = {} if "texts" in self.group else {"number": self._outputs_read}  # one output answers a whole chunk
            recipe = plain({"stage": "label_predictions", "inputs": {**self.group, **number}})
            output = Output(self.store, "label_predictions", None, recipe, fingerprint(recipe))
            if not output.exists:  # if another run publishes first, the next turn asks for what that lacks
                found = self.load_model()([texts[at] for at in missing], [urls[at] for at in missing])
                with self.store.scratch() as folder:
                    arrays = {"keys": keys[missing], "probabilities": np.ascontiguousarray(found, np.float32)}
                    save_file(arrays, folder / _PREDICTIONS_FILE)
                    self.store.publish(output, folder, {"facts": {"documents": len(missing)}, "rows": {}})
            with suppress(DamagedOutput):  # it is set aside, and the next turn fills its place
                stored = {"keys": keys} | load_file(output.file(_PREDICTIONS_FILE))  # older chunks hold no keys
                for key, row in zip(stored["keys"].tolist(), stored["probabilities"], strict=True):
                    self._answers.setdefault(key, row)
                self._outputs_read += 1
        return np.stack([self._answers[key] for key in keys.tolist()])


class Labelling(Inputs):
    """The settings and models that decide a document's topic and format, and the labellers that apply them."""

    models = Input(LabelModels, optional=True)
    weights = Input(LabelModelFiles, optional=True)
    labels = Setting(STUDY.labels)
    taxonomy = Setting(STUDY.taxonomy)
    preset = Setting(STUDY.corpus.preset)
    url_fields = Setting(STUDY.corpus.url_fields)

    @stands_for(models, weights, labels, taxonomy, preset, url_fields)
    def _axes(self) -> Recipe:
        axes = self.models.cached("axes", lambda: [self._axis_recipe("topic"), self._axis_recipe("format")])
        return {"axes": axes, "urls": self.url_paths}

    @property
    def axes(self) -> dict[AxisName, AxisSettings]:
        return self.labels.axes(self.preset)

    @property
    def url_paths(self) -> list[str]:
        """The fields that may hold a URL. There are none unless a classifier reads URLs."""
        return self.url_fields if any(axis.url_model for axis in self.axes.values()) else []

    @property
    def by_model(self) -> list[AxisName]:
        """The axes that a model labels."""
        return [name for name, axis in self.axes.items() if axis.model]

    @property
    def shares_a_model(self) -> bool:
        """Whether one embedding of a document gives both its topic and its format."""
        embedders = [(axis.model, axis.max_tokens) for axis in self.axes.values() if axis.source == "zero_shot"]
        return len(embedders) == 2 and embedders[0] == embedders[1]

    def labeller(self, name: AxisName) -> Labeller:
        settings = self.axes.get(name)
        if settings is None:
            return SameLabel(0)
        if settings.source == "folder":
            return FolderLabeller(self._axis(name), self.labels.skip_unknown)
        if settings.field and settings.confidence:
            from_folder = name == "topic" and self.preset == "dolma3" and settings.field == DOLMA3_LABELS[name]
            paths = settings.field, settings.confidence, settings.probabilities
            return FieldLabeller(self._axis(name), *paths, from_folder, self.labels.skip_unknown)
        return self.model_labeller(name)

    def model_labeller(self, name: AxisName, priority_slice: list[int] | None = None) -> ModelLabeller:
        """A labeller that stores its model's answers, grouped by a slice of priorities or else by each chunk of texts.

        They outlive a killed job, a change of batches, file names or tokenizer, and a change to the other axis.
        """
        recipe, load = {"axis": self._axis_recipe(name)}, cache(partial(self._load_model, name))

        def by_chunk(texts: list[str], urls: list[str | None]) -> np.ndarray:
            chunk = {"texts": xxhash.xxh3_128_hexdigest(orjson.dumps([texts, urls]))}
            return _StoredPredictions(self.store, {**recipe, **chunk}, load).predict(texts, urls)

        by_slice = _StoredPredictions(self.store, {**recipe, "shelf": priority_slice}, load).predict
        url_paths = self.url_fields if self.axes[name].url_model else []
        return ModelLabeller(by_slice if priority_slice else by_chunk, url_paths)

    def _axis(self, name: AxisName) -> Axis:
        return self.taxonomy.topics if name == "topic" else self.taxonomy.formats

    def _centres(self, name: AxisName) -> list[str]:
        return [label.centre for label in self.labels.custom_labels(name) or ()]

    def _pins(self, name: AxisName) -> dict[str, ModelPin]:
        rows = self.models.cached("rows", lambda: self.models.rows("label_models"))
        trusted = self.labels.trust_remote_code
        return {row["role"]: ModelPin(row["name"], row["revision"], trusted) for row in rows if row["axis"] == name}

    def _axis_recipe(self, name: AxisName) -> Recipe | None:
        settings, axis = self.axes.get(name), self._axis(name)
        if settings is None:
            return None
        recipe: dict[str, object] = {"source": settings.source, "labels": fingerprint(axis)}
        if settings.source in ("fields", "folder"):
            paths = [settings.field, settings.confidence, settings.probabilities]
            return recipe | {"fields": paths, "skip_unknown": self.labels.skip_unknown}
        recipe |= {"version": _PREDICTION_VERSION, "max_tokens": settings.max_tokens, **self._pins(name)}
        if settings.source == "zero_shot":
            recipe |= {"centres": fingerprint(self._centres(name))} if any(self._centres(name)) else {}
            return recipe | {"descriptions": fingerprint(describe_labels(axis, self.labels.custom_labels(name)))}
        return recipe

    def _load_model(self, name: AxisName) -> Predict:
        from capprov.corpus.classifiers import classify
        from capprov.corpus.zero_shot import ZeroShot

        axis, pins, settings = self._axis(name), self._pins(name), self.axes[name]
        if settings.source == "classifier":
            return partial(classify, pins, axis, settings)
        descriptions = describe_labels(axis, self.labels.custom_labels(name))
        return ZeroShot(pins["model"], descriptions, settings.max_tokens, self._centres(name)).predict


class Measuring(Inputs):
    """What a stage needs to label the first copies in one batch of files, and to count their tokens."""

    batch = Uses(ScannedBatch)
    labelling = Uses(Labelling)
    rendering = Uses(Rendering)
    firsts = Input(DedupManifest)
    pins = Input(ModelPins, optional=True)
    token_count = Setting(STUDY.corpus.token_count)

    @stands_for(firsts, pins, token_count)
    def _documents_and_tokenizer(self) -> Recipe:
        folders = [folder_topic(file.path) for file in self.batch.files] if self.labelling.preset else None
        recipe = {"first_copies": kept_digest(self.firsts, self.key), "folder_topics": fingerprint(folders)}
        return {**recipe, "tokenizer": self._tokenizer, **({} if self.pins.on else {"estimate": "in any script"})}

    @property
    def _tokenizer(self) -> ModelPin | None:
        return pinned_model(self.pins, "documents") if self.token_count == "tokenizer" and self.pins.on else None

    def open(self, left_open: Collection[AxisName] = ()) -> tuple[Batch, Enricher]:
        """The batch, and what measures and labels its documents. The axes in `left_open` get no labels."""
        own = self.labelling
        topics, formats = (SameLabel(NO_LABEL) if name in left_open else own.labeller(name) for name in AXES)
        estimate = estimate_tokens if self.pins.on else estimate_tokens_in_any_script
        count = partial(count_tokens, load_tokenizer(self._tokenizer)) if self._tokenizer else estimate
        batch = self.batch.open(own.labels.field_paths(own.preset), own.url_paths)
        return batch, Enricher(own.taxonomy, topics, formats, count, self.rendering.renderer())


def no_labels_advice(name: str) -> str:
    return (
        f"Name another field, compute the labels with `{name}: {{source: zero_shot}}` or `{{source: classifier}}`, "
        f"or do without them with `{name}: null`."
    )
