"""The methods that whiten gradients before they sketch them. The queries play no part in fitting them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for, when_on
from capprov.messages import CapprovError
from capprov.models.loading import load_model
from capprov.schemas.corpus import DOCUMENTS_FILE
from capprov.stages.attribution.method import NOTHING_TO_FIT, Fit, Method, Sketch, nothing_to_keep
from capprov.stages.corpus.rendering import Reading
from capprov.stages.corpus.sampling import WorkingSetManifest, uniform_sample_digest
from capprov.stages.corpus.texts import PreconditionerSample
from capprov.stages.models import ModelPins, ModelShapes, Preflight, pinned_model, scored_modules
from capprov.study import Study

if TYPE_CHECKING:
    from capprov.attribution.modules import Module
    from capprov.attribution.projections import Projections
    from capprov.attribution.scoring import Metric

WHITENING_FILE, _PROJECTIONS_FILE = "whitening.safetensors", "projections.safetensors"


class _RandomSketch(Sketch):
    """Whichever the study's method is."""


class WhitenedProjections(Stage):
    """Projections that discount the commonplace.

    Each scored module's random projections, times the inverse roots of its Kronecker factors over the uniform corpus
    sample.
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
        documents = self.keep or uniform_sample_digest(self.manifest)
        return {"documents": documents, "model": pinned_model(self.pins, "documents")}

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return issubclass(Method.chosen_by(study), Kronecker)

    def build(self, out: Path) -> Facts:
        if self.keep and self.keep != uniform_sample_digest(self.manifest):
            raise nothing_to_keep(self.keep)
        import torch
        from safetensors.torch import save_file

        from capprov.attribution.kronecker import MomentLoop
        from capprov.attribution.passes import GradientPass, document_windows
        from capprov.attribution.projections import Projections

        pin, parts, sketch = pinned_model(self.pins, "documents"), self.sample.outputs, self.sketch
        sketch.auto.warn_if_slow(sketch.precision)
        model, modules = load_model(pin, sketch.precision), scored_modules(self.shapes)
        loop = MomentLoop(model, modules)
        reader = self.reading.reader(pin, self.max_tokens)
        windows = (document_windows(part.file(DOCUMENTS_FILE), reader) for part in parts)
        count = sum(part.facts["documents"] for part in parts)
        work = GradientPass("Kronecker factors", "documents", count, loop.totals, lambda rows, sizes: None)
        facts = work.run(sketch.engine_for(model, loop), chain.from_iterable(windows), checkpoints=self.own.checkpoints)
        if not facts["documents"]:
            raise CapprovError(NOTHING_TO_FIT)
        whitening = loop.whitening(self.damping)
        random = Projections.make(modules, sketch.projections, sketch.side(modules), torch.float32, model.device)
        save_file(whitening.blocks, out / WHITENING_FILE)
        save_file(whitening.folded(random), out / _PROJECTIONS_FILE)
        return facts | {"modules": len(modules)}


class WhitenedSketch(Sketch):
    fitted = Input(WhitenedProjections)
    shapes = Input(ModelShapes, through=fitted)

    def fitted_projections(self, model: Any) -> Projections:
        from safetensors.torch import load_file

        from capprov.attribution.projections import Projections

        stored, modules = load_file(self.fitted.output.file(_PROJECTIONS_FILE)), scored_modules(self.shapes)
        return Projections.of_sides(stored, modules, self.projections, model)


class Kronecker(Method):
    name = "kronecker"
    sketch = WhitenedSketch

    shapes = Input(ModelShapes)
    docs = Setting(when_on(STUDY.attribution.preconditioner).docs, changes_result=False)

    @stands_for(shapes)
    def _weights(self) -> Recipe:
        """They follow from the model, which every reader names."""
        return {}

    def metric(self, device: str = "cpu") -> Metric:
        from capprov.attribution.kronecker import document_metric

        return document_metric(scored_modules(self.shapes), device)

    def query_metric(self, device: str = "cpu") -> Metric:
        from capprov.attribution.kronecker import query_metric

        return query_metric(self.name, scored_modules(self.shapes), device)

    def fits(self, corpus_rows: float, sketch: Sketch, modules: list[Module]) -> Iterator[Fit]:
        from capprov.attribution.kronecker import whitening_bytes

        widths = sum(module.inputs + module.outputs for module in modules)
        both = whitening_bytes(modules) + 4 * widths * sketch.projections * sketch.side(modules)
        yield Fit(WhitenedProjections.name, 1, both, both, round(min(self.docs, corpus_rows)))


class Step(Kronecker):
    """The same fit on fewer layers, for what a little more training does to the queries' loss."""

    name = "step"


class Behaviour(Kronecker):
    """The same fit for a softened model, which still has gradients for what it has learnt by heart."""

    name = "behaviour"
