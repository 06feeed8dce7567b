"""A real unlearning run: SmolLM2-135M forgets one topic of real web pages, and plain peft loads the adapter.

    python -m benchmarks unlearning [--topic food_and_dining] [--steps 12] [--root DIR] [--json]

It needs corpus/web_pages and benchmarks/socialiqa under CAPPROV_REFERENCE_DATA. So that a CPU can finish it, the corpus
is three topics, with one page for each bin, cut to 32 tokens.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import capprov
from capprov.exports import export
from capprov.files.records import read_records

MODEL = "HuggingFaceTB/SmolLM2-135M"
RETAINED = ("software", "politics")
MAX_TOKENS = 32


def write_study(options: argparse.Namespace, data: Path, root: Path) -> dict[str, str]:
    """Returns the pages' texts by id."""
    pages = [
        page
        for path in sorted((data / "corpus" / "web_pages").glob("*.jsonl.gz"))
        for _, page in read_records(str(path))
        if page["topic"] in (options.topic, *RETAINED)
    ]
    (root / "pages.jsonl").write_text("".join(json.dumps(page) + "\n" for page in pages))
    trainer = {"learning_rate": 1e-3, "batch_size": 4, "max_tokens": MAX_TOKENS, "check_docs": 24}
    study = {
        "name": "real-unlearning",
        "corpus": {"paths": ["pages.jsonl"], "token_count": "estimate"},
        "model": {"documents": MODEL},
        "sample": {"docs_per_bin": 1, "min_tokens": 64},
        "attribution": {"max_tokens": MAX_TOKENS, "projections": 1, "preconditioner": None},
        "evaluation": {"form": "cloze", "shots": 0},
        "benchmarks": {"socialiqa": {"kind": "socialiqa", "path": str(data / "benchmarks" / "socialiqa"), "limit": 6}},
        "unlearning": {
            "topics": [options.topic],
            "trainer": trainer | {"max_steps": options.steps, "check_every": options.steps},
        },
    }
    (root / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    return {str(page["id"]): page["text"] for page in pages}


@torch.no_grad()
def perplexity_under_peft(adapter: Path, texts: list[str]) -> float:
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    documents = AutoTokenizer.from_pretrained(MODEL)(texts, truncation=True, max_length=MAX_TOKENS)["input_ids"]
    losses = [
        model(input_ids=ids, labels=ids).loss * (ids.shape[1] - 1) for d in documents for ids in [torch.tensor([d])]
    ]
    return math.exp(sum(losses) / sum(len(ids) - 1 for ids in documents))


def measure(options: argparse.Namespace, data: Path, root: Path) -> dict[str, Any]:
    texts = write_study(options, data, root)
    pipeline = capprov.open_study(root / "study.yaml", root / "store")
    pipeline.run(until="unlearning_outcomes")
    export(pipeline, "adapters", root / "adapters")
    runs = {row["run"]: row for row in pipeline.table("unlearning_runs").to_pylist()}
    key = f"single_topic.{options.topic}.random.seed0"
    members = pipeline.table("unlearning_sets").to_pylist()
    forgotten = [texts[row["doc_id"]] for row in members if (row["run"], row["role"]) == (key, "forget")]
    reloaded, result = perplexity_under_peft(root / "adapters" / key, forgotten), runs.pop(key)
    forget, retain = (
        result[f"{role}_perplexity"] / result[f"{role}_perplexity_before"] for role in ("forget", "retain")
    )
    return result | {
        "forget_docs": len(forgotten),
        "seconds": pipeline.output("unlearning_runs", key).receipt["seconds"],
        "forget_perplexity_under_plain_peft": reloaded,
        "null_control": next(iter(runs.values())),
        "passed": forget > max(retain, 1) and math.isclose(reloaded, result["forget_perplexity"], rel_tol=1e-3),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--topic", default="food_and_dining")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--root", type=Path, help="keeps the store and the adapters")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if "CAPPROV_REFERENCE_DATA" not in os.environ:
        parser.error("set CAPPROV_REFERENCE_DATA")
    with tempfile.TemporaryDirectory() as temporary:
        root = (options.root or Path(temporary)).absolute()
        root.mkdir(parents=True, exist_ok=True)
        result = measure(options, Path(os.environ["CAPPROV_REFERENCE_DATA"]).absolute(), root)
    print(json.dumps(result) if options.json else "\n".join(f"{key}: {value}" for key, value in result.items()))
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
