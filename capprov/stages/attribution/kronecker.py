"""The methods that whiten gradients before they project them, and the stage that fits that whitening.

Whitening shrinks the directions in which most documents' gradients point, so that what sets one apart counts for more.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for, when_on
from capprov.models.loading import load_model
from capprov.schemas.corpus import DOCUMENTS_FILE
from capprov.stages.attribution.method import Fit, Method, Sketch, nothing_to_keep
from capprov.stages.corpus.rendering import Reading
from capprov.stages.corpus.sampling import WorkingSetManifest, uniform_sample_digest
from capprov.stages.corpus.texts import PreconditionerSample
from capprov.stages.models import ModelPins, ModelShapes, Preflight, pinned_model, scored_modules
from capprov.study import Study
from capprov.study.attribution import choices_of

if TYPE_CHECKING:
    from capprov.attribution.modules import Module
    from capprov.attribution.projections import Projections
    from capprov.attribution.scoring import Metric

WHITENING_FILE, _PROJECTIONS_FILE = "whitening.safetensors", "projections.safetensors"


class _RandomSketch(Sketch):
    """The sketch's settings without the fitted projections, for the stage that fits those."""


class WhitenedProjections(Stage):
    """Random projections that discount what most documents share.

    Each scored layer's projections, times the inverse roots of its Kronecker factors. Those are the second moments of
    its inputs and of its outputs' gradients, over a uniform sample of the corpus. The benchmarks play no part.
    """

    name = "whitened_projections"
    asset = "preconditioner"
    after = (Preflight,)
    gpu = True

    sample = Input(PreconditionerSample)
    manifest = Input(WorkingSetManifest)
    pins = Input(ModelPins)
    shapes = Input(ModelShapes)
    sketch = Uses(_RandomSketch)
    reading = Uses(Reading)
    method = Setting(STUDY.attribution.method)
    max_tokens = Setting(STUDY.attribution.max_tokens)
    damping = Setting(when_on(STUDY.attribution.preconditioner).damping)
    keep = Setting(when_on(STUDY.attribution.preconditioner).keep)

    @stands_for(sample, manifest, pins, shapes, keep)
    def _content(self) -> Recipe:
        """The recipe names the sample by its documents, or by the digest that `preconditioner.keep` gives."""
        documents = self.keep or uniform_sample_digest(self.manifest)
        return {"documents": documents, "model": pinned_model(self.pins, "documents")}

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return issubclass(Method.chosen_by(study), Kronecker)

    def build(self, out: Path) -> Facts:
        if self.keep and self.keep != uniform_sample_digest(self.manifest):
            raise nothing_to_keep(self.keep)
        from safetensors.torch import save_file

        from capprov.attribution.passes import document_windows, fit_projections

        pin, parts, settings = pinned_model(self.pins, "documents"), self.sample.outputs, self.sketch.settings()
        self.sketch.auto.warn_if_slow(self.sketch.precision)
        model, modules = load_model(pin, self.sketch.precision), scored_modules(self.shapes)
        reader, count = self.reading.reader(pin, self.max_tokens), sum(part.facts["documents"] for part in parts)
        windows = (window for part in parts for window in document_windows(part.file(DOCUMENTS_FILE), reader))
        whitening, folded, facts = fit_projections(
            model, modules, settings, self.damping, windows, count, self.own.checkpoints
        )
        save_file(whitening.blocks, out / WHITENING_FILE)
        save_file(folded, out / _PROJECTIONS_FILE)
        return facts | {"modules": len(modules)}


class WhitenedSketch(Sketch):
    """Takes gradients through the projections that `whitened_projections` has fitted."""

    fitted = Input(WhitenedProjections)
    shapes = Input(ModelShapes, through=fitted)

    def fitted_projections(self, model: Any) -> Projections:
        from safetensors.torch import load_file

        from capprov.attribution.projections import Projections

        stored, modules = load_file(self.fitted.output.file(_PROJECTIONS_FILE)), scored_modules(self.shapes)
        return Projections.of_sides(stored, modules, self.projections, model)


class Kronecker(Method):
    """Scores by whitened gradients, with each of a document's layers normalized. Variants differ in `MethodChoices`."""

    name = "kronecker"
    sketch = WhitenedSketch

    shapes = Input(ModelShapes)
    docs = Setting(when_on(STUDY.attribution.preconditioner).docs, changes_result=False)

    @stands_for(shapes)
    def _weights(self) -> Recipe:
        """The layers stay out of the recipe: they follow from the model, which every scoring stage names."""
        return {}

    def metric(self, device: str = "cpu") -> Metric:
        from capprov.attribution.kronecker import document_metric

        return document_metric(scored_modules(self.shapes), device)

    def query_metric(self, device: str = "cpu") -> Metric:
        from capprov.attribution.kronecker import query_metric

        return query_metric(choices_of(self.name), scored_modules(self.shapes), device)

    def fits(self, corpus_rows: float, sketch: Sketch, modules: list[Module]) -> Iterator[Fit]:
        from capprov.attribution.kronecker import whitening_bytes

        widths = sum(module.inputs + module.outputs for module in modules)
        both = whitening_bytes(modules) + 4 * widths * sketch.projections * sketch.side(modules)
        yield Fit(WhitenedProjections.name, 1, both, both, round(min(self.docs, corpus_rows)))


class Step(Kronecker):
    name = "step"


class Behaviour(Kronecker):
    name = "behaviour"
