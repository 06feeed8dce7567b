"""What the scoring benchmark runs on: real pages and queries, or random tokens for a model that needs no download."""

import random
from dataclasses import dataclass
from itertools import islice

import torch
import yaml
from transformers import AutoModelForCausalLM, Olmo3Config

from capprov import open_study
from capprov.files.records import read_records
from capprov.models.loading import load_fresh_model, load_tokenizer, pin_model
from capprov.models.tokens import Example, encode_documents, encode_query

MAX_TOKENS = 1024
BENCHMARKS = {
    "socialiqa": "socialiqa",
    "mmlu_social_sciences": "mmlu",
    "mmlu_stem": "mmlu",
    "arc_challenge": "arc_challenge",
}
OLMO3_7B = {
    "vocab_size": 100_278,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 65_536,
    "sliding_window": 4096,
}


@dataclass
class Inputs:
    model: torch.nn.Module
    documents: list[Example]
    queries: list[list[Example]]
    value: list[Example]
    """Short other documents, for the preconditioner."""
    bins: list[list[Example]]
    """Short documents by bin, to compare precisions."""


def real_inputs(name, data, folder, documents, queries):
    pin = pin_model(name)
    tokenizer = load_tokenizer(pin)
    pages = [page for _, page in islice(read_records(str(data / "corpus/web_pages/pages_00.jsonl.gz")), 1200)]

    def encode(some, limit):
        return encode_documents(tokenizer, [page["text"] for page in some], limit)

    # Even quantiles of the real lengths, so that a few pages have the whole corpus's mix.
    by_length = sorted(encode(pages[:600], MAX_TOKENS), key=lambda example: len(example.ids))
    chosen = [by_length[int((i + 0.5) * len(by_length) / documents)] for i in range(documents)]
    topics = sorted({page["topic"] for page in pages})
    bins = [encode([page for page in pages if page["topic"] == topic][:2], 32) for topic in topics]
    query_sets = [
        [encode_query(tokenizer, row["prompt"], row["completion"], MAX_TOKENS) for row in rows]
        for rows in _query_texts(name, data, folder, queries)
    ]
    return Inputs(load_fresh_model(pin), chosen, query_sets, encode(pages[600:624], 32), bins)


def _query_texts(model, data, folder, limit):
    study = {
        "name": "scoring",
        "corpus": {"paths": [str(data / "corpus/web_pages")]},
        "model": {"documents": model},
        "evaluation": {"enabled": False},
        "benchmarks": {
            kind: {"kind": kind, "path": str(data / "benchmarks" / path), "limit": limit}
            for kind, path in BENCHMARKS.items()
        },
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(study))
    pipeline = open_study(folder / "study.yaml", folder / "store")
    pipeline.run(until="benchmark_results")
    rows = pipeline.table("benchmark_queries").to_pylist()
    return [[row for row in rows if row["benchmark"] == kind] for kind in BENCHMARKS]


def random_inputs(device, documents, queries, shape):
    """A randomly initialised OLMo 3, and lengths like those of web pages: about 40% reach the limit."""
    rng = random.Random(0)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(Olmo3Config(**shape), dtype=torch.float32).eval().requires_grad_(False)

    def example(length, labelled=None):
        return Example(rng.choices(range(2, shape["vocab_size"]), k=length), length - (labelled or length - 1))

    return Inputs(
        model,
        [example(min(64 + int(rng.lognormvariate(6.6, 0.9)), MAX_TOKENS)) for _ in range(documents)],
        [[example(rng.randint(25, 70), rng.randint(2, 10)) for _ in range(queries)] for _ in BENCHMARKS],
        [example(32) for _ in range(96)],
        [[example(32), example(32)] for _ in range(24)],
    )
