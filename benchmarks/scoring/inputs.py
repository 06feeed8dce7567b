"""What the scoring benchmark runs on: real pages and queries, or random tokens for a model that needs no download."""

from dataclasses import dataclass
from itertools import islice

import torch
import yaml

from benchmarks.random_models import MAX_TOKENS, RandomTexts, random_olmo
from capprov import open_study
from capprov.attribution.trial import trial_examples
from capprov.files.records import read_records
from capprov.models.loading import load_fresh_model, load_tokenizer
from capprov.models.pins import pin_model
from capprov.models.tokens import Example, encode_documents, encode_query

BENCHMARKS = {
    "socialiqa": "socialiqa",
    "mmlu_social_sciences": "mmlu",
    "mmlu_stem": "mmlu",
    "arc_challenge": "arc_challenge",
}


@dataclass
class Inputs:
    model: torch.nn.Module
    documents: list[Example]
    """Shortest first."""
    queries: list[list[Example]]
    value: list[Example]
    """Short other documents, for the preconditioner."""
    bins: list[list[Example]]
    """Short documents by bin, to compare precisions."""
    trial: list[Example]
    """What `precision: auto` tries."""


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
    return Inputs(
        load_fresh_model(pin), chosen, query_sets, encode(pages[600:624], 32), bins, trial_examples(tokenizer)
    )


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
    texts = RandomTexts(shape["vocab_size"])
    return Inputs(
        random_olmo(device, shape),
        sorted(texts.pages(documents), key=lambda example: len(example.ids)),
        [texts.queries(queries) for _ in BENCHMARKS],
        [texts.text(32) for _ in range(96)],
        [[texts.text(32), texts.text(32)] for _ in range(24)],
        [texts.text(32) for _ in range(6)],
    )
