"""The stage that decides what `precision: auto` means, and how later stages follow it."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from capprov.attribution.trial import bf16_agreement, choose_precision, device_name, too_small_for_bf16, trial_examples
from capprov.graph import STUDY, Facts, Input, Inputs, Recipe, Setting, Stage, stands_for
from capprov.messages import console
from capprov.models.loading import device, has_bf16, load_model, load_tokenizer
from capprov.schemas import real, table, text
from capprov.stages.models import ModelPins, ModelShapes, Preflight, model_size, pinned_model
from capprov.study import Study
from capprov.study.attribution import Precision, PrecisionSetting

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
        """The recipe names only the models, so that a new method or size does not lead to a second choice."""
        return {"documents": pinned_model(self.pins, "documents"), "queries": pinned_model(self.pins, "queries")}

    @classmethod
    def enabled(cls, study: Study) -> bool:
        evaluations = [own.evaluation.over(study.evaluation).precision for own in study.query_sets.values()]
        return "auto" in (study.attribution.precision, study.unlearning_precision, *evaluations)

    def build(self, out: Path) -> Facts:
        def agreement() -> float:
            return min(
                bf16_agreement(partial(load_model, pin), trial_examples(load_tokenizer(pin)), self.engine)
                for pin in dict.fromkeys(self._models.values())
            )

        choice = choose_precision(device(), model_size(self.shapes), agreement)
        row = asdict(choice) | {"device": device_name(device())}
        self.write_tables(out, precision_trial=[row])
        (out / "summary.md").write_text(sentence := describe_choice(row), encoding="utf-8")
        console.print(sentence)
        return row


def describe_choice(row: Facts) -> str:
    return f"`precision: auto` is {row['precision']}, as chosen on {row['device']}, since {row['reason']}."


class AutoPrecision(Inputs):
    """Turns a precision as the study writes it, which may be `auto`, into the one that is used."""

    trial = Input(PrecisionTrial, optional=True)
    shapes = Input(ModelShapes)

    @stands_for(trial, shapes)
    def _nothing(self) -> Recipe:
        """Recipes name the chosen precision and not the trial, so `auto` reuses the outputs of that same precision."""
        return {}

    def resolve(self, written: PrecisionSetting) -> Precision:
        """Gives the precision to compute in. It raises NotBuilt if that depends on a trial that has not run."""
        if written != "auto":
            return written
        return "fp32" if self._small else self.trial.output.facts["precision"]

    @property
    def _small(self) -> bool:
        """Whether the model is so small that no machine would choose bf16. Its results can be read without a trial."""
        return too_small_for_bf16(model_size(self.shapes))

    def warn_if_slow(self, precision: Precision) -> None:
        """Warns once if this machine suits another precision than the one that the trial chose on another."""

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
