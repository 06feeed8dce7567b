"""Scoring speed and accuracy against stock Bergson, as ratios measured in one run.

    python benchmarks/scoring.py --json            SmolLM2-135M on real pages; needs CAPPROV_REFERENCE_DATA
    python benchmarks/scoring.py --json --cuda     a random model shaped like OLMo-3-7B; needs no download

Both sides share one process, model, thread count and memory allocator, and both get tokenised input.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from itertools import chain
from pathlib import Path

os.environ.setdefault("TQDM_DISABLE", "1")

import torch
from scoring_inputs import OLMO3_7B, random_inputs, real_inputs
from scoring_limit import timed_with_rate
from scoring_peer import Bergson

from capprov.attribution.cost import clock, matmul_rate
from capprov.attribution.engine import Engine
from capprov.attribution.metric import Metric, add_second_moments, mix
from capprov.attribution.passes import Pass, example_windows, read_parts
from capprov.attribution.preflight import model_size
from capprov.attribution.scoring import ShardScorer, query_groups
from capprov.models import matmul_precision
from capprov.progress import console
from capprov.study.attribution import AttributionSettings

SECTIONS = ("speed", "projections", "bf16", "untied")
BATCHINGS = {
    "cpu": {
        "documents": [{"tokens": 1024}, {"tokens": 2048}, {"tokens": 1024, "examples": 1}],
        "queries": [{"tokens": 256}, {"tokens": 512}, {"tokens": 1024}],
    },
    "cuda": {
        "documents": [{"tokens": 1024}, {"tokens": 2048}, {"tokens": 4096}],
        "queries": [{"tokens": 1024}, {"tokens": 2048}, {"tokens": 4096}],
    },
}


class Ours:
    """The same passes that the assets run."""

    def __init__(self, model, folder, **settings):
        self.engine, self.folder = Engine(model, AttributionSettings(**({"projections": 1} | settings))), folder

    def _run(self, examples, totals, update, parts=None):
        windows = example_windows([""] * len(examples), examples)
        Pass("capprov", "examples", len(examples), totals, update).run(self.engine, windows, parts)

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

    def scorer(self, documents, query_sets, metric):
        """A function that scores the documents, giving [documents, benchmarks]."""
        device = self.engine.device
        means = [query_groups(parts, metric, sum(len(rows) for rows, _ in parts))[0] for parts in query_sets]
        metric = Metric("global", None if metric.whitening is None else metric.whitening.to(device))

        def score():
            bins, ranks = [1] * len(documents), range(len(documents))
            scorer = ShardScorer(metric, torch.stack(means).to(device), bins, ranks, keep=False)
            self._run(documents, scorer.totals, scorer.update)
            return scorer.totals["scores"].mean(-1).cpu()

        return score


def timed(device, title, work):
    start = clock(device)
    result = work()
    seconds = clock(device) - start
    console.print(f"{title}: {seconds:.2f} s")
    return seconds, result


def fastest(device, title, work, batchings, before=lambda: None):
    """Bergson's best (seconds, result, batching). A batching that does not fit the GPU is left out."""
    tries = []
    for batching in batchings:
        before()
        with contextlib.suppress(torch.OutOfMemoryError):
            tries.append((*timed(device, f"{title} {batching}", lambda b=batching: work(b)), batching))
    return min(tries, key=lambda attempt: attempt[0])


def error(ours, theirs):
    return float(((ours - theirs).abs().amax(0) / theirs.abs().amax(0)).max())


def speed(inputs, folder, precision, everything=True):
    model, documents, device = inputs.model, inputs.documents, inputs.model.device
    ours, peer, batchings = Ours(model, folder, precision=precision), Bergson(model, folder), BATCHINGS[device.type]
    ours.build(inputs.queries[0][:2])  # the first call of each makes its projections
    peer.build(inputs.queries[0][:2], batchings["queries"][0])

    # All queries in one call, so that Bergson pays its set-up once and has enough lengths to batch with little padding.
    queries, each = list(chain(*inputs.queries)), len(inputs.queries[0])
    query_seconds, parts = timed(device, "capprov queries", lambda: ours.build(queries))
    rows, values = (torch.cat(side) for side in zip(*parts, strict=True))
    gradients = [[(torch.arange(each), part)] for part in values[rows.argsort()].split(each)]
    peer_query_seconds, by_module, query_batching = fastest(
        device, "Bergson queries", lambda b: peer.build(queries, b), batchings["queries"]
    )
    peer_gradients = [{name: g[i : i + each] for name, g in by_module.items()} for i in range(0, len(queries), each)]
    vectors = [peer.reduce(query_set) for query_set in peer_gradients]
    score, passes = ours.scorer(documents, gradients, Metric("global")), []
    ours.build(documents[-1:])  # a shard is hundreds of batches, so neither side should pay for growing the heap

    def our_pass():
        passes.append(timed_with_rate(score, device, precision))
        console.print(f"capprov: {passes[-1][0]:.2f} s at {passes[-1][2] / 1e9:.1f} GFLOP/s of matmul")

    # The two sides take turns and each keeps its best, so that a slow spell of the machine decides nothing.
    peer_seconds, peer_scores, batching = fastest(
        device, "Bergson", lambda b: peer.score(documents, vectors, b), batchings["documents"], before=our_pass
    )
    seconds, scores, rate = min(passes, key=lambda attempt: attempt[0])
    lengths = [len(example.ids) - 1 for example in documents]  # neither side needs the last token's position
    flops = model_size(model).gradient_flops(sum(lengths), sum(n * n for n in lengths), sum(lengths))
    tokens = sum(lengths) + len(lengths)
    figures = {
        "document_tokens": [len(example.ids) for example in documents],
        "queries": len(queries),
        "bergson_query_padding": peer.padding(queries, query_batching),
        "tokens_per_second": tokens / seconds,
        "bergson_tokens_per_second": tokens / peer_seconds,
        "bergson_batching": {"documents": batching, "queries": query_batching},
        "speedup_vs_bergson": peer_seconds / seconds,
        "flops": flops,
        "matmul_flops_per_second": rate,
        "share_of_matmul_limit": flops / seconds / rate,
        "share_in_each_pass": [flops / time / its_rate for time, _, its_rate in passes],
        "best_single_matmul_flops_per_second": matmul_rate(device, precision),
        "query_speedup_vs_bergson": peer_query_seconds / query_seconds,
        "max_relative_error_unpreconditioned": error(scores, peer_scores),
    }
    if not everything:
        return figures
    paper_seconds, _ = timed(
        device, "Bergson, a pass a benchmark", lambda: [peer.score(documents, [v], batching) for v in vectors]
    )
    white = peer.preconditioner(inputs.value, queries, query_batching)
    vectors = [peer.reduce(query_set, white) for query_set in peer_gradients]
    score = ours.scorer(documents, gradients, ours.metric(inputs.value, gradients))
    white_seconds, scores = timed(device, "capprov, preconditioned", score)
    peer_white_seconds, peer_scores = timed(
        device, "Bergson, preconditioned", lambda: peer.score(documents, vectors, batching, white)
    )
    return figures | {
        "speedup_vs_paper_recipe": paper_seconds / seconds,
        "speedup_vs_bergson_preconditioned": peer_white_seconds / white_seconds,
        "max_relative_error_preconditioned": error(scores, peer_scores),
        "max_relative_error": max(error(scores, peer_scores), figures["max_relative_error_unpreconditioned"]),
    }


def projection_cost(inputs, folder, precision):
    seconds = []
    for count in (1, 4):
        ours = Ours(inputs.model, folder, projections=count, precision=precision)
        score = ours.scorer(inputs.documents, [ours.build(q[:1]) for q in inputs.queries], Metric("global"))
        seconds.append(timed(inputs.model.device, f"capprov, {count} projections", score)[0])
    return {"four_projections_cost": seconds[1] / seconds[0]}


def bf16_agreement(inputs, folder):
    """Pearson r between the bin maps of the two precisions, for each benchmark. It leaves the model in bf16."""
    documents, maps = [example for examples in inputs.bins for example in examples], []
    for precision in ("fp32", "bf16"):
        if precision == "bf16":
            for weight in inputs.model.parameters():  # not the rotary frequencies, which a bf16 load keeps in fp32
                weight.data = weight.data.bfloat16()
        ours = Ours(inputs.model, folder, precision=precision)
        gradients = [ours.build(queries[:4]) for queries in inputs.queries]
        score = ours.scorer(documents, gradients, ours.metric(inputs.value, gradients))
        scores = timed(inputs.model.device, f"capprov, {precision}", score)[1]
        maps.append(torch.stack([part.mean(0) for part in scores.split([len(each) for each in inputs.bins])]))
    pairs = zip(maps[0].T, maps[1].T, strict=True)
    return {"bf16_bin_correlation": [float(torch.corrcoef(torch.stack(pair))[0, 1]) for pair in pairs]}


def measure(options, folder):
    def load(name):
        if options.cuda or options.random_shape:
            shape = OLMO3_7B | json.loads(options.random_shape or "{}")
            device = torch.device("cuda" if options.cuda else "cpu")
            return random_inputs(device, options.documents or 64, options.queries or 100, shape)
        return real_inputs(name, Path(options.data), folder, options.documents or 6, options.queries or 16)

    inputs = load("HuggingFaceTB/SmolLM2-135M")
    figures = {
        "model": inputs.model.name_or_path or "random OLMo 3",
        "device": torch.cuda.get_device_name() if inputs.model.device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "precision": options.precision,
    }
    with matmul_precision(options.precision):
        if "speed" in options.only:
            figures |= speed(inputs, folder, options.precision)
        if "projections" in options.only:
            figures |= projection_cost(inputs, folder, options.precision)
        if "bf16" in options.only:
            figures |= bf16_agreement(inputs, folder)
        if "untied" in options.only and inputs.model.name_or_path:
            figures["pythia_70m"] = speed(load("EleutherAI/pythia-70m"), folder, options.precision, everything=False)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--random-shape", metavar="JSON", help="changes to the random model's configuration")
    parser.add_argument("--precision", choices=["fp32", "tf32"], default="fp32")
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
