"""The default method against Bergson's EK-FAC and TrackStar, as time to equal agreement with the truth.

The truth and its held-out tasks are those of `continued/run.py`. All sides get the same windows, queries and precision.
A side's time has its fit and its queries in it. Bergson's best is chosen in hindsight.
"""

import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from random import Random

import numpy as np
from scipy import stats

from benchmarks.continued.truth import (
    ASKED_ITEMS,
    FITTED_WINDOWS,
    MEASURED_ITEMS,
    MEASURED_REGIONS,
    REGION_WINDOWS,
    REGIONS,
    RUNS_FILE,
    TASKS,
    Experiment,
    prompt_and_answers,
    task_items,
)
from benchmarks.scoring.ours import Kronecker
from benchmarks.scoring.peer import Bergson, Ekfac
from benchmarks.scoring.race import best_batching
from capprov.attribution.modules import modules_to_score
from capprov.messages import console
from capprov.models.tokens import encode_query
from capprov.models.windows import WindowReader
from capprov.study.attribution import AttributionSettings

BATCHINGS = [{"tokens": 512}, {"tokens": 1024}, {"tokens": 2048}]
DRAWS = 200


@dataclass(frozen=True)
class Sizes:
    windows: int = REGION_WINDOWS
    fitted: int = FITTED_WINDOWS
    items: int = ASKED_ITEMS
    dampings: tuple = (0.1, 10, 1000)


QUICK = Sizes(windows=2, fitted=16, items=2, dampings=(10,))


@dataclass
class Side:
    seconds: dict = field(default_factory=dict)
    scores: dict = field(default_factory=dict)
    """By variant, [windows, tasks]."""

    @contextmanager
    def timing(self, step):
        start = time.perf_counter()
        yield
        self.seconds[step] = time.perf_counter() - start
        console.print(f"{step}: {self.seconds[step]:.0f} s")


class Course:
    def __init__(self, data, sizes, seed):
        experiment, settings, rng = Experiment(data, RUNS_FILE), AttributionSettings(), Random(seed)
        regions, tasks, tokenizer = REGIONS[:MEASURED_REGIONS], TASKS["held_out"], experiment.tokenizer
        truth, reader = experiment.truth(regions, runs=1), WindowReader(tokenizer, settings.max_tokens, seed)

        def windows(texts, count):
            drawn = rng.sample(texts, min(count, len(texts)))
            return reader.examples(drawn, drawn)

        def queries(task):
            asked = map(prompt_and_answers, task_items(data, task)[MEASURED_ITEMS:][: sizes.items])
            return [encode_query(tokenizer, prompt, right, settings.query_token_limit) for prompt, (right, *_) in asked]

        by_region = [windows(experiment.texts[region], sizes.windows) for region in regions]
        self.documents, self.edges = list(chain(*by_region)), np.cumsum(list(map(len, by_region)))[:-1]
        self.fitted = windows([text for region in regions for text in experiment.texts[region]], sizes.fitted)
        self.queries = list(map(queries, tasks))
        self.gains = np.array([-truth[task]["loss"][:, 0] for task in tasks])

    def agreement(self, scores, windows):
        """Spearman's correlation over the regions, as a mean over tasks and over draws of so many windows a region."""
        rng, regions = np.random.default_rng(0), np.split(np.asarray(scores, float), self.edges)
        maps = [[rng.permutation(own)[:windows].mean(0) for own in regions] for _ in range(DRAWS)]
        ranks = stats.rankdata(np.transpose(maps, (0, 2, 1)), axis=-1), stats.rankdata(self.gains, axis=-1)
        return float(stats.pearsonr(*ranks, axis=-1).statistic.mean())


def default_method(course, model, folder, precision):
    side = Side()
    with side.timing("fit"):
        ours = Kronecker(model, folder, course.fitted, precision, AttributionSettings().method)
    with side.timing("queries"):
        score = ours.scorer(list(map(ours.build, course.queries)), ours.metric(course.fitted, course.queries))
    with side.timing("scoring"):
        side.scores[""] = score(course.documents)
    return side


def trackstar(course, peer, batching):
    side, queries = Side(), list(chain(*course.queries))
    with side.timing("fit"):
        whitening = peer.preconditioner(course.fitted, queries, batching)
    with side.timing("queries"):
        gradients, each = peer.build(queries, batching), len(course.queries[0])
        sets = [{name: own[at : at + each] for name, own in gradients.items()} for at in range(0, len(queries), each)]
        vectors = [peer.reduce(own, whitening) for own in sets]
    with side.timing("scoring"):
        side.scores[""] = peer.score(course.documents, vectors, batching, whitening, lambda rows: None)
    return side


def ekfac(course, peer, batching, dampings):
    """It tries all dampings in one pass, and is charged for one of them."""
    side, spare = Side(), 1 - 1 / len(dampings)
    with side.timing("fit"):
        peer.fit(course.fitted, batching)
    with side.timing("queries"):
        sums = [peer.query_sum(own, batching) for own in course.queries]
    with side.timing("inversion"):
        variants = [peer.inverted(sums, damping) for damping in dampings]
    with side.timing("scoring"):
        scores, multiplying = peer.dots(course.documents, variants, batching)
    side.seconds["inversion"] *= 1 - spare
    side.seconds["scoring"] -= spare * multiplying
    side.scores = {f", damping {one}": own for one, own in zip(dampings, scores.chunk(len(dampings), 1), strict=True)}
    return side


def time_to_agreement(data, model, folder, precision, sizes, seed):
    course, plain = Course(data, sizes, seed), Bergson(model, folder)
    plain.build(course.documents[:2], BATCHINGS[0])  # the first call makes its projections
    *_, batching = best_batching(partial(plain.build, course.fitted[:32]), BATCHINGS, model.device)
    # On the layers that the default method scores, EK-FAC has a third of the weights to fit and multiply.
    scored = modules_to_score(model, AttributionSettings().choices)
    unprojected = Ekfac(model, folder, [module.name for module in scored])
    ours = default_method(course, model, folder, precision)
    peers = {
        "EK-FAC": ekfac(course, unprojected, batching, sizes.dampings),
        "TrackStar": trackstar(course, plain, batching),
    }
    rivals = {
        name + variant: {"agreement": course.agreement(scores, sizes.windows), "seconds": sum(side.seconds.values())}
        for name, side in peers.items()
        for variant, scores in side.scores.items()
    }
    best = max(rivals, key=lambda name: rivals[name]["agreement"])
    curve = {count: course.agreement(ours.scores[""], count) for count in range(1, sizes.windows + 1)}
    enough = next((count for count, found in curve.items() if found >= rivals[best]["agreement"]), None)
    seconds = sum(ours.seconds.values())
    needed = enough and seconds - ours.seconds["scoring"] * (1 - enough / sizes.windows)
    return {
        "default": {"agreement": curve[sizes.windows], "seconds": seconds},
        **rivals,
        "steps": {"default": ours.seconds} | {name: side.seconds for name, side in peers.items()},
        "bergson_batching": batching,
        "bergsons_best": best,
        "windows_to_reach_it": enough,
        "share_of_its_time": needed and needed / rivals[best]["seconds"],
    }
