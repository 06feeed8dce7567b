"""The stages that pin and check the study's models before any long work."""

import json
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa

from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.messages.errors import CapprovError
from capprov.messages.progress import console
from capprov.models.loading import ModelPin, pin_model
from capprov.schemas import column, write_table
from capprov.store.recipes import Recipe
from capprov.study.attribution import Role
from capprov.study.unlearning import TrainerSettings

MODEL_PINS = pa.schema(
    [
        column("role", pa.string(), "`documents` or `queries`."),
        column("name", pa.string(), "The Hub id or folder."),
        column("revision", pa.string(), "The Hub commit, or the digest of the folder's files."),
    ]
)
MODEL_MODULES = pa.schema(
    [
        column("module", pa.string(), "The layer's name within the model's body."),
        column("outputs", pa.int64(), "Rows of its weight matrix."),
        column("inputs", pa.int64(), "Columns of its weight matrix."),
    ]
)


class ModelPins(Stage):
    """One row for each of the two models, with the exact revision that every later step loads."""

    name = "model_pins"
    deps = ("example_inputs",)
    tables = {"model_pins": MODEL_PINS}
    observes = True

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {"model": pipeline.study.model}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        model = pipeline.study.model

        def pin(role: Role, name: str) -> ModelPin:
            try:
                return pin_model(name, model.trust_remote_code)
            except CapprovError as error:
                raise CapprovError(f"model.{role}: {error}") from None

        documents = pin("documents", model.documents)
        queries = pin("queries", model.queries) if model.queries else documents
        pins = {"documents": asdict(documents), "queries": asdict(queries)}
        (out / "pins.json").write_text(json.dumps(pins))
        write_table(out / "model_pins.parquet", [{"role": role, **pin} for role, pin in pins.items()], MODEL_PINS)
        return {"documents": documents.fingerprint, "queries": queries.fingerprint}


def pinned_model(pipeline: Pipeline, role: Role) -> ModelPin:
    pins = pipeline.cached("pins", lambda: json.loads(pipeline.output("model_pins").file("pins.json").read_text()))
    return ModelPin(**pins[role])


class Preflight(Stage):
    """One row for each linear layer that gets a gradient. Fails if the two models' layers differ, if a layer
    cannot be covered, or if unlearning's adapter does not fit. It reads no weights."""

    name = "preflight"
    deps = ("model_pins",)
    tables = {"model_modules": MODEL_MODULES}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        keys = {"engine", "max_tokens", "max_query_tokens", "projections", "projection_dim", "preconditioner"}
        settings = pipeline.study.attribution.model_dump(include=keys)
        if unlearning := pipeline.study.unlearning:
            settings["adapter"] = unlearning.trainer.model_dump(include={"lora_modules", "gradient_checkpointing"})
        return {
            "documents": pinned_model(pipeline, "documents"),
            "queries": pinned_model(pipeline, "queries"),
            **settings,
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.attribution.preflight import inspect_model, require_same_modules

        model = inspect_model(pinned_model(pipeline, "documents"), pipeline.study.attribution)
        if pipeline.study.model.queries:
            require_same_modules(model, inspect_model(pinned_model(pipeline, "queries"), pipeline.study.attribution))
        if pipeline.study.unlearning:
            _require_adaptable(pinned_model(pipeline, "documents"), pipeline.study.unlearning.trainer)
        if model.uncovered:
            console.print(f"warning: these weights get no gradient: {', '.join(model.uncovered)}")
        rows = [{"module": module.name, **asdict(module)} for module in model.modules]
        write_table(out / "model_modules.parquet", rows, MODEL_MODULES)
        return {"loop": model.loop, **asdict(model.size), "uncovered": model.uncovered}


def _require_adaptable(pin: ModelPin, trainer: TrainerSettings) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from capprov.unlearning.adapter import require_adaptable

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(pin.load(AutoConfig), trust_remote_code=pin.trust_remote_code)
    require_adaptable(model, trainer)


STAGES: list[Stage] = [ModelPins(), Preflight()]
