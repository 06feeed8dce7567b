"""An unlearning step beside that of an earlier commit: its time, and whether it makes the same update.

    python benchmarks/unlearning_step.py [--against 5f8daaf] [--json]

SmolLM2-135M takes NGDiff steps on real pages from CAPPROV_REFERENCE_DATA, in fp32 with the trainer's defaults, except
for a smaller batch and 1,024 tokens. Each side is a process with its own code, and they take turns by step.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M"
REPOSITORY = Path(__file__).parent.parent


def serve(options):
    """Takes a step for each line that it reads, saves the update under that name, and prints the seconds."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from capprov.study.unlearning import TrainerSettings
    from capprov.unlearning import adapter
    from capprov.unlearning.trainer import History, Trainer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def stream(first):
        with gzip.open(Path(options.data, "corpus/web_pages/pages_00.jsonl.gz"), "rt") as lines:
            texts = [json.loads(line)["text"] for line in islice(lines, first, 800, 6)]
        pages = [ids[:1024] for ids in tokenizer(texts, verbose=False)["input_ids"]]
        if not hasattr(adapter, "Tokens"):  # the commit that is raced takes bare lists of ids
            pages = list(map(adapter.Example, pages))
        return SimpleNamespace(batch=lambda step, size: pages[step * size : (step + 1) * size])

    settings = TrainerSettings(batch_size=options.batch)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, options.serve)).requires_grad_(False)
    model = adapter.AdaptedModel(base, settings, 0)
    trainer, history = Trainer(model, stream(0), stream(3), settings, 0, None), History(settings.learning_rate, 0)
    for line in sys.stdin:
        before, start = model.weights, time.perf_counter()
        assert trainer._step(history) is None
        seconds = time.perf_counter() - start
        torch.save(model.weights - before, line.strip())
        print(seconds, flush=True)


def measure(options, folder):
    from capprov.attribution.trial import device_name
    from capprov.models.loading import has_bf16

    archive = subprocess.run(["git", "archive", options.against, "capprov"], cwd=REPOSITORY, check=True, stdout=-1)
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    sides = {"earlier": (folder, "float32"), "fp32": (REPOSITORY, "float32")}
    if has_bf16(cpu := torch.device("cpu")):
        sides["bf16"] = REPOSITORY, "bfloat16"
    command = [sys.executable, __file__, "--data", options.data, "--batch", str(options.batch), "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {
        name: subprocess.Popen([*command, dtype], env=os.environ | {"PYTHONPATH": str(code)}, **pipes)
        for name, (code, dtype) in sides.items()
    }
    seconds, moved = {name: [] for name in sides}, dict.fromkeys(sides, 0)
    for _ in range(1 + options.steps):
        for name, worker in workers.items():
            print(folder / "update.pt", file=worker.stdin, flush=True)
            seconds[name].append(float(worker.stdout.readline()))
            moved[name] = moved[name] + torch.load(folder / "update.pt").double()
    for worker in workers.values():
        worker.communicate()
    timed = {name: torch.tensor(own[1:]) for name, own in seconds.items()}  # the first step compiles
    figures = {"against": options.against, "processor": device_name(cpu), "threads": torch.get_num_threads()}
    figures["seconds"] = seconds
    for name, prefix in zip(list(sides)[1:], ("", "bf16_"), strict=False):
        figures |= {
            f"{prefix}speedup": float(timed["earlier"].sum() / timed[name].sum()),
            f"{prefix}speedup_by_step": (timed["earlier"] / timed[name]).tolist(),
            f"{prefix}update_difference": float((moved[name] - moved["earlier"]).norm() / moved["earlier"].norm()),
            f"{prefix}update_cosine": float(torch.cosine_similarity(moved[name], moved["earlier"], dim=0)),
        }
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--against", default="5f8daaf", metavar="COMMIT")
    parser.add_argument("--steps", type=int, default=3, help="timed ones, after the first")
    parser.add_argument("--batch", type=int, default=4, help="forget documents in a step, and retain documents too")
    parser.add_argument("--data", default=os.environ.get("CAPPROV_REFERENCE_DATA"))
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.data:
        parser.error("set CAPPROV_REFERENCE_DATA to the folder with corpus/web_pages")
    if options.serve:
        return serve(options)
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(options, Path(folder))
    return print(json.dumps(figures, indent=1) if options.json else "\n".join(f"{k}: {v}" for k, v in figures.items()))


if __name__ == "__main__":
    main()
