"""The stages that pin and fetch the models that label documents."""

import os
from dataclasses import asdict
from pathlib import Path

from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, stands_for
from capprov.messages import CapprovError
from capprov.models.pins import ModelPin, pin_model
from capprov.schemas.corpus import LABEL_MODELS
from capprov.stages.models import fetch_models, model_revisions
from capprov.study import Study
from capprov.study.corpus import LabelSettings


def named_models(labels: LabelSettings) -> list[tuple[str, str, str]]:
    """The axis, the role (`model` or `url_model`) and the name of each model that labels documents."""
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
