"""Scoring speed and accuracy against stock Bergson, as ratios measured in one run.

    python -m benchmarks scoring --json            SmolLM2-135M on real pages; needs CAPPROV_REFERENCE_DATA
    python -m benchmarks scoring --json --quick    both races at small sizes, in under five minutes
    python -m benchmarks scoring --json --cuda     a random model shaped like OLMo-3-7B; needs no download
    python -m benchmarks scoring --json --cuda --precision bf16     the same, with both sides in bf16

Both sides share one process, set of weights, thread count and memory allocator, and both get tokenised input.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from functools import partial
from itertools import chain
from pathlib import Path

os.environ.setdefault("TQDM_DISABLE", "1")

import torch

from benchmarks.random_models import OLMO3_7B, in_bf16
from benchmarks.scoring.inputs import random_inputs, real_inputs
from benchmarks.scoring.limit import KERNELS, timed_with_rate
from benchmarks.scoring.ours import Kronecker, Ours
from benchmarks.scoring.peer import Bergson
from benchmarks.scoring.race import best_batching, race
from benchmarks.scoring.truth import QUICK, Sizes, time_to_agreement
from capprov.attribution.modules import model_size
from capprov.attribution.scoring import Metric
from capprov.attribution.trial import bf16_agreement, choose_precision, device_name
from capprov.models.loading import has_bf16
from capprov.models.products import matmul_rate

SECTIONS = ("truth", "speed", "projections", "bf16", "untied")
REPEAT_SECONDS = 240
"""The race over all pages is run again until it has taken this long, so that a slow processor still ends in time."""
BATCHINGS = {
    "cpu": {
        "documents": [{"tokens": 1024, "examples": 1}, {"tokens": 1024}, {"tokens": 2048}],
        "queries": [{"tokens": 256}, {"tokens": 512}],
    },
    "cuda": {kind: [{"tokens": 1024}, {"tokens": 2048}, {"tokens": 4096}] for kind in ("documents", "queries")},
    "cuda bf16": {kind: [{"tokens": 2048}, {"tokens": 4096}, {"tokens": 8192}] for kind in ("documents", "queries")},
}


def in_order(parts):
    rows, values = (torch.cat(side) for side in zip(*parts, strict=True))
    return values[rows.argsort()]


def few(inputs, count=4):
    """Pages at even quantiles of length, for what would take a CPU too long on all."""
    pages = inputs.documents
    if inputs.model.device.type == "cuda" or len(pages) <= count:
        return pages
    return [pages[int((at + 0.5) * len(pages) / count)] for at in range(count)]


def tokens(pages):
    return sum(len(page.ids) for page in pages)


def flops(model, pages):
    lengths = [len(page.ids) - 1 for page in pages]  # neither side needs the last token's position
    return model_size(model).gradient_flops(sum(lengths), sum(n * n for n in lengths), sum(lengths))


def warm_scorer(ours, inputs):
    """A shard is hundreds of batches, so no side should pay for compiling or for growing the heap."""
    score = ours.scorer([ours.build(queries[:1]) for queries in inputs.queries], Metric("global"))
    score(inputs.documents[-2:])
    return score


class Peer:
    """Bergson on one model, with the queries' vectors and its best batchings."""

    def __init__(self, model, inputs, folder, precision, queries):
        device, self.bergson = model.device, Bergson(model, folder)
        batchings = BATCHINGS.get(f"{device.type} {precision}", BATCHINGS[device.type])
        self.bergson.build(queries[:2], batchings["queries"][0])  # the first call makes its projections
        if device.type == "cuda":  # cuDNN plans each new shape, which a long run pays for once
            for examples, kind in ((inputs.documents, "documents"), (queries, "queries")):
                best_batching(partial(self.bergson.build, examples), batchings[kind], device)
        # All queries in one call, so that it pays its set-up once and has enough lengths to batch with little padding.
        found = best_batching(partial(self.bergson.build, queries), batchings["queries"], device)
        self.query_seconds, by_module, self.query_batching = found
        each = len(queries) // len(inputs.queries)
        self.gradients = [{n: g[at : at + each] for n, g in by_module.items()} for at in range(0, len(queries), each)]
        self.vectors = [self.bergson.reduce(query_set) for query_set in self.gradients]
        # Neighbours in length, which it can batch with as little padding as in a whole shard.
        pages = inputs.documents
        sample = pages if device.type == "cuda" else pages[len(pages) // 8 :][:4] + pages[4:][-2:]
        self.batching = best_batching(partial(self.bergson.build, sample), batchings["documents"], device)[2]

    def race(self, scorers, documents, passes=None, preconditioner=None):
        return race(scorers, self.bergson, self.batching, documents, passes or [self.vectors], preconditioner)


def speed(inputs, folder, precision, repeats, auto=None, everything=True):
    """`auto` is the model and precision that `precision: auto` chose, to race as well."""
    model, documents, device = inputs.model, inputs.documents, inputs.model.device
    ours, queries, each = Ours(model, folder, precision=precision), list(chain(*inputs.queries)), len(inputs.queries[0])
    warm_scorer(ours, inputs)
    query_seconds, parts, _ = timed_with_rate(lambda: ours.build(queries), device)
    gradients = [[(torch.arange(each), part)] for part in in_order(parts).split(each)]
    peer, scorers = (
        Peer(model, inputs, folder, precision, queries),
        {"capprov": ours.scorer(gradients, Metric("global"))},
    )
    if auto and auto[0] is not model:
        scorers["auto"] = warm_scorer(Ours(auto[0], folder, precision=auto[1]), inputs)
    # A round is every second page, so each has the same mix of lengths.
    halves, rounds, start = [half for half in (documents[0::2], documents[1::2]) if half], [], time.monotonic()
    while len(rounds) < (repeats or 1) * len(halves) or (not repeats and time.monotonic() - start < REPEAT_SECONDS):
        rounds += [{"flops": flops(model, half), **peer.race(scorers, half)} for half in halves]
    repeats = len(rounds) // len(halves)
    best_rate = matmul_rate(device, precision)
    for one in rounds:
        one.setdefault("auto", one["capprov"])
        one |= {kernel: one[kernel] or best_rate * one["capprov"] for kernel in KERNELS}
    whole = {key: sum(one[key] for one in rounds) for key in rounds[0]}

    def ratios(one):
        return {
            "speedup_vs_bergson": one["bergson"] / one["capprov"],
            "share_of_matmul_limit": one["flops"] / max(one[kernel] for kernel in KERNELS),
        } | ({"auto_speedup_vs_bergson": one["bergson"] / one["auto"]} if auto else {})

    by_round = {key: [ratios(one)[key] for one in rounds] for key in ratios(whole)}
    figures = ratios(whole) | {
        "rounds": by_round,
        "spread": {key: max(values) - min(values) for key, values in by_round.items()},
        "document_tokens": [len(example.ids) for example in documents],
        "repeats": repeats,
        "queries": len(queries),
        "tokens_per_second": repeats * tokens(documents) / whole["capprov"],
        "bergson_tokens_per_second": repeats * tokens(documents) / whole["bergson"],
        "bergson_batching": {"documents": peer.batching, "queries": peer.query_batching},
        "bergson_document_padding": peer.bergson.padding(halves[0], peer.batching),
        "bergson_query_padding": peer.bergson.padding(queries, peer.query_batching),
        "flops": flops(model, documents),
        "matmul_flops_per_second": max(whole[kernel] for kernel in KERNELS) / whole["capprov"],
        **{f"{kernel}_flops_per_second": whole[kernel] / whole["capprov"] for kernel in KERNELS},
        "best_single_matmul_flops_per_second": best_rate,
        "share_of_torch_mm": whole["flops"] / whole["torch_mm"],
        "share_of_onednn": whole["flops"] / whole["onednn"],
        "query_speedup_vs_bergson": peer.query_seconds / query_seconds,
        "max_relative_error_unpreconditioned": max(one["error"] for one in rounds),
    }
    if auto:
        figures["auto_tokens_per_second"] = repeats * tokens(documents) / whole["auto"]
    if auto and has_bf16(device):  # torch's emulation would take Bergson hours
        rough = Peer(auto[0] if "auto" in scorers else in_bf16(model), inputs, folder, "bf16", queries[::each])
        pages = few(inputs, 12)
        times = rough.race({"auto": scorers.get("auto", scorers["capprov"])}, pages)
        figures["bergson_bf16_tokens_per_second"] = tokens(pages) / times["bergson"]
        figures["auto_speedup_vs_bergson_bf16"] = times["bergson"] / times["auto"]
    if not everything:
        return figures
    paper = peer.race({"capprov": scorers["capprov"]}, few(inputs), [[vector] for vector in peer.vectors])
    white = peer.bergson.preconditioner(inputs.value, queries, peer.query_batching)
    vectors = [peer.bergson.reduce(query_set, white) for query_set in peer.gradients]
    score = ours.scorer(gradients, ours.metric(inputs.value, gradients))
    whitened = peer.race({"capprov": score}, few(inputs), [vectors], white)
    return figures | {
        "speedup_vs_paper_recipe": paper["bergson"] / paper["capprov"],
        "speedup_vs_bergson_preconditioned": whitened["bergson"] / whitened["capprov"],
        "max_relative_error_preconditioned": whitened["error"],
        "max_relative_error": max(whitened["error"], figures["max_relative_error_unpreconditioned"]),
    }


def relative_cost(scorers, inputs):
    """The second's time over the first's, in turns."""
    pages, device = few(inputs, 2), inputs.model.device
    turns = [[timed_with_rate(partial(score, pages), device)[0] for score in scorers] for _ in range(2)]
    first, second = map(sum, zip(*turns, strict=True))
    return second / first


def projection_cost(inputs, folder, precision):
    sides = [Ours(inputs.model, folder, projections=count, precision=precision) for count in (1, 4)]
    return {"four_projections_cost": relative_cost([warm_scorer(ours, inputs) for ours in sides], inputs)}


def bf16_maps(inputs, models, folder, chosen):
    """How bf16 agrees with fp32: in each benchmark's bin map by each method, and on a GPU in pages' gradients."""
    documents, figures = [example for examples in inputs.bins for example in examples], {}
    makers = {"": Ours, "kronecker_": partial(Kronecker, value=inputs.value)}
    scorers = {}
    for method, make in makers.items():
        maps = []
        for precision, model in models.items():
            ours = make(model, folder, precision=precision)
            gradients = [ours.build(queries[:4]) for queries in inputs.queries]
            scorers[method, precision] = ours.scorer(gradients, ours.metric(inputs.value, gradients))
            scores = scorers[method, precision](documents)
            maps.append(torch.stack([part.mean(0) for part in scores.split([len(each) for each in inputs.bins])]))
        found = [float(torch.corrcoef(torch.stack(pair))[0, 1]) for pair in zip(maps[0].T, maps[1].T, strict=True)]
        figures[f"{method}bf16_bin_correlation"] = found
        figures[f"{method}auto_bin_correlation"] = min(found) if chosen == "bf16" else 1.0  # fp32 against itself
    figures["kronecker_cost"] = relative_cost([scorers[method, chosen] for method in makers], inputs)
    if inputs.model.device.type == "cuda":
        pages = inputs.documents[-8:]
        exact, ours = (in_order(Ours(m, folder, precision=p).build(pages)).flatten(1) for p, m in models.items())
        theirs = torch.cat(list(Bergson(models["bf16"], folder).build(pages, {"tokens": 4096}).values()), dim=1)
        for name, rough in {"bf16": ours, "bergson_bf16": theirs.cpu()}.items():
            figures[f"{name}_lowest_gradient_cosine"] = float(torch.cosine_similarity(exact, rough).min())
    return figures


def auto_choice(inputs, models):
    model = models["fp32"]
    return choose_precision(model.device, model_size(model), lambda: bf16_agreement(models.get, inputs.trial))


def measure(options, folder):
    precision, start = options.precision, time.monotonic()

    def load(name):
        if options.cuda or options.random_shape:
            shape = OLMO3_7B | json.loads(options.random_shape or "{}")
            device = torch.device("cuda" if options.cuda else "cpu")
            count = options.documents or (256 if precision == "bf16" else 64)
            return random_inputs(device, count, options.queries or 100, shape)
        return real_inputs(name, Path(options.data), folder, options.documents or 40, options.queries or 16)

    inputs = load("HuggingFaceTB/SmolLM2-135M")
    device, models = inputs.model.device, {"fp32": inputs.model, "bf16": in_bf16(inputs.model)}
    choice = auto_choice(inputs, models)
    figures = {
        "model": inputs.model.name_or_path or "random OLMo 3",
        "device": device_name(device) if device.type == "cuda" else "cpu",
        "processor": device_name(torch.device("cpu")),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "precision": precision,
        "auto_precision": choice.precision,
        "auto_reason": choice.reason,
    }
    if "truth" in options.only and inputs.model.name_or_path:
        chosen, sizes = choice.precision, QUICK if options.quick else Sizes()
        figures["truth"] = time_to_agreement(Path(options.data), models[chosen], folder, chosen, sizes, options.seed)
    if "bf16" in options.only:
        figures |= bf16_maps(inputs, models, folder, choice.precision)
    auto = (models[choice.precision], choice.precision) if precision == "fp32" and not options.quick else None
    inputs.model = models["bf16" if precision == "bf16" else "fp32"]
    del models  # a GPU needs the room
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"  # for Bergson; capprov sets its own
    if "speed" in options.only:
        figures |= speed(inputs, folder, precision, options.repeats, auto, everything=not options.quick)
    if "projections" in options.only:
        figures |= projection_cost(inputs, folder, precision)
    if "untied" in options.only and inputs.model.name_or_path and precision != "bf16":
        figures["pythia_70m"] = speed(load("EleutherAI/pythia-70m"), folder, precision, 1, everything=False)
    return figures | {"minutes": (time.monotonic() - start) / 60}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--random-shape", metavar="JSON", help="changes to the random model's configuration")
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16"], default="fp32")
    parser.add_argument("--documents", type=int)
    parser.add_argument("--repeats", type=int, help="of the race over all documents; by default, as time allows")
    parser.add_argument("--queries", type=int, help="for each of the four benchmarks")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--data", default=os.environ.get("CAPPROV_REFERENCE_DATA"))
    parser.add_argument("--seed", type=int, default=4, help="of the windows that race against the truth")
    parser.add_argument("--quick", action="store_true", help="too small to judge agreement, but it shows the speeds")
    if parser.parse_args().quick:
        parser.set_defaults(only=("truth", "speed"), documents=4, queries=2, repeats=1)
    options = parser.parse_args()
    if options.cuda and not torch.cuda.is_available():
        parser.error("--cuda needs a CUDA device")
    if not (options.cuda or options.random_shape or options.data):
        parser.error("set CAPPROV_REFERENCE_DATA to the folder with corpus/web_pages and benchmarks/")
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        figures = measure(options, Path(folder))
    print(json.dumps(figures, indent=1) if options.json else "\n".join(f"{k}: {v}" for k, v in figures.items()))


if __name__ == "__main__":
    main()
