"""Pins the labelling models, and makes each axis's labeller."""

import os
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np
import orjson
import xxhash
from safetensors.numpy import load_file, save_file

from capprov.corpus.labels import (
    FieldLabeller,
    FolderLabeller,
    Labeller,
    ModelLabeller,
    Predict,
    SingleLabel,
    describe_labels,
)
from capprov.graph import STUDY, Facts, Input, Inputs, Recipe, Setting, Stage, stands_for
from capprov.messages import CapprovError
from capprov.models.pins import ModelPin, pin_model
from capprov.schemas.corpus import LABEL_MODELS
from capprov.stages.corpus.predictions import Shelf
from capprov.stages.models import fetch_models, model_revisions
from capprov.store import Output, fingerprint, plain
from capprov.study import Study
from capprov.study.corpus import DOLMA3_LABELS, AxisName, AxisSettings, LabelSettings
from capprov.study.taxonomy import Axis

_PREDICTION_VERSION = 1
"""Raise it when a model gives other probabilities for the same recipe."""


def named_models(labels: LabelSettings) -> list[tuple[str, str, str]]:
    return [
        (name, role, model)
        for name, axis in labels.axes().items()
        for role, model in (("model", axis.model), ("url_model", axis.url_model))
        if model
    ]


class LabelModels(Stage):
    """The exact models that label documents.

    One row for each model that labels documents, with the exact revision that is loaded.
    """

    name = "label_models"
    asset = "models"
    tables = {"label_models": LABEL_MODELS}
    observes = True

    labels = Setting(STUDY.labels)

    @stands_for(labels)
    def _models(self) -> Recipe:
        return {"models": named_models(self.labels)}

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return bool(named_models(study.labels))

    def build(self, out: Path) -> Facts:
        rows, facts, revisions = [], {}, model_revisions(self)
        for axis, role, model in named_models(self.labels):
            try:
                pin = pin_model(model, revisions=revisions)
            except CapprovError as error:
                raise type(error)(f"labels.{axis}.{role}: {error}") from None
            rows.append({"axis": axis, "role": role, **asdict(pin)})
            facts[f"{axis}_{role}"] = pin.fingerprint
        self.write_tables(out, label_models=rows)
        return facts


class LabelModelFiles(Stage):
    """The labelling models' weights.

    The labelling models' weights, fetched from the Hub into HF_HOME so that no GPU waits for a download.
    """

    name = "label_model_files"
    interim = True

    models = Input(LabelModels)

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return not all(os.path.isabs(model) for _, _, model in named_models(study.labels))

    def build(self, out: Path) -> Facts:
        return fetch_models(ModelPin(row["name"], row["revision"]) for row in self.models.rows("label_models"))


class Labelling(Inputs):
    """What decides a document's labels."""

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
        """Empty unless a classifier reads URLs."""
        return self.url_fields if any(axis.url_model for axis in self.axes.values()) else []

    @property
    def by_model(self) -> list[AxisName]:
        return [name for name, axis in self.axes.items() if axis.model]

    @property
    def shares_a_model(self) -> bool:
        """Whether one embedding gives both axes."""
        embedders = [(axis.model, axis.max_tokens) for axis in self.axes.values() if axis.source == "zero_shot"]
        return len(embedders) == 2 and embedders[0] == embedders[1]

    def shelved_labeller(self, name: AxisName, shelf: list[int]) -> ModelLabeller:
        """Of an axis that a model labels. It pays once for each document of the same `shelf`."""
        settings, recipe = self.axes[name], {"axis": self._axis_recipe(name), "shelf": shelf}
        stored = Shelf(self.store, recipe, cache(lambda: self._load_predictor(name, settings)))
        return ModelLabeller(stored.predict, self.url_fields if settings.url_model else [])

    def labeller(self, name: AxisName) -> Labeller:
        settings = self.axes.get(name)
        if settings is None:
            return SingleLabel()
        if settings.source == "folder":
            return FolderLabeller(self._axis(name), self.labels.skip_unknown)
        if settings.field and settings.confidence:
            from_folder = name == "topic" and self.preset == "dolma3" and settings.field == DOLMA3_LABELS[name]
            paths = settings.field, settings.confidence, settings.probabilities
            return FieldLabeller(self._axis(name), *paths, from_folder, self.labels.skip_unknown)
        predict = self._remembered(name, cache(lambda: self._load_predictor(name, settings)))
        return ModelLabeller(predict, self.url_fields if settings.url_model else [])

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

    def _load_predictor(self, name: AxisName, settings: AxisSettings) -> Predict:
        axis, pins = self._axis(name), self._pins(name)
        if settings.source == "zero_shot":
            from capprov.corpus.zero_shot import ZeroShot

            descriptions = describe_labels(axis, self.labels.custom_labels(name))
            return ZeroShot(pins["model"], descriptions, settings.max_tokens, self._centres(name)).predict
        from capprov.corpus.classifiers import ClassifierPair

        return ClassifierPair(pins, axis, settings).predict

    def _remembered(self, name: AxisName, load: Callable[[], Predict]) -> Predict:
        """Stores a model's answers under the texts that it read.

        They outlive a killed job, a change of batches, file names or tokenizer, and a change to the other axis.
        """

        def predict(texts: list[str], urls: list[str | None]) -> np.ndarray:
            inputs = {"axis": self._axis_recipe(name), "texts": xxhash.xxh3_128_hexdigest(orjson.dumps([texts, urls]))}
            recipe = plain({"stage": "label_predictions", "inputs": inputs})
            output = Output(self.store, "label_predictions", None, recipe, fingerprint(recipe))
            if not output.exists:
                with self.store.scratch() as folder:
                    probabilities = np.ascontiguousarray(load()(texts, urls))
                    save_file({"probabilities": probabilities}, folder / "labels.safetensors")
                    self.store.publish(output, folder, {"facts": {"documents": len(texts)}, "rows": {}})
            return load_file(output.file("labels.safetensors"))["probabilities"]

        return predict


def no_labels_advice(name: str) -> str:
    return (
        f"Name another field, compute the labels with `{name}: {{source: zero_shot}}` or `{{source: classifier}}`, "
        f"or do without them with `{name}: null`."
    )
