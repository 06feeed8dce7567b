"""The stage that pins the study's models."""

import json
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa

from capprov.models import ModelPin, pin_model
from capprov.pipeline import Pipeline
from capprov.recipes import Recipe
from capprov.schemas import column, write_table
from capprov.stage import Facts, Stage
from capprov.study.attribution import Role

MODEL_PINS = pa.schema(
    [
        column("role", pa.string(), "`documents` or `queries`."),
        column("name", pa.string(), "The Hub id or folder."),
        column("revision", pa.string(), "The Hub commit, or the digest of the folder's files."),
    ]
)


class ModelPins(Stage):
    """One row for each of the two models, with the exact revision that every later step loads."""

    name = "model_pins"
    deps = ("example_inputs",)
    tables = {"model_pins": MODEL_PINS}
    observes = True

    def recipe(self, run: Pipeline, key: str) -> Recipe:
        return {"model": run.study.model}

    def build(self, run: Pipeline, key: str, out: Path) -> Facts:
        model = run.study.model
        documents = pin_model(model.documents, model.trust_remote_code)
        queries = pin_model(model.queries, model.trust_remote_code) if model.queries else documents
        pins = {"documents": asdict(documents), "queries": asdict(queries)}
        (out / "pins.json").write_text(json.dumps(pins))
        write_table(out / "model_pins.parquet", [{"role": role, **pin} for role, pin in pins.items()], MODEL_PINS)
        return {"documents": documents.fingerprint, "queries": queries.fingerprint}


def pinned_model(run: Pipeline, role: Role) -> ModelPin:
    pins = run.cached("pins", lambda: json.loads(run.output("model_pins").file("pins.json").read_text()))
    return ModelPin(**pins[role])


STAGES: list[Stage] = [ModelPins()]
