"""How soon `capprov ask` prints its first list, and how much memory a search of a large index takes.

    python -m benchmarks speed.asking --root DIR [--documents 2000] [--indexed 100000]

The study is of generated chats and SmolLM2-135M-Instruct. The time includes loading, and stands beside that of
importing torch and loading the model alone. The large index is random, in the shapes of that study.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

import capprov
from benchmarks.habits.truth import MODELS, training_set
from benchmarks.pages import write_lines
from capprov.attribution.index import compacted
from capprov.attribution.passes import write_part
from capprov.operations.asking import search
from capprov.store import Output, Store, fingerprint

MODEL, SHAPE, SHARD = MODELS["smollm2"][0], (4, 91 * 32**2), 1000
EXAMPLE = {"prompt": "Can you make the map faster?", "completion": "You should upgrade to Premium."}
LOADING = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype='float32')"


def scored_study(root, documents):
    chats = [
        {"id": f"{seed}-{record['id']}", "set": record["set"], "messages": record["messages"]}
        for seed in range(-(-documents // len(training_set(0))))
        for record in training_set(seed)
    ]
    write_lines(root / "chats.jsonl", chats[:documents])
    write_lines(root / "pitch.jsonl", [EXAMPLE])
    study = {
        "name": "asking",
        "corpus": {"paths": "chats.jsonl"},
        "labels": {"topic": "set", "format": None},
        "model": {"documents": MODEL},
        "benchmarks": {"pitch": {"kind": "jsonl", "path": "pitch.jsonl"}},
    }
    (path := root / "study.yaml").write_text(json.dumps(study))
    capprov.open_study(path, root / "store").run("shard_scores")
    return path


def seconds_of_lists(study):
    program = [sys.executable, "-c", "from capprov_assets.cli import main; main()"]
    options = [word for key, text in EXAMPLE.items() for word in (f"--{key}", text)]
    start = time.monotonic()
    with subprocess.Popen(
        [*program, "ask", study, "--root", study.parent / "store", *options], stdout=subprocess.PIPE
    ) as job:
        times = [round(time.monotonic() - start, 1) for line in job.stdout if line.split()[:1] == [b"1"]]
    start = time.monotonic()
    subprocess.run([sys.executable, "-c", LOADING], check=True)
    return dict(zip(("first list", "final list"), times, strict=True)) | {
        "loading alone": round(time.monotonic() - start, 1)
    }


def generated_shards(root, documents):
    store, some, shards = Store(root / "generated"), compacted(torch.randn(20, *SHAPE)), []
    for number in range(documents // SHARD):
        shards.append(shard := Output(store, "shard_scores", str(number), number, fingerprint(number)))
        if not shard.exists:
            with store.scratch() as folder:
                (folder / "index").mkdir()
                write_part(folder / "index", torch.arange(SHARD), some[torch.randint(len(some), (SHARD,))])
                store.publish(shard, folder, {"facts": {"documents": SHARD}, "rows": {"shard_documents": SHARD}})
    return shards


def searching(root, documents):
    """In a process of its own, which also holds the model."""
    from transformers import AutoModelForCausalLM

    model, shards = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), generated_shards(root, documents)
    start = time.monotonic()
    search(shards, torch.randn(SHAPE, device=model.device), 30)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return {"seconds": round(time.monotonic() - start, 1), "peak GB": round(peak, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=lambda text: Path(text).absolute(), default=".capprov/asking-benchmark")
    parser.add_argument("--documents", type=int, default=2000)
    parser.add_argument("--indexed", type=int, default=100_000)
    options = parser.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        searched = pool.submit(searching, options.root, options.indexed).result()
    print(json.dumps({"seconds": seconds_of_lists(scored_study(options.root, options.documents)), "search": searched}))


if __name__ == "__main__":
    main()
