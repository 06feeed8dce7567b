"""The paper's method: gradients whitened by a preconditioner that mixes documents and queries, at unit length."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for, when_on
from capprov.messages import CapprovError, progress
from capprov.models.loading import device
from capprov.schemas.attribution import CURVATURE_MODULES, PRECONDITIONER
from capprov.schemas.corpus import DOCUMENTS_FILE
from capprov.stages.attribution.gradients import BenchmarkGradients, stored_gradients
from capprov.stages.attribution.method import Fit, Method, Sketch, nothing_to_keep
from capprov.stages.corpus.rendering import Reading
from capprov.stages.corpus.sampling import PARTS, WorkingSetManifest, content_digest, uniform_sample_digest
from capprov.stages.corpus.texts import PreconditionerSample
from capprov.stages.evaluation.items import query_set_key
from capprov.stages.models import ModelPins, Preflight, pinned_model
from capprov.study import Study

if TYPE_CHECKING:
    from capprov.attribution.modules import Module
    from capprov.attribution.scoring import Metric


class ValueCurvature(Stage):
    """How gradients vary across the corpus.

    The second moments of the projected gradients, over one part of a uniform sample of the corpus. One row for each
    layer.
    """

    name = "value_curvature"
    tables = {"curvature_modules": CURVATURE_MODULES}
    partitions = PARTS
    after = (Preflight,)
    gpu = True

    sample = Input(PreconditionerSample)
    manifest = Input(WorkingSetManifest)
    pins = Input(ModelPins)
    reading = Uses(Reading)
    max_tokens = Setting(STUDY.attribution.max_tokens)
    sketch = Uses(Sketch)

    @stands_for(sample, manifest)
    def part(self) -> Recipe:
        return {"part": self.key, "documents": content_digest(self.manifest, self.key)}

    @stands_for(pins)
    def _model(self) -> Recipe:
        return {"model": pinned_model(self.pins, "documents").reading(self.max_tokens)}

    @classmethod
    def enabled(cls, study: Study) -> bool:
        settings = study.attribution.preconditioner
        return Method.chosen_by(study) is TrackStar and settings is not None and not settings.keep

    def build(self, out: Path) -> Facts:
        import torch
        from safetensors.torch import save_file

        from capprov.attribution.passes import GradientPass, document_windows
        from capprov.attribution.scoring import add_second_moments

        sample, pin = self.sample.output, pinned_model(self.pins, "documents")
        windows = document_windows(sample.file(DOCUMENTS_FILE), self.reading.reader(pin, self.max_tokens))
        engine, count = self.sketch.load_engine(pin), sample.facts["documents"]
        total = torch.zeros(*engine.shape, engine.shape[-1], device=engine.device)
        work = GradientPass(
            "Curvature", "documents", count, {"total": total}, lambda _, g: add_second_moments(total, g)
        )
        facts = work.run(engine, windows, checkpoints=self.own.checkpoints)
        save_file({"total": total}, out / "moments.safetensors")
        norms = total.diagonal(dim1=-2, dim2=-1).sum(-1).mean(0) / max(facts["documents"], 1)
        names = [module.name for module in engine.modules]
        columns = {"part": [self.key] * len(names), "module": names, "mean_squared_norm": norms.tolist()}
        self.write_tables(out, curvature_modules=columns)
        return facts


class Preconditioner(Stage):
    """Weights that discount what all texts share.

    TrackStar's mixed preconditioner, from the documents' and the benchmarks' second moments. One row for each
    projection.
    """

    name = asset = "preconditioner"
    tables = {"preconditioner": PRECONDITIONER}
    gpu = True

    curvature = Input(ValueCurvature, optional=True)
    manifest = Input(WorkingSetManifest)
    queries = Uses(BenchmarkGradients)
    downweight_components = Setting(when_on(STUDY.attribution.preconditioner).downweight_components)
    damping = Setting(when_on(STUDY.attribution.preconditioner).damping)
    keep = Setting(when_on(STUDY.attribution.preconditioner).keep)

    @stands_for(curvature, manifest, keep)
    def _whole_sample(self) -> Recipe:
        """The recipe names the whole sample, so that another split of it into parts changes nothing."""
        value = self.curvature.recipe(without=[ValueCurvature.part])
        return {"documents": self.keep or uniform_sample_digest(self.manifest), "value": value}

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return Method.chosen_by(study) is TrackStar and study.attribution.preconditioner is not None

    def build(self, out: Path) -> Facts:
        if self.keep:
            raise nothing_to_keep(self.keep)
        import torch
        from safetensors.torch import load_file, save_file

        from capprov.attribution.passes import NOTHING_TO_FIT
        from capprov.attribution.scoring import add_second_moments, mix

        parts = self.curvature.outputs
        documents = sum(part.facts["documents"] for part in parts)
        if not documents:
            raise CapprovError(NOTHING_TO_FIT)
        value = load_file(parts[0].file("moments.safetensors"))["total"].to(device(), copy=True)
        for part in parts[1:]:
            value += load_file(part.file("moments.safetensors"))["total"].to(value.device)
        query, queries = torch.zeros_like(value), 0
        for name in self.queries.names:
            for _, gradients in stored_gradients(self.queries.gradients[query_set_key(name)]):
                add_second_moments(query, gradients.to(query.device))
                queries += len(gradients)
        with progress("Preconditioner", value.shape[0] * value.shape[1], "modules") as advance:
            mixtures = [
                mix(ours / documents, theirs / queries, self.downweight_components, self.damping, advance)
                for ours, theirs in zip(value, query, strict=True)
            ]
        save_file({"whitening": torch.stack([m.whitening for m in mixtures])}, out / "whitening.safetensors")
        counts = {"documents": documents, "queries": queries}
        rows = [{"projection": index, **vars(mixture), **counts} for index, mixture in enumerate(mixtures)]
        self.write_tables(out, preconditioner=rows)
        return counts


class TrackStar(Method):
    name = "trackstar"

    normalization = Setting(STUDY.attribution.normalization)
    fitted = Input(Preconditioner, optional=True)
    settings = Setting(STUDY.attribution.preconditioner, changes_result=False)

    @stands_for(fitted)
    def _preconditioner(self) -> Recipe:
        return {"preconditioner": self.fitted.output if self.fitted.on else None}

    def metric(self, device: str = "cpu") -> Metric:
        from safetensors.torch import load_file

        from capprov.attribution.scoring import Metric

        def load() -> Metric:
            stored = load_file(self.fitted.output.file("whitening.safetensors"), device) if self.fitted.on else {}
            return Metric(self.normalization, stored.get("whitening"))

        return self.fitted.cached(device, load)

    def fits(self, corpus_rows: float, sketch: Sketch, modules: list[Module]) -> Iterator[Fit]:
        if self.settings and not self.settings.keep:
            count = round(min(self.settings.docs, corpus_rows))
            matrices = sketch.vector_bytes(modules) * sketch.side(modules) ** 2
            parts = -(-count // self.settings.docs_per_partition)
            yield Fit(ValueCurvature.name, parts, parts * matrices, matrices, count)
            yield Fit(Preconditioner.name, 1, matrices, 4 * matrices)
