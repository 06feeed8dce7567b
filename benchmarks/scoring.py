"""Scoring speed and accuracy against stock Bergson, as ratios measured in one run.

    python benchmarks/scoring.py --json            SmolLM2-135M on real pages; needs CAPPROV_REFERENCE_DATA
    python benchmarks/scoring.py --json --cuda     a random model shaped like OLMo-3-7B; needs no download
    python benchmarks/scoring.py --json --cuda --precision bf16     the same, with both sides in bf16

Both sides share one process, set of weights, thread count and memory allocator, and both get tokenised input.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

os.environ.setdefault("TQDM_DISABLE", "1")

import numpy as np
import torch
from scoring_inputs import OLMO3_7B, random_inputs, real_inputs
from scoring_limit import timed_with_rate
from scoring_peer import Bergson

from capprov.attribution.cost import clock, matmul_rate
from capprov.attribution.engine import Engine
from capprov.attribution.metric import Metric, add_second_moments, mix
from capprov.attribution.passes import GradientPass, example_windows, read_parts
from capprov.attribution.preflight import model_size
from capprov.attribution.scoring import ShardScorer, query_groups
from capprov.messages import console
from capprov.study.attribution import AttributionSettings

SECTIONS = ("speed", "projections", "bf16", "untied")
BATCHINGS = {
    "cpu": {
        "documents": [{"tokens": 1024}, {"tokens": 1024, "examples": 1}],  # larger batches only add padding
        "queries": [{"tokens": 256}, {"tokens": 512}],
    },
    "cuda": {
        "documents": [{"tokens": 1024}, {"tokens": 2048}, {"tokens": 4096}],
        "queries": [{"tokens": 1024}, {"tokens": 2048}, {"tokens": 4096}],
    },
    "cuda bf16": {
        "documents": [{"tokens": 2048}, {"tokens": 4096}, {"tokens": 8192}],
        "queries": [{"tokens": 2048}, {"tokens": 4096}, {"tokens": 8192}],
    },
}


class Ours:
    """The same passes that the assets run."""

    def __init__(self, model, folder, **settings):
        self.engine, self.folder = Engine(model, AttributionSettings(**({"projections": 1} | settings))), folder

    def _run(self, examples, totals, update, parts=None):
        windows = example_windows([""] * len(examples), examples)
        GradientPass("capprov", "examples", len(examples), totals, update).run(self.engine, windows, parts)

    def build(self, examples):
        parts = Path(tempfile.mkdtemp(dir=self.folder))
        self._run(examples, {}, lambda rows, gradients: gradients, parts)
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
        device = self.engine.device
        means = [query_groups(parts, metric, sum(len(rows) for rows, _ in parts))[0] for parts in query_sets]
        means = torch.stack(means).to(device)
        metric = Metric("global", None if metric.whitening is None else metric.whitening.to(device))

        def score(documents):
            scorer = ShardScorer(metric, means, [1] * len(documents), range(len(documents)), keep=False)
            self._run(documents, scorer.totals, scorer.update)
            return scorer.totals["scores"].mean(-1).cpu()

        return score


@dataclass
class Race:
    """Both sides score the same documents, taking turns by batch, so that a slow spell of the machine hits both."""

    batching: dict
    seconds: float = 0
    peer_seconds: float = 0
    matmul_flops: np.ndarray = field(default_factory=lambda: np.zeros(2))
    """What `torch.mm` and capprov's kernel would have done in our seconds."""
    error: float = 0

    @property
    def speedup(self):
        return self.peer_seconds / self.seconds

    def run(self, score, peer, documents, passes, preconditioner=None):
        """`passes` lists the vectors of each of Bergson's passes. Ours is one pass, spread over them."""
        device, scores, theirs, waiting = peer.model.device, {}, [], []

        def our_turn(number, rows):
            start = clock(device)
            waiting.extend(row for row in rows if row % len(passes) == number)
            # We wait for a batch's worth, so that Bergson's batching does not become ours.
            # A GPU has no slow spells, so there we wait for all.
            due = device.type == "cpu" and sum(len(documents[row].ids) for row in waiting) >= self.batching["tokens"]
            if waiting and (due or len(scores) + len(waiting) == len(documents)):
                seconds, result, rates = timed_with_rate(lambda: score([documents[row] for row in waiting]), device)
                self.seconds, self.matmul_flops = self.seconds + seconds, self.matmul_flops + seconds * rates
                scores.update(zip(waiting, result, strict=True))
                waiting.clear()
            self.peer_seconds -= clock(device) - start

        for number, vectors in enumerate(passes):
            start = clock(device)
            theirs.append(peer.score(documents, vectors, self.batching, preconditioner, partial(our_turn, number)))
            self.peer_seconds += clock(device) - start
        ours, theirs = torch.stack([scores[row] for row in range(len(documents))]), torch.cat(theirs, dim=1)
        self.error = float(((ours - theirs).abs().amax(0) / theirs.abs().amax(0)).max())
        console.print(
            f"{len(passes)} x {self.batching}: capprov {self.seconds:.1f} s, Bergson {self.peer_seconds:.1f} s"
        )
        return self


def timed(device, title, work):
    start = clock(device)
    result = work()
    seconds = clock(device) - start
    console.print(f"{title}: {seconds:.2f} s")
    return seconds, result


def in_order(parts):
    rows, values = (torch.cat(side) for side in zip(*parts, strict=True))
    return values[rows.argsort()]


def those_that_fit(work, batchings):
    results = []
    for batching in batchings:
        with contextlib.suppress(torch.OutOfMemoryError):
            results.append(work(batching))
    return results


def speed(inputs, folder, precision, everything=True):
    model, documents, device = inputs.model, inputs.documents, inputs.model.device
    ours, peer = Ours(model, folder, precision=precision), Bergson(model, folder)
    batchings = BATCHINGS.get(f"{device.type} {precision}", BATCHINGS[device.type])
    ours.build(inputs.queries[0][:2])  # the first call of each makes its projections
    peer.build(inputs.queries[0][:2], batchings["queries"][0])

    # All queries in one call, so that Bergson pays its set-up once and has enough lengths to batch with little padding.
    queries, each = list(chain(*inputs.queries)), len(inputs.queries[0])
    if device.type == "cuda" and precision == "bf16":  # cuDNN plans each new shape, which a long run pays for once
        for examples, kind in ((documents, "documents"), (queries, "queries")):
            ours.build(examples)
            those_that_fit(partial(peer.build, examples), batchings[kind])
    query_seconds, parts = timed(device, "capprov queries", lambda: ours.build(queries))
    gradients = [[(torch.arange(each), part)] for part in in_order(parts).split(each)]
    tries = those_that_fit(
        lambda b: (*timed(device, f"Bergson queries {b}", lambda: peer.build(queries, b)), b), batchings["queries"]
    )
    peer_query_seconds, by_module, query_batching = min(tries, key=lambda attempt: attempt[0])
    peer_gradients = [{name: g[i : i + each] for name, g in by_module.items()} for i in range(0, len(queries), each)]
    vectors = [peer.reduce(query_set) for query_set in peer_gradients]
    score = ours.scorer(gradients, Metric("global"))
    score(documents[-1:])  # a shard is hundreds of batches, so neither side should pay for growing the heap
    races = those_that_fit(lambda b: Race(b).run(score, peer, documents, [vectors]), batchings["documents"])
    race = min(races, key=lambda race: race.speedup)
    lengths = [len(example.ids) - 1 for example in documents]  # neither side needs the last token's position
    flops = model_size(model).gradient_flops(sum(lengths), sum(n * n for n in lengths), sum(lengths))
    tokens, best_rate = sum(lengths) + len(lengths), matmul_rate(device, precision)
    seconds = sum(each.seconds for each in races)
    rates = [rate or best_rate for rate in sum(each.matmul_flops for each in races) / seconds]
    figures = {
        "document_tokens": [len(example.ids) for example in documents],
        "queries": len(queries),
        "tokens_per_second": tokens / race.seconds,
        "bergson_tokens_per_second": tokens / race.peer_seconds,
        "bergson_batching": {"documents": race.batching, "queries": query_batching},
        "bergson_query_padding": peer.padding(queries, query_batching),
        "speedup_vs_bergson": race.speedup,
        "flops": flops,
        "matmul_flops_per_second": max(rates),
        "torch_mm_flops_per_second": rates[0],
        "best_single_matmul_flops_per_second": best_rate,
        "share_of_matmul_limit": len(races) * flops / seconds / max(rates),
        "share_of_torch_mm": len(races) * flops / seconds / rates[0],
        "query_speedup_vs_bergson": peer_query_seconds / query_seconds,
        "max_relative_error_unpreconditioned": race.error,
    }
    if not everything:
        return figures
    paper = Race(race.batching).run(score, peer, documents, [[vector] for vector in vectors])
    white = peer.preconditioner(inputs.value, queries, query_batching)
    vectors = [peer.reduce(query_set, white) for query_set in peer_gradients]
    score = ours.scorer(gradients, ours.metric(inputs.value, gradients))
    whitened = Race(race.batching).run(score, peer, documents, [vectors], white)
    return figures | {
        "speedup_vs_paper_recipe": paper.speedup,
        "speedup_vs_bergson_preconditioned": whitened.speedup,
        "max_relative_error_preconditioned": whitened.error,
        "max_relative_error": max(whitened.error, race.error),
    }


def projection_cost(inputs, folder, precision):
    sides = [Ours(inputs.model, folder, projections=count, precision=precision) for count in (1, 4)]
    scorers = [ours.scorer([ours.build(q[:1]) for q in inputs.queries], Metric("global")) for ours in sides]
    scorers[1](inputs.documents[-1:])
    device = inputs.model.device
    batches = [inputs.documents[:64]] if device.type == "cuda" else [[page] for page in inputs.documents]
    turns = [[timed_with_rate(partial(score, pages), device)[0] for score in scorers] for pages in batches]
    one, four = map(sum, zip(*turns, strict=True))
    return {"four_projections_cost": four / one}


def to_bf16(model):
    for weight in model.parameters():  # not the rotary frequencies, which a bf16 load keeps in fp32
        weight.data = weight.data.bfloat16()


def bf16_agreement(inputs, folder):
    """How bf16 agrees with fp32: in each benchmark's bin map, and in pages' gradients. It leaves the model in bf16."""
    documents, maps = [example for examples in inputs.bins for example in examples], []
    pages, by_page = inputs.documents[:8] if inputs.model.device.type == "cuda" else [], []
    for precision in ("fp32", "bf16"):
        if precision == "bf16":
            to_bf16(inputs.model)
        ours = Ours(inputs.model, folder, precision=precision)
        if pages:
            by_page.append(in_order(ours.build(pages)).flatten(1))
        gradients = [ours.build(queries[:4]) for queries in inputs.queries]
        score = partial(ours.scorer(gradients, ours.metric(inputs.value, gradients)), documents)
        scores = timed(inputs.model.device, f"capprov, {precision}", score)[1]
        maps.append(torch.stack([part.mean(0) for part in scores.split([len(each) for each in inputs.bins])]))
    pairs = zip(maps[0].T, maps[1].T, strict=True)
    figures = {"bf16_bin_correlation": [float(torch.corrcoef(torch.stack(pair))[0, 1]) for pair in pairs]}
    if pages:
        theirs = torch.cat(list(Bergson(inputs.model, folder).build(pages, {"tokens": 4096}).values()), dim=1)
        for name, rough in {"bf16": by_page[1], "bergson_bf16": theirs.cpu()}.items():
            figures[f"{name}_lowest_gradient_cosine"] = float(torch.cosine_similarity(by_page[0], rough).min())
    return figures


def measure(options, folder):
    rough = options.precision == "bf16"

    def load(name):
        if options.cuda or options.random_shape:
            shape = OLMO3_7B | json.loads(options.random_shape or "{}")
            device = torch.device("cuda" if options.cuda else "cpu")
            return random_inputs(device, options.documents or (256 if rough else 64), options.queries or 100, shape)
        return real_inputs(name, Path(options.data), folder, options.documents or 6, options.queries or 16)

    inputs = load("HuggingFaceTB/SmolLM2-135M")
    figures = {
        "model": inputs.model.name_or_path or "random OLMo 3",
        "device": torch.cuda.get_device_name() if inputs.model.device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "precision": options.precision,
    }
    torch.backends.cuda.matmul.allow_tf32 = options.precision == "tf32"  # for Bergson; capprov sets its own
    if rough:
        figures |= bf16_agreement(inputs, folder) if "bf16" in options.only else {}
        to_bf16(inputs.model)
    if "speed" in options.only:
        figures |= speed(inputs, folder, options.precision)
    if "projections" in options.only:
        figures |= projection_cost(inputs, folder, options.precision)
    if "bf16" in options.only and not rough:
        figures |= bf16_agreement(inputs, folder)
    if "untied" in options.only and inputs.model.name_or_path and not rough:
        figures["pythia_70m"] = speed(load("EleutherAI/pythia-70m"), folder, options.precision, everything=False)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--random-shape", metavar="JSON", help="changes to the random model's configuration")
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16"], default="fp32")
    parser.add_argument("--documents", type=int)
    parser.add_argument("--queries", type=int, help="for each of the four benchmarks")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--data", default=os.environ.get("CAPPROV_REFERENCE_DATA"))
    options = parser.parse_args()
    if options.cuda and not torch.cuda.is_available():
        parser.error("--cuda needs a CUDA device")
    if not (options.cuda or options.random_shape or options.data):
        parser.error("set CAPPROV_REFERENCE_DATA to the folder with corpus/web_pages and benchmarks/")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        figures = measure(options, Path(folder))
    print(json.dumps(figures, indent=1) if options.json else "\n".join(f"{k}: {v}" for k, v in figures.items()))


if __name__ == "__main__":
    main()
