"""Benchmarks for tests, and the plainest possible likelihood to compare with."""

import gzip
import json

from capprov.evaluation.items import Benchmark
from capprov.evaluation.readers import read_items
from capprov.study.benchmarks import BenchmarkSettings, EvaluationSettings


def read(kind, path=None, **settings):
    return read_items(BenchmarkSettings(kind=kind, path=path and str(path), **{"limit": None} | settings))


def benchmark_of(kind, path=None, evaluation=None, **settings):
    return Benchmark(kind, read(kind, path, **settings), EvaluationSettings(**(evaluation or {})))


def recorded_requests(reference_data, name):
    with gzip.open(reference_data / "benchmarks/olmes_requests" / name / "requests.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def load(folder, **options):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(folder, **options).eval(), AutoTokenizer.from_pretrained(folder)


def naive_sum(model, ids, first):
    import torch

    with torch.no_grad():
        log_probabilities = model(torch.tensor([ids])).logits[0].float().log_softmax(-1)
    return sum(log_probabilities[i - 1, ids[i]].item() for i in range(first, len(ids)))


def naive_likelihood(model, tokenizer, context, continuation):
    return naive_sum(model, tokenizer(context + continuation).input_ids, len(tokenizer(context).input_ids))


def hub_publisher(tmp_path, monkeypatch):
    """A function that writes `{configuration: {split: rows}}` as a folder in the Hub's layout."""
    import datasets
    import yaml

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def publish(configs, features=None):
        folder, card = tmp_path / "dataset", []
        for config, splits in configs.items():
            names = {split: f"{config}/{split}-00000-of-00001.parquet" for split in splits}
            for split, rows in splits.items():
                datasets.Dataset.from_list(rows, features).to_parquet(folder / names[split])
            card.append({"config_name": config, "data_files": [{"split": s, "path": n} for s, n in names.items()]})
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': card})}---\n")
        return str(folder)

    return publish
