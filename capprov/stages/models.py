"""The stages that pin and check the study's models before any long work."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, astuple, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from capprov.files.hub import is_commit
from capprov.graph import STUDY, Facts, Input, Reader, Recipe, Setting, Stage, stands_for, when_on
from capprov.messages import CapprovError, console
from capprov.models.batching import ModelSize
from capprov.models.fetching import fetch_weights
from capprov.models.loading import device, load_model, load_tokenizer, release_model
from capprov.models.pins import ModelPin, pin_model, remembering_digests
from capprov.schemas import column, count, table, text
from capprov.stages.example import ExampleInputs
from capprov.store.revisions import Revisions
from capprov.study import Study
from capprov.study.attribution import AttributionSettings, Precision, Role, choices_of
from capprov.study.unlearning import TrainerSettings

if TYPE_CHECKING:
    from capprov.attribution.modules import Module

MODEL_PINS = table(
    text("role", "`documents` or `queries`."),  # also `base of` them; rewording this would move its address
    text("name", "The Hub id or folder."),
    text("revision", "The Hub commit, or the digest of the folder's files."),
)
MODEL_MODULES = table(
    text("module", "The layer's name within the model's body."),
    count("outputs", "Rows of its weight matrix."),
    count("inputs", "Columns of its weight matrix."),
)
MODEL_WEIGHTS = table(
    text("name", "The parameter's name, within the model's body if it lies there."),
    count("weights", "How many numbers it holds."),
    column("scored", pa.bool_(), "Whether its gradient is part of a score."),
)
_MODULES_FILE = "modules.json"


class ModelPins(Stage):
    """The exact models that the study uses.

    One row for each of the two models, with the exact revision that every later step loads.
    """

    name = "model_pins"
    asset = "models"
    tables = {"model_pins": MODEL_PINS}
    after = (ExampleInputs,)
    observes = True
    only_if = STUDY.model

    model = Setting(when_on(STUDY.model))

    def build(self, out: Path) -> Facts:
        revisions = model_revisions(self)

        def pin(role: Role, name: str) -> ModelPin:
            try:
                return self._as_first_seen(pin_model(name, self.model.trust_remote_code, revisions=revisions))
            except CapprovError as error:
                raise type(error)(f"model.{role}: {error}") from None

        with remembering_digests(self.store):
            documents = pin("documents", self.model.documents)
            queries = pin("queries", self.model.queries) if self.model.queries else documents
        roles = {"documents": documents, "queries": queries}
        (out / "pins.json").write_text(json.dumps({role: one.as_json() for role, one in roles.items()}))
        roles |= {f"base of {role}": one.root for role, one in roles.items() if one.has_adapter}
        self.write_tables(out, model_pins=[{"role": role, **one.as_json()} for role, one in roles.items()])
        return {"documents": documents.fingerprint, "queries": queries.fingerprint}

    def _as_first_seen(self, pin: ModelPin) -> ModelPin:
        """Gives a folder the revision that this store first saw, so that adding notes or scripts redoes nothing."""
        pin = replace(pin, base=pin.base and self._as_first_seen(pin.base))
        if not pin.is_local:
            return pin
        read = pin.without_notes or pin.revision
        if not (first := self.store.read_ref(f"models/{read}")):
            self.store.write_ref(f"models/{read}", first := pin.revision)
        pin = replace(pin, revision=first)
        if first != read and not self.store.read_ref(_notes_ref(pin)):
            self.store.write_ref(_notes_ref(pin), read)
        return pin


def model_revisions(stage: Stage) -> Revisions:
    """Gives the store's pinned Hub commits, together with those that this stage's last output recorded."""
    last: set[tuple[str, str]] = set()
    with suppress(CapprovError):  # it has never looked
        last = {(row["name"], row["revision"]) for row in stage.own.table(stage.name).to_pylist()}
    uses = Counter(name for name, _ in last)
    return Revisions(stage.store, {name: commit for name, commit in last if uses[name] == 1 and is_commit(commit)})


def needs_the_hub(name: str) -> bool:
    """Whether the model is on the Hub, or is a local adapter, whose base may be."""
    return not os.path.isabs(name) or os.path.isfile(os.path.join(name, "adapter_config.json"))


def fetch_models(pins: Iterable[ModelPin]) -> Facts:
    files = {path for pin in pins for path in fetch_weights(pin)}
    return {"files": len(files), "bytes": sum(path.stat().st_size for path in files)}


def _notes_ref(pin: ModelPin) -> str:
    return f"models/{pin.revision}-without-notes{'-with-code' * pin.trust_remote_code}"


def pinned_model(pins: Reader, role: Role) -> ModelPin:
    """The document model or the query model, at the revision that `model_pins` recorded."""
    if not pins.on:
        raise CapprovError("this needs a tokenizer or a model, and the study has no `model`")

    def remembered(pin: ModelPin) -> ModelPin:
        read = pin.is_local and pins.output.store.read_ref(_notes_ref(pin))
        return replace(pin, without_notes=read or "", base=pin.base and remembered(pin.base))

    def load() -> ModelPin:
        return remembered(ModelPin.from_json(json.loads(pins.output.file("pins.json").read_text())[role]))

    return pins.cached(("pin", role), load)


class _ModelCheck(Stage):
    pins = Input(ModelPins)
    method = Setting(STUDY.attribution.method)
    engine = Setting(STUDY.attribution.engine)
    max_tokens = Setting(STUDY.attribution.max_tokens)
    trainer: Setting[TrainerSettings | None] = Setting(when_on(STUDY.unlearning).trainer)

    @stands_for(pins, trainer)
    def _models(self) -> Recipe:
        models = {"documents": pinned_model(self.pins, "documents"), "queries": pinned_model(self.pins, "queries")}
        adapter = self.trainer and self.trainer.model_dump(include={"lora_modules", "gradient_checkpointing"})
        return {**models, "adapter": adapter} if adapter else models


class ModelShapes(_ModelCheck):
    """Which of the model's weights are scored.

    One row for each of the model's parameters, and whether it is scored. Fails if the two models' layers differ, or if
    unlearning's adapter does not fit. It reads no weights.
    """

    name = "model_shapes"
    tables = {"model_weights": MODEL_WEIGHTS}

    max_query_tokens = Setting(STUDY.attribution.max_query_tokens)
    projections = Setting(STUDY.attribution.projections)
    projection_dim = Setting(STUDY.attribution.projection_dim)
    preconditioner = Setting(STUDY.attribution.preconditioner)

    @stands_for(max_query_tokens)
    def _query_length(self) -> Recipe:
        """The recipe has None for a small `max_query_tokens` that equals `max_tokens`, to keep older addresses."""
        is_repeated = self.max_query_tokens == self.max_tokens < choices_of(self.method).least_query_tokens
        return {"max_query_tokens": None if is_repeated else self.max_query_tokens}

    @stands_for(preconditioner)
    def _fit(self) -> Recipe:
        return {"preconditioner": self.preconditioner and self.preconditioner.model_copy(update={"keep": None})}

    def build(self, out: Path) -> Facts:
        from capprov.attribution.modules import modules_to_score
        from capprov.attribution.preflight import describe_model, inspect_model, require_same_modules

        documents, queries = pinned_model(self.pins, "documents"), pinned_model(self.pins, "queries")
        settings = self.declared_part(STUDY.attribution)
        modules = modules_to_score(model := inspect_model(documents, settings), settings.choices)
        if queries != documents:
            require_same_modules(modules, modules_to_score(inspect_model(queries, settings), settings.choices))
        if self.trainer:
            from capprov.unlearning.adapter import require_adaptable

            require_adaptable(model, self.trainer)
        rows, facts = describe_model(model, modules, self.engine)
        self.write_tables(out, model_weights=rows)
        (out / _MODULES_FILE).write_text(json.dumps([astuple(module) for module in modules]))
        return facts


class ModelFiles(Stage):
    """The models' weights, downloaded once.

    The two models' weights, fetched from the Hub into HF_HOME so that no GPU waits for a download.
    """

    name = "model_files"
    after = (ModelShapes,)
    interim = True

    pins = Input(ModelPins)

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return any(map(needs_the_hub, study.model_names.values()))

    def build(self, out: Path) -> Facts:
        return fetch_models(pinned_model(self.pins, role) for role in ("documents", "queries"))


class Preflight(_ModelCheck):
    """A test that this model's gradients are right.

    One row for each linear layer that gets a gradient. Fails unless a few documents of mixed lengths get the same
    gradients in one batch as each gets alone from plain autograd.
    """

    name = asset = "preflight"
    version = 3
    tables = {"model_modules": MODEL_MODULES}
    after = (ModelFiles,)
    gpu = True

    shapes = Input(ModelShapes)
    precision = Setting(STUDY.attribution.precision, changes_result=False)

    @stands_for(shapes, _ModelCheck.max_tokens)
    def _not_the_sizes(self) -> Recipe:
        """`max_tokens` is in the recipe only for a model whose gradients may depend on a batch's length."""
        return {} if self.shapes.output.facts["loop"] == "fast" else {"max_tokens": self.max_tokens}

    def build(self, out: Path) -> Facts:
        self._require_room_for_exact_scores()
        for pin in dict.fromkeys(pinned_model(self.pins, role) for role in ("queries", "documents")):
            if pin.has_adapter:
                console.print(f"The adapter in {pin.name} is merged into the weights of {pin.root.name}.")
            # Rounding alone can part a fragile model's gradients in bf16, so fp32 has the last word.
            if (self.precision != "bf16" or self._fault(pin, "bf16")) and (fault := self._fault(pin, "fp32")):
                release_model()  # Bergson's engine may have changed it
                works = self.engine == "bergson" and not self._fault(pin, "fp32", "capprov")
                advice = " It passes with attribution.engine: capprov." if works else ""
                raise CapprovError(f"{pin.name} cannot be scored: {fault}.{advice}")
        facts, modules = self.shapes.output.facts, scored_modules(self.shapes)
        console.print(facts["scored"])
        self.write_tables(out, model_modules=[{"module": one.name, **asdict(one)} for one in modules])
        return facts

    def _require_room_for_exact_scores(self) -> None:
        """Refuses a GPU that is too small for `exact_scores`, which would otherwise fail only after all scoring."""
        import torch

        from capprov.attribution.exact import require_room

        if choices_of(self.method).whitens and device().type == "cuda":
            weights = sum(self.shapes.table("model_weights")["weights"].to_pylist())
            memory = torch.cuda.get_device_properties(device()).total_memory
            require_room(weights, scored_modules(self.shapes), self.precision == "bf16", memory)

    def _fault(self, pin: ModelPin, precision: Precision, engine: str | None = None) -> str | None:
        from capprov.attribution.preflight import batching_fault

        own = {"method": self.method, "precision": precision, "engine": engine or self.engine}
        settings = AttributionSettings(max_tokens=self.max_tokens, projection_dim=16).model_copy(update=own)
        return batching_fault(load_model(pin, precision), load_tokenizer(pin), settings)


def model_size(shapes: Reader) -> ModelSize:
    return ModelSize(**{field.name: shapes.output.facts[field.name] for field in fields(ModelSize)})


def scored_modules(shapes: Reader) -> list[Module]:
    from capprov.attribution.modules import Module

    return [Module(*row) for row in json.loads(shapes.output.file(_MODULES_FILE).read_text())]
