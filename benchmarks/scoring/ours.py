"""capprov's side of the scoring benchmark: the same passes that the assets run."""

import tempfile
from itertools import chain
from pathlib import Path

import torch

from capprov.attribution.engine import Engine
from capprov.attribution.kronecker import document_metric, query_metric
from capprov.attribution.modules import modules_to_score
from capprov.attribution.passes import GradientPass, example_windows, fit_projections, read_parts
from capprov.attribution.projections import Projections
from capprov.attribution.scoring import Metric, ShardScorer, add_second_moments, mix, query_groups
from capprov.study.attribution import AttributionSettings


def _run(engine, examples, totals, update, parts=None):
    windows = example_windows([""] * len(examples), examples)
    GradientPass("capprov", "examples", len(examples), totals, update).run(engine, windows, parts)


class Ours:
    """TrackStar, with one projection unless told otherwise."""

    query_metric = None
    """Where it is not that of the documents."""

    def __init__(self, model, folder, **settings):
        paper = {"method": "trackstar", "precision": "fp32", "projections": 1}
        self.engine, self.folder = Engine(model, AttributionSettings(**paper | settings)), folder

    def build(self, examples):
        parts = Path(tempfile.mkdtemp(dir=self.folder))
        _run(self.engine, examples, {}, lambda rows, gradients: gradients, parts)
        return list(read_parts(parts))

    def metric(self, value, query_sets):
        sides = []
        for parts in (self.build(value), list(chain(*query_sets))):
            gradients = torch.cat([gradients for _, gradients in parts])
            sides.append(torch.zeros(*self.engine.shape, 256))
            add_second_moments(sides[-1], gradients / len(gradients) ** 0.5)
        whitening = [mix(*pair, 1000, 0.1, lambda _: None).whitening for pair in zip(*sides, strict=True)]
        return Metric("global", torch.stack(whitening))

    def scorer(self, query_sets, metric):
        """A function from documents to their [documents, benchmarks] scores."""
        device, asking = self.engine.device, self.query_metric or metric
        means = [query_groups(parts, asking, sum(len(rows) for rows, _ in parts))[0] for parts in query_sets]
        means = torch.stack(means).to(device)
        tensors = (None if one is None else one.to(device) for one in (metric.whitening, metric.scales))
        metric = Metric(metric.normalization, *tensors)

        def score(documents):
            scorer = ShardScorer(metric, means, [(1, rank) for rank in range(len(documents))])
            _run(self.engine, documents, scorer.totals, scorer.update)
            return scorer.totals["scores"].mean(-1).cpu()

        return score


class Kronecker(Ours):
    """With the defaults of a method that whitens, which is fitted on `value`."""

    def __init__(self, model, folder, value, precision, method="kronecker"):
        settings = AttributionSettings(method=method, precision=precision)
        modules, count = modules_to_score(model, settings.choices), settings.projections
        windows = example_windows([""] * len(value), value)
        _, folded, _ = fit_projections(model, modules, settings, settings.preconditioner.damping, windows, len(value))
        self.engine, self.folder = Engine(model, settings, Projections.of_sides(folded, modules, count, model)), folder
        self.query_metric = query_metric(settings.choices, modules, "cpu")

    def metric(self, value, query_sets):
        return document_metric(self.engine.modules, "cpu")
