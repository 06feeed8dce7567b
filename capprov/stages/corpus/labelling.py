"""Pins the labelling models, and makes each axis's labeller."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np
import orjson
import xxhash
from safetensors.numpy import load_file, save_file

from capprov.corpus.descriptions import describe_labels
from capprov.corpus.labels import FieldLabeller, Labeller, ModelLabeller, Predict, SingleLabel
from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.messages.errors import CapprovError
from capprov.models.loading import ModelPin, pin_model
from capprov.schemas import write_table
from capprov.schemas.corpus import LABEL_MODELS
from capprov.store import Output
from capprov.store.recipes import Recipe, fingerprint, plain
from capprov.study import Study
from capprov.study.corpus import DOLMA3_LABELS, AxisName, AxisSettings
from capprov.study.taxonomy import Axis

_PREDICTION_VERSION = 1
"""Raise it when a model gives other probabilities for the same recipe."""


def label_axes(study: Study) -> dict[AxisName, AxisSettings]:
    return study.labels.axes(study.corpus.preset)


def _named_models(study: Study) -> list[tuple[str, str, str]]:
    return [
        (name, role, model)
        for name, axis in label_axes(study).items()
        for role, model in (("model", axis.model), ("url_model", axis.url_model))
        if model
    ]


def uses_models(study: Study) -> bool:
    return bool(_named_models(study))


class LabelModels(Stage):
    """One row for each model that labels documents, with the exact revision that is loaded."""

    name = "label_models"
    tables = {"label_models": LABEL_MODELS}
    observes = True

    def enabled(self, study: Study) -> bool:
        return uses_models(study)

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {"models": _named_models(pipeline.study)}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        rows, facts = [], {}
        for axis, role, model in _named_models(pipeline.study):
            try:
                pin = pin_model(model)
            except CapprovError as error:
                raise CapprovError(f"labels.{axis}.{role}: {error}") from None
            rows.append({"axis": axis, "role": role, **asdict(pin)})
            facts[f"{axis}_{role}"] = pin.fingerprint
        write_table(out / "label_models.parquet", rows, LABEL_MODELS)
        return facts


def _pins(pipeline: Pipeline, name: AxisName) -> dict[str, ModelPin]:
    rows = pipeline.cached("label_models", lambda: pipeline.table("label_models").to_pylist())
    trusted = pipeline.study.labels.trust_remote_code
    return {row["role"]: ModelPin(row["name"], row["revision"], trusted) for row in rows if row["axis"] == name}


def _axis(study: Study, name: AxisName) -> Axis:
    return study.taxonomy.topics if name == "topic" else study.taxonomy.formats


def axis_recipe(pipeline: Pipeline, name: AxisName) -> Recipe | None:
    """What decides a document's label on this axis."""
    settings, axis = label_axes(pipeline.study).get(name), _axis(pipeline.study, name)
    if settings is None:
        return None
    recipe: dict[str, object] = {"source": settings.source, "labels": fingerprint(axis)}
    if settings.source == "fields":
        paths = [settings.field, settings.confidence, settings.probabilities]
        return recipe | {"fields": paths, "skip_unknown": pipeline.study.labels.skip_unknown}
    recipe |= {"version": _PREDICTION_VERSION, "max_tokens": settings.max_tokens, **_pins(pipeline, name)}
    if settings.source == "zero_shot":
        return recipe | {"descriptions": fingerprint(describe_labels(axis, pipeline.study.labels.custom_labels(name)))}
    return recipe


def url_paths(study: Study) -> list[str]:
    """Empty unless a classifier reads URLs."""
    return study.corpus.url_fields if any(axis.url_model for axis in label_axes(study).values()) else []


def make_labeller(pipeline: Pipeline, name: AxisName) -> Labeller:
    study = pipeline.study
    settings = label_axes(study).get(name)
    if settings is None:
        return SingleLabel()
    if settings.field and settings.confidence:
        from_folder = name == "topic" and study.corpus.preset == "dolma3" and settings.field == DOLMA3_LABELS[name]
        paths = settings.field, settings.confidence, settings.probabilities
        return FieldLabeller(_axis(study, name), *paths, from_folder, study.labels.skip_unknown)
    predict = _remembered(pipeline, name, cache(lambda: _load_predictor(pipeline, name, settings)))
    return ModelLabeller(predict, study.corpus.url_fields if settings.url_model else [])


def no_labels_advice(name: str) -> str:
    return (
        f"Name another field, compute the labels with `{name}: {{source: zero_shot}}` or `{{source: classifier}}`, "
        f"or do without them with `{name}: null`."
    )


def _load_predictor(pipeline: Pipeline, name: AxisName, settings: AxisSettings) -> Predict:
    axis, pins = _axis(pipeline.study, name), _pins(pipeline, name)
    if settings.source == "zero_shot":
        from capprov.corpus.zero_shot import ZeroShot

        descriptions = describe_labels(axis, pipeline.study.labels.custom_labels(name))
        return ZeroShot(pins["model"], descriptions, settings.max_tokens).predict
    from capprov.corpus.classifiers import ClassifierPair

    return ClassifierPair(
        pins["model"], pins.get("url_model"), axis, settings.max_tokens, settings.known_answer
    ).predict


def _remembered(pipeline: Pipeline, name: AxisName, load: Callable[[], Predict]) -> Predict:
    """Stores a model's answers under the texts that it read.

    They outlive a killed job, a change of batches, file names or tokenizer, and a change to the other axis.
    """

    def predict(texts: list[str], urls: list[str | None]) -> np.ndarray:
        content = xxhash.xxh3_128_hexdigest(orjson.dumps([texts, urls]))
        recipe = plain(
            {"stage": "label_predictions", "inputs": {"axis": axis_recipe(pipeline, name), "texts": content}}
        )
        output = Output(pipeline.store, "label_predictions", None, recipe, fingerprint(recipe))
        if not output.exists:
            with pipeline.store.scratch() as folder:
                probabilities = np.ascontiguousarray(load()(texts, urls))
                save_file({"probabilities": probabilities}, folder / "labels.safetensors")
                pipeline.store.publish(output, folder, {"facts": {"documents": len(texts)}, "rows": {}})
        return load_file(output.file("labels.safetensors"))["probabilities"]

    return predict
