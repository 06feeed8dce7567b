"""How the time and memory of `mix` and of each CPU stage grow with ten times the bins, documents or benchmarks.

    python -m benchmarks speed.growth --root DIR [--only NAME...] [--json]

Studies of generated text run with a tiny random model. Then each CPU stage is built again in a process of its own,
with its libraries loaded, for its processor time and the memory that it adds. A time under 0.1 s or a peak under 20 MB
counts as that much, since below those the ratio is noise.
"""

import argparse
import json
import multiprocessing
import pkgutil
import random
import resource
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil
import tokenizers
import torch
import transformers

import capprov
from benchmarks.pages import open_variant, write_lines
from capprov.messages import console

WORDS = [f"w{number}" for number in range(500)]
LEAST_SECONDS, LEAST_MEGABYTES = 0.1, 20
MIXES = {"mix": None, "mix --training new": None, "mix --documents": "csv", "mix --format megatron": "megatron"}


@dataclass(frozen=True)
class Size:
    topics: int = 24
    formats: int = 24
    docs_per_bin: int = 2
    """The corpus has five times as many."""
    benchmarks: int = 4


BASE, ONE_AXIS = Size(), Size(topics=100, formats=1, docs_per_bin=4)
PAIRS = {
    "bins": (BASE, replace(BASE, topics=76, formats=76)),
    "bins of one axis": (ONE_AXIS, replace(ONE_AXIS, topics=1000)),
    "documents": (BASE, replace(BASE, docs_per_bin=20)),
    "benchmarks": (BASE, replace(BASE, benchmarks=40)),
}


def save_model(folder):
    vocabulary = {word: number for number, word in enumerate(["<eos>", "<unk>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), eos_token_id=0, bos_token_id=None, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def built_study(root, size):
    """Every fourth topic shares words with every fourth benchmark, so that the maps have findings to test."""
    folder, rng = root / "-".join(map(str, asdict(size).values())), random.Random(0)

    def text(group, length):
        return " ".join(rng.choices(WORDS[20 * group : 20 * group + 20] if group < 4 else WORDS[80:], k=length))

    topics, formats = [f"t{n}" for n in range(size.topics)], [f"f{n}" for n in range(size.formats)]
    documents = [
        {"id": f"{topic}-{format}-{n}", "text": text(at % 12, 24), "topic": topic, "format": format}
        for at, topic in enumerate(topics)
        for format in formats
        for n in range(5 * size.docs_per_bin)
    ]
    write_lines(folder / "corpus.jsonl", documents)
    for n in range(size.benchmarks):
        items = [{"prompt": text(n % 4, 10), "completion": f" {text(n % 4, 6)}"} for _ in range(24)]
        write_lines(folder / f"b{n}.jsonl", items)
    study = {
        "name": "growth",
        "corpus": {"paths": "corpus.jsonl"},
        "labels": {"topic": "topic", "format": "format", "taxonomy": {"topics": topics, "formats": formats}},
        "model": {"documents": str(root / "model")},
        "sample": {"docs_per_bin": size.docs_per_bin},
        "attribution": {"projection_dim": 8, "precision": "fp32"},
        "evaluation": {"enabled": False},
        "benchmarks": {f"b{n}": {"kind": "jsonl", "path": f"b{n}.jsonl"} for n in range(size.benchmarks)},
    }
    (pipeline := open_variant(study, folder)).run()
    return pipeline


def cost(folder, job):
    """Of a stage or one of `MIXES`."""
    console.quiet = True
    pipeline = capprov.open_study(folder / "study.yaml", folder / "store")
    tokens = pipeline.output("corpus_manifest").facts["tokens"]
    held, start = psutil.Process().memory_info().rss, time.process_time()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if job in MIXES:
            mixture = pipeline.mix("b0", tokens, protect="b1", training="new" if job.endswith("new") else None)
            if MIXES[job]:
                mixture.export(MIXES[job], Path(scratch, "mixed"), 64)
        for key in () if job in MIXES else pipeline.keys(job):
            pipeline.stage(job)(pipeline, key).build(Path(tempfile.mkdtemp(dir=scratch)))
        seconds, peak = time.process_time() - start, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": round(seconds, 2), "megabytes": round((peak - held) / 1e6)}


def costs(root, size, only):
    pipeline = built_study(root, size)
    jobs = [*(name for name, stage in pipeline.stages.items() if not stage.uses_gpu(pipeline.study)), *MIXES]
    jobs = [job for job in jobs if not only or job in only]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([module.name for module in pkgutil.walk_packages(capprov.__path__, "capprov.")])
    with context.Pool(1, maxtasksperchild=1) as pool:
        return {job: pool.apply(cost, (pipeline.file.parent, job)) for job in jobs}


def ratios(small, large):
    floors = {"seconds": LEAST_SECONDS, "megabytes": LEAST_MEGABYTES}
    return {
        name: {"small": small[name], "large": large[name]}
        | {unit: round(large[name][unit] / max(small[name][unit], least), 1) for unit, least in floors.items()}
        for name in small
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--only", nargs="+", choices=PAIRS, default=PAIRS)
    parser.add_argument("--stages", nargs="+")
    parser.add_argument("--json", action="store_true")
    options, measured, result = parser.parse_args(), {}, {}
    console.quiet = True
    if not (options.root / "model").exists():
        save_model(options.root / "model")
    for name in options.only:
        for size in (size for size in PAIRS[name] if size not in measured):
            measured[size] = costs(options.root, size, options.stages)
        result[name] = ratios(*(measured[size] for size in PAIRS[name]))
    if options.json:
        print(json.dumps(result, indent=1))
        return
    for name, rows in result.items():
        print(f"Ten times the {name}")
        for stage, row in sorted(rows.items(), key=lambda pair: -max(pair[1]["seconds"], pair[1]["megabytes"])):
            sizes = "{seconds} s and {megabytes} MB".format(**row["large"])
            print(
                f"  {stage:24}{row['seconds']:6} times the time{row['megabytes']:6} times the memory, to {sizes}",
                flush=True,
            )


if __name__ == "__main__":
    main()
