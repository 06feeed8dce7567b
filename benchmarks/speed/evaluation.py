"""5-shot multiple-choice evaluation against lm-eval: the same model, requests and threads, in one run.

    python -m benchmarks speed.evaluation [--items 24] [--json]

It needs SocialIQA under CAPPROV_REFERENCE_DATA/benchmarks/socialiqa, or else takes it from the Hub. lm-eval keeps its
logits cache, which serves all letters of an item from one pass, and its fastest batch size counts.
"""

import argparse
import json
import os
import sys
import time

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from capprov.evaluation.evaluator import evaluate
from capprov.evaluation.items import Benchmark
from capprov.evaluation.prompts import evaluation_request
from capprov.evaluation.readers import read_items
from capprov.models.loading import load_model, load_tokenizer
from capprov.models.pins import pin_model
from capprov.study.benchmarks import BenchmarkSettings

TARGET_RATIO = 3
TOLERANCE = 1e-3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--items", type=int, default=24)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 12], help="of lm-eval")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    data = os.environ.get("CAPPROV_REFERENCE_DATA")
    settings = BenchmarkSettings(kind="socialiqa", path=data and f"{data}/benchmarks/socialiqa", limit=options.items)
    benchmark = Benchmark("socialiqa", read_items(settings))
    pin = pin_model(options.model)
    model, tokenizer = load_model(pin), load_tokenizer(pin)
    requests = [evaluation_request(benchmark, item) for item in benchmark.items]
    instances = [Instance("loglikelihood", {}, (r.context, text), 0) for r in requests for text in r.continuations]
    HFLM(model, tokenizer=tokenizer).loglikelihood(instances[:1], disable_tqdm=True)  # warms the weights for both

    start = time.perf_counter()
    ours = [total for outcome in evaluate(benchmark, model, tokenizer).outcomes for total in outcome.log_likelihoods]
    our_seconds = time.perf_counter() - start

    their_seconds, difference = {}, 0.0
    for size in options.batch_sizes:
        harness = HFLM(model, tokenizer=tokenizer, batch_size=size, logits_cache=True)
        start = time.perf_counter()
        theirs = harness.loglikelihood(instances, disable_tqdm=True)
        their_seconds[size] = time.perf_counter() - start
        difference = max(difference, *(abs(a - b) for a, (b, _) in zip(ours, theirs, strict=True)))

    ratio = min(their_seconds.values()) / our_seconds
    result = {
        "model": options.model,
        "device": model.device.type,
        "threads": torch.get_num_threads(),
        "items": len(requests),
        "requests": len(instances),
        "capprov_seconds": round(our_seconds, 2),
        "lm_eval_seconds_by_batch_size": {size: round(seconds, 2) for size, seconds in their_seconds.items()},
        "ratio": round(ratio, 2),
        "target_ratio": TARGET_RATIO,
        "largest_log_likelihood_difference": difference,
        "passed": ratio >= TARGET_RATIO and difference <= TOLERANCE,
    }
    print(json.dumps(result) if options.json else "\n".join(f"{key}: {value}" for key, value in result.items()))
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
