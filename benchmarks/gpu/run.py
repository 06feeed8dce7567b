"""Every GPU stage on a random model shaped like OLMo-3-7B: its agreement with fp32, its speed and its memory.

    python -m benchmarks gpu [--json]          on a GPU with 80 GB
    python -m benchmarks gpu --cpu [--json]    the same steps on a small model

It needs torch, transformers, peft and rich, and downloads nothing. Bergson runs too if it is installed. The exit
status is 1 if a stage failed or disagreed with fp32.
"""

import argparse
import contextlib
import gc
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

os.environ.setdefault("TQDM_DISABLE", "1")

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.gpu import stages
from benchmarks.random_models import CLASSIFIER, OLMO3_7B, RandomTexts, in_bf16, random_classifier, random_olmo
from capprov.attribution.modules import model_size
from capprov.attribution.trial import device_name
from capprov.models.loading import matmul_precision
from capprov.models.products import clock, matmul_rate

TARGET_TOKENS_PER_SECOND = 15_000
LEAST_AGREEMENT = 0.9
"""It tells a wrong kernel from rounding. Whether a real model bears bf16 is for the trial of `precision: auto`."""
SMALL = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4,
         "num_attention_heads": 4, "pad_token_id": 1, "eos_token_id": 0}  # fmt: skip


def gradient_flops(model, examples):
    lengths = [len(example.ids) - 1 for example in examples]
    return model_size(model).gradient_flops(
        sum(lengths), sum(n * n for n in lengths), sum(e.labelled for e in examples)
    )


def forward_flops(model, examples):
    """Attention is a third of its cost in a gradient pass, and the rest a half."""
    squares = sum((len(example.ids) - 1) ** 2 for example in examples)
    return gradient_flops(model, examples) / 2 - model_size(model).attention_width * squares


def encoder_flops(model, examples):
    weights, config = sum(one.numel() for one in model.base_model.encoder.parameters()), model.config
    width = config.hidden_size * config.num_hidden_layers
    return sum(2 * weights * len(example.ids) + 4 * width * len(example.ids) ** 2 for example in examples)


@dataclass(frozen=True)
class Stage:
    prepare: Callable
    texts: str
    count: int
    """Of those that are timed on a GPU."""
    flops: Callable | None = gradient_flops
    """The model's own, so a stage's further products lower its share of the limit. None if memory bounds it."""
    precision: str = "bf16"
    """As under `precision: auto`."""
    reference: Callable | None = None
    """What gives the fp32 result, if not the stage itself."""


STAGES = {
    "scoring, trackstar": Stage(stages.scoring, "pages", 256, reference=stages.plain_scoring),
    "scoring, kronecker": Stage(
        partial(stages.scoring, method="kronecker"), "pages", 256,
        reference=partial(stages.plain_scoring, method="kronecker"),
    ),
    "scoring, step": Stage(
        partial(stages.scoring, method="step"), "windows", 4096, reference=partial(stages.plain_scoring, method="step")
    ),
    "scoring, general loop": Stage(stages.general_scoring, "pages", 128, reference=stages.plain_scoring),
    "query gradients": Stage(stages.scoring, "queries", 1024, reference=stages.plain_scoring),
    "curvature": Stage(stages.curvature, "pages", 64),
    "moments, kronecker": Stage(partial(stages.whitening_moments, method="kronecker"), "pages", 32),
    "moments, step": Stage(partial(stages.whitening_moments, method="step"), "windows", 200),
    "exact scores, kronecker": Stage(partial(stages.exact_scores, method="kronecker"), "pages", 8, precision="fp32"),
    "exact scores, step": Stage(partial(stages.exact_scores, method="step"), "windows", 60, precision="fp32"),
    "likelihoods": Stage(stages.likelihoods, "queries", 2048, forward_flops),
    "sampling": Stage(stages.sampling, "queries", 256, None),
    "labelling": Stage(stages.labelling, "pages", 2048, encoder_flops),
    "unlearning": Stage(stages.unlearning, "pages", 64),  # last, since it changes the model
}  # fmt: skip


def timed(work, device):
    """Seconds, and the peak of a GPU's memory in GB."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    start = clock(device)
    work()
    return clock(device) - start, torch.cuda.max_memory_allocated(device) / 1e9 if device.type == "cuda" else None


def speed(work, model, examples, flops, limit):
    seconds, peak = timed(partial(work, examples), model.device)
    tokens = sum(len(example.ids) for example in examples) if flops else stages.NEW_TOKENS * len(examples)
    share = flops and flops(model, examples) / seconds / limit
    return {"tokens_per_second": tokens / seconds, "share_of_matmul_limit": share, "peak_gb": peak}


def try_stage(stage, model, precision, texts, limit):
    """The result for a few short texts, and the figures if the stage runs in this precision."""
    work = ((precision == "fp32" and stage.reference) or stage.prepare)(model)
    result = work(texts[f"few {stage.texts}"]).double().cpu()
    figures = {"loop": work.loop} if hasattr(work, "loop") else {}
    if precision == stage.precision:
        examples = texts[stage.texts][: stage.count]
        work(examples[: max(len(examples) // 8, 2)])  # so that the allocator has grown
        figures |= {"precision": precision, **speed(work, model, examples, stage.flops, limit)}
    return result, figures


def bergson(model, pages, limit):
    """At the best of three batch sizes, each after a pass in which cuDNN plans for its shapes."""
    from benchmarks.scoring.peer import Bergson

    found = []
    with tempfile.TemporaryDirectory() as folder:
        peer = Bergson(model, folder)
        for tokens in (2048, 4096, 8192):
            with contextlib.suppress(torch.OutOfMemoryError):
                work = partial(peer.build, batching={"tokens": tokens})
                work(pages)
                found.append(speed(work, model, pages, gradient_flops, limit) | {"batch_tokens": tokens})
    return max(found, key=lambda figures: figures["tokens_per_second"]) | {"precision": "bf16"}


@contextlib.contextmanager
def reported(name, row):
    """One failure must not cost the other stages' figures."""
    print(name, file=sys.stderr)
    gc.collect()
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        row["error"] = f"{type(error).__name__}: {error}"[:300]


def measure(device):
    start, on_gpu = time.monotonic(), device.type == "cuda"
    shape, classifier = (OLMO3_7B, CLASSIFIER) if on_gpu else (OLMO3_7B | SMALL, CLASSIFIER | SMALL)
    source = RandomTexts(shape["vocab_size"])
    texts = {
        "pages": source.pages(2048) if on_gpu else source.pages(16, 256),
        "queries": source.queries(2048 if on_gpu else 16),
        "few pages": [source.text(length) for length in (200, 130, 70, 65)],
        "windows": [source.text(64) for _ in range(4096 if on_gpu else 16)],
        "few windows": [source.text(length) for length in (64, 64, 50, 9)],
        "few queries": source.queries(16),
    }
    rows, results, limits = {name: {} for name in STAGES}, {name: [] for name in STAGES}, {}
    for precision, convert in {"fp32": lambda model: model, "bf16": in_bf16}.items():
        limit = limits[precision] = matmul_rate(device, precision)
        model, encoder = convert(random_olmo(device, shape)), convert(random_classifier(device, classifier))
        if precision == "bf16" and find_spec("bergson"):
            with reported("Bergson", rows.setdefault("Bergson", {})):
                rows["Bergson"] |= bergson(model, texts["pages"][:96], limit)
        for name, stage in STAGES.items():
            with reported(f"{name} in {precision}", rows[name]), matmul_precision(precision):
                result, figures = try_stage(stage, encoder if name == "labelling" else model, precision, texts, limit)
                results[name].append(result)
                rows[name] |= figures
        del model, encoder
        gc.collect()
    for name, row in rows.items():
        if name in STAGES and "error" not in row:
            row["agreement"] = float(torch.cosine_similarity(*results[name], eps=1e-300).min())
            if not row["agreement"] >= LEAST_AGREEMENT:
                row["error"] = "bf16 and fp32 disagree"
    ours, theirs = (rows.get(name, {}).get("tokens_per_second") for name in ("scoring, trackstar", "Bergson"))
    return {
        "device": device_name(device),
        "torch": torch.__version__,
        "model": "random, shaped like OLMo-3-7B" if on_gpu else "random and small",
        "matmul_tflops": {precision: round(rate / 1e12, 3) for precision, rate in limits.items()},
        "share_of_target": ours and ours / TARGET_TOKENS_PER_SECOND if on_gpu else None,
        "speedup_vs_bergson": ours and theirs and ours / theirs,
        "minutes": round((time.monotonic() - start) / 60, 1),
        "stages": rows,
    }


def show(figures):
    formats = {"precision": "", "agreement": ".4f", "tokens_per_second": ",.0f", "share_of_matmul_limit": ".2f",
               "peak_gb": ".1f", "error": ""}  # fmt: skip
    table, console = Table("stage", *formats), Console(markup=False, highlight=False, width=140)
    for name, row in figures["stages"].items():
        table.add_row(name, *("" if row.get(key) is None else format(row[key], how) for key, how in formats.items()))
    console.print(table, *(f"{k}: {v}" for k, v in figures.items() if k != "stages" and v is not None), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    if not (options.cpu or torch.cuda.is_available()):
        parser.error("torch finds no GPU, which is also what a driver that is too old for it gives. Or add --cpu.")
    with contextlib.redirect_stdout(sys.stderr):
        figures = measure(torch.device("cpu" if options.cpu else "cuda"))
    print(json.dumps(figures, indent=1)) if options.json else show(figures)
    sys.exit(any("error" in row for row in figures["stages"].values()))


if __name__ == "__main__":
    main()
