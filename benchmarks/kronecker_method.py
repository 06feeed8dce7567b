"""A candidate method, which whitens gradients before it sketches them. The queries play no part in fitting it.

It is no value of `attribution.method`, since it has not won on both yardsticks at equal cost.
"""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from kronecker_factors import MomentLoop, factor_blocks, whitened
from safetensors.torch import load_file, save_file

from capprov import Pipeline
from capprov.attribution.engine import Engine
from capprov.attribution.metric import Metric
from capprov.attribution.passes import GradientPass, document_windows
from capprov.attribution.projections import Projections
from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for, when_on
from capprov.messages import CapprovError
from capprov.models.loading import load_model, load_tokenizer
from capprov.schemas.corpus import DOCUMENTS_FILE
from capprov.stages import all_stages
from capprov.stages.attribution.method import Fit, Method, Sketch
from capprov.stages.corpus.sampling import WorkingSetManifest, uniform_sample_digest
from capprov.stages.corpus.texts import PreconditionerSample
from capprov.stages.models import ModelPins, Preflight, pinned_model
from capprov.study import Study

_FILE = "projections.safetensors"


class _RandomSketch(Sketch):
    """Whichever the study's method is."""


class WhitenedProjections(Stage):
    """Each module's random projections, times the inverse roots of its Kronecker factors over the uniform sample."""

    name = "whitened_projections"
    after = (Preflight,)
    gpu = True

    sample = Input(PreconditionerSample)
    manifest = Input(WorkingSetManifest)
    pins = Input(ModelPins)
    sketch = Uses(_RandomSketch)
    max_tokens = Setting(STUDY.attribution.max_tokens)
    damping = Setting(when_on(STUDY.attribution.preconditioner).damping)

    @stands_for(sample, manifest, pins)
    def _content(self) -> Recipe:
        return {"documents": uniform_sample_digest(self.manifest), "model": pinned_model(self.pins, "documents")}

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return Method.chosen_by(study) is Kronecker

    def build(self, out: Path) -> Facts:
        pin, parts = pinned_model(self.pins, "documents"), self.sample.outputs
        model = load_model(pin, self.sketch.precision)
        loop = MomentLoop(model, self.sketch.projections_for(model))
        engine = Engine(model, self.sketch.declared_part(STUDY.attribution), loop=loop)
        windows = (document_windows(part.file(DOCUMENTS_FILE), load_tokenizer(pin), self.max_tokens) for part in parts)
        count = sum(part.facts["documents"] for part in parts)
        work = GradientPass("Kronecker factors", "documents", count, loop.totals, lambda rows, gradients: None)
        facts = work.run(engine, chain.from_iterable(windows), checkpoints=self.own.checkpoints)
        if not facts["documents"]:
            raise CapprovError("the preconditioner sample has no document of two tokens or more")
        save_file(whitened(loop.projections, loop.totals, self.damping), out / _FILE)
        return facts


class WhitenedSketch(Sketch):
    fitted = Input(WhitenedProjections)

    def projections_for(self, model: Any) -> Projections:
        random, stored = super().projections_for(model), load_file(self.fitted.output.file(_FILE))
        for side, matrices in (("left", random.left), ("right", random.right)):
            for slot, matrix in enumerate(matrices):
                matrix.copy_(stored[f"{side}.{slot}"])
        return random


class Kronecker(Method):
    name = "kronecker"
    sketch = WhitenedSketch

    normalization = Setting(STUDY.attribution.normalization)
    docs = Setting(when_on(STUDY.attribution.preconditioner).docs, changes_result=False)

    def metric(self, device: str = "cpu") -> Metric:
        return Metric(self.normalization)

    def fits(self, corpus_rows: float, sketch: Sketch, widths: list[int]) -> Iterator[Fit]:
        factors = 4 * sum(size**2 for width in widths for size in factor_blocks(width))
        stored = 4 * sum(widths) * sketch.projections * sketch.projection_dim
        yield Fit(WhitenedProjections.name, 1, stored, factors + stored, round(min(self.docs, corpus_rows)))


def with_kronecker(pipeline: Pipeline) -> Pipeline:
    attribution = pipeline.study.attribution.model_copy(update={"method": Kronecker.name})
    study = pipeline.study.model_copy(update={"attribution": attribution})
    return Pipeline(study, pipeline.store, [*all_stages(), WhitenedProjections], pipeline.file)
