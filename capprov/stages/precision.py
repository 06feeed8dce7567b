"""The stage that decides what `precision: auto` means, and how later stages follow it."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from capprov.attribution.trial import (
    bf16_agreement,
    choose_precision,
    device_name,
    too_small_for_bf16,
    trial_examples,
    trial_settings,
)
from capprov.graph import STUDY, Facts, Input, Inputs, Recipe, Setting, Stage, stands_for
from capprov.messages import console
from capprov.models.loading import device, has_bf16, load_model, load_tokenizer
from capprov.models.pins import ModelPin
from capprov.schemas import real, table, text
from capprov.stages.models import ModelPins, ModelShapes, Preflight, model_size, pinned_model
from capprov.study import Study
from capprov.study.attribution import Precision, PrecisionSetting

if TYPE_CHECKING:
    from capprov.attribution.engine import Engine

PRECISION_TRIAL = table(
    text("precision", "What `auto` stands for: `bf16` or `fp32`."),
    text("device", "The processor or GPU on which that was chosen."),
    real("agreement", "Mean cosine of the gradients in bf16 and fp32, for the worse model. Null if it was not needed."),
    text("reason", "Why it was chosen."),
)


class PrecisionTrial(Stage):
    """The number format that gradients use.

    One row: what `precision: auto` stands for with these models. The first machine chooses, and all others obey.
    """

    name = "precision_trial"
    asset = "preflight"
    tables = {name: PRECISION_TRIAL}
    after = (Preflight,)
    gpu = True

    pins = Input(ModelPins)
    shapes = Input(ModelShapes)
    engine = Setting(STUDY.attribution.engine)

    @stands_for(pins, shapes)
    def _models(self) -> Recipe:
        """Not the method or the sizes: to change those must not give another machine a second choice."""
        return {"documents": pinned_model(self.pins, "documents"), "queries": pinned_model(self.pins, "queries")}

    @classmethod
    def enabled(cls, study: Study) -> bool:
        evaluations = [own.evaluation.over(study.evaluation).precision for own in study.query_sets.values()]
        return "auto" in (study.attribution.precision, study.unlearning_precision, *evaluations)

    def build(self, out: Path) -> Facts:
        def agreement() -> float:
            return min(
                bf16_agreement(partial(self._engine_in, pin), trial_examples(load_tokenizer(pin)))
                for pin in dict.fromkeys(self._models.values())
            )

        choice = choose_precision(device(), model_size(self.shapes), agreement)
        row = asdict(choice) | {"device": device_name(device())}
        self.write_tables(out, precision_trial=[row])
        (out / "summary.md").write_text(sentence := describe_choice(row), encoding="utf-8")
        console.print(sentence)
        return row

    def _engine_in(self, pin: ModelPin, precision: Precision) -> Engine:
        from capprov.attribution.engine import Engine

        return Engine(load_model(pin, precision), trial_settings(precision, self.engine))


def describe_choice(row: Facts) -> str:
    return f"`precision: auto` is {row['precision']}, as chosen on {row['device']}, since {row['reason']}."


class AutoPrecision(Inputs):
    """Turns a precision as written into the one that is used."""

    trial = Input(PrecisionTrial, optional=True)
    shapes = Input(ModelShapes)

    @stands_for(trial, shapes)
    def _nothing(self) -> Recipe:
        """A reader's recipe holds what `resolve` gives, so `auto` shares its outputs with that precision."""
        return {}

    def resolve(self, written: PrecisionSetting) -> Precision:
        """Raises NotBuilt while it depends on a trial that has not run."""
        if written != "auto":
            return written
        return "fp32" if self._small else self.trial.output.facts["precision"]

    @property
    def _small(self) -> bool:
        """Then no machine would choose bf16, and stored results can be read without a trial."""
        return too_small_for_bf16(model_size(self.shapes))

    def warn_if_slow(self, precision: Precision) -> None:
        """For a stage that is about to compute in it. The trial may have run on another kind of machine."""

        def warn() -> None:
            here, able = device_name(device()), has_bf16(device())
            if precision == "bf16" and not able:
                console.print(
                    f"warning: {here} has no bf16 instructions, so this will be slow. It computes in bf16 all the "
                    "same, to match the rest of the study. `precision: fp32` computes everything again, in fp32."
                )
            elif able and self.trial.on and not self._small and self.trial.output.facts["agreement"] is None:
                console.print(
                    f"warning: {describe_choice(self.trial.output.facts)} {here} has them. To choose again, which may "
                    f"compute everything again in bf16, delete {self.store.files.url}/{self.trial.output.prefix}."
                )

        self.trial.cached(("warned", precision), warn)
