"""The truth for gradient maps: what more training on one region does to SmolLM2-135M's answers.

    python -m benchmarks continued.truth [--regions N] [--repeated N] [--runs FILE] [--json]

The model is trained on each region, and on the first few again with other windows. After each run, it measures the
loss of the right answer and its margin over the wrong ones, on items that no map may use. It prints how well two runs
agree. A run takes several minutes of one core, so each is added to `continued_truth.jsonl`, and only those that it
lacks are made. Name a new file with `--runs` to measure them all again.
"""

import argparse
import copy
import json
import os
import random
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

from capprov.evaluation.readers import read_items
from capprov.files.records import read_records
from capprov.models.products import keep_freed_memory, product
from capprov.study.benchmarks import BenchmarkSettings

MODEL = "HuggingFaceTB/SmolLM2-135M"
GENRES = [
    "math_textbook", "fiction", "recipe", "health_faq", "documentation", "legal", "qa_forum", "encyclopedia", "news",
    "speech", "structured_data", "biography", "government", "org_announcement", "advice",
]  # fmt: skip
WEB_TOPICS = [
    "science_math_and_technology", "software_development", "sports_and_fitness", "religion", "finance_and_business",
    "fashion_and_beauty", "games", "social_life", "politics",
]  # fmt: skip
REGIONS = GENRES + WEB_TOPICS
TASKS = {
    "choosing": [
        "arc_challenge", "high_school_psychology", "computer_security", "elementary_mathematics", "philosophy",
        "common_knowledge",
    ],
    "held_out": [
        "socialiqa", "gsm8k", "high_school_biology", "high_school_macroeconomics", "conceptual_physics", "sociology",
        "high_school_geography", "abstract_algebra", "human_sexuality", "jeopardy",
    ],
}  # fmt: skip
"""They were split before anything was trained or scored."""
MEASURED_ITEMS = 40
REGION_WINDOWS, FITTED_WINDOWS, ASKED_ITEMS = 48, 200, 48
"""What every predictor may read: of each region, for its fit, and of each task."""
STEPS, WINDOWS, TOKENS, RATE = 8, 16, 128, 2e-4
WARMING_STEPS = 8
MEASURED_REGIONS, REPEATED_REGIONS = 20, 8
RUNS_FILE = Path(__file__).with_suffix(".jsonl")


def task_items(data, task):
    """In a random order. The first `MEASURED_ITEMS` are for the truth, and the rest for maps."""
    files = data / "benchmarks"
    if (path := data / f"olmix_swarm/tasks/{task}.jsonl").exists() and task != "socialiqa":
        source = {"kind": "jsonl", "path": path}
    elif (files / task).is_dir():
        source = {"kind": task, "path": files / task}
    else:
        source = {"kind": "mmlu", "path": files / "mmlu", "subjects": [task]}
    items = list(
        read_items(BenchmarkSettings.model_construct(**source | {"path": str(source["path"])}, limit=None)).items
    )
    random.Random(task).shuffle(items)
    return items


def region_texts(data):
    texts = {region: [] for region in REGIONS}
    for _, record in read_records(str(data / "corpus/open_mix/documents.jsonl.gz")):
        texts.get(record["genre"], []).append(record["text"])
    for file in sorted((data / "corpus/web_pages").glob("*.jsonl.gz")):
        for _, record in read_records(str(file)):
            texts.get(record["topic"], []).append(record["text"])
    return texts


def prompt_and_answers(item):
    """The right answer comes first. A worked solution is the answer."""
    if item.verbatim:
        return item.question, [item.answer]
    right = item.rationale or item.answer
    return f"Question: {item.question}\nAnswer:", [
        f" {one}" for one in (right, *(c for c in item.choices if c != right))
    ]


class MixedProduct(torch.autograd.Function):
    """A linear layer as mixed precision trains it: products of bf16 values, and sums in fp32."""

    @staticmethod
    def forward(context, inputs, weight):
        context.save_for_backward(inputs := inputs.bfloat16(), weight := weight.bfloat16())
        return product(inputs, weight.T, dtype=torch.float32)

    @staticmethod
    def backward(context, gradient):
        (inputs, weight), gradient = context.saved_tensors, gradient.bfloat16()
        return product(gradient, weight, dtype=torch.float32), product(gradient.T, inputs, dtype=torch.float32)


class FastLinear(torch.nn.Linear):
    """Answers are measured in fp32, since bf16 would round away much of what a short run changes."""

    def forward(self, inputs):
        rows = inputs.flatten(0, -2)
        out = MixedProduct.apply(rows, self.weight) if torch.is_grad_enabled() else product(rows, self.weight.T)
        return out.unflatten(0, inputs.shape[:-1])


class Experiment:
    def __init__(self, data, file):
        self.file = file
        self.runs = (
            {(row["region"], row["run"]): row["tasks"] for _, row in read_records(file)} if file.exists() else {}
        )
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.texts = region_texts(data)
        self.items = {task: task_items(data, task)[:MEASURED_ITEMS] for tasks in TASKS.values() for task in tasks}

    @cached_property
    def plain(self):
        keep_freed_memory()
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    @cached_property
    def base(self):
        model = copy.deepcopy(self.plain)
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.__class__ = FastLinear
        return model

    def windows(self, regions, count, seed):
        """Every token of a region is as likely to be in one."""
        rng, found = random.Random(seed), []
        for region in regions:
            texts = self.texts[region]
            for text in rng.choices(texts, list(map(len, texts)), k=4 * count):
                ids = self.tokenizer(text)["input_ids"]
                if len(ids) >= TOKENS:
                    found.append(ids[(start := rng.randrange(len(ids) - TOKENS + 1)) : start + TOKENS])
        return torch.tensor(rng.sample(found, count))

    @cached_property
    def second_moments(self):
        """Adam's, from all regions together, as a run has them that goes on from pretraining."""
        moments = [torch.zeros_like(weight) for weight in self.base.parameters()]
        for batch in self.windows(REGIONS, WARMING_STEPS * WINDOWS, "warming").split(WINDOWS):
            backward(self.base, batch)
            for moment, weight in zip(moments, self.base.parameters(), strict=True):
                moment += weight.grad**2 / WARMING_STEPS
            self.base.zero_grad()
        return moments

    def trained(self, region, run):
        moments, model = self.second_moments, copy.deepcopy(self.base)
        optimizer = torch.optim.Adam(model.parameters(), RATE, (0.9, 0.95), fused=True)
        for weight, moment in zip(model.parameters(), moments, strict=True):
            state = {"step": torch.tensor(1000.0), "exp_avg": torch.zeros_like(weight), "exp_avg_sq": moment.clone()}
            optimizer.state[weight] = state
        for batch in self.windows([region], STEPS * WINDOWS, f"{region}/{run}").split(WINDOWS):
            backward(model, batch)
            optimizer.step()
            optimizer.zero_grad()
        return model

    @torch.no_grad()
    def answer_losses(self, model, items):
        """For each item, the mean loss of each answer's tokens. The items share a row, and cannot see each other."""
        ids, places, owners, readers, targets = [], [], [], [], []
        for number, item in enumerate(items):
            prompt, answers = prompt_and_answers(item)
            prompt = self.tokenizer(prompt)["input_ids"]
            last = len(ids) + len(prompt) - 1
            ids, places, owners = ids + prompt, places + list(range(len(prompt))), owners + [(number, 0)] * len(prompt)
            for choice, answer in enumerate(self.tokenizer(answers)["input_ids"], 1):
                readers.append([last, *range(len(ids), len(ids) + len(answer) - 1)])
                targets += answer
                ids, owners = ids + answer[:-1], owners + [(number, choice)] * (len(answer) - 1)
                places += range(len(prompt), len(prompt) + len(answer) - 1)
        item, choice = torch.tensor(owners).T
        sees = (item[:, None] == item) & ((choice[:, None] == choice) | (choice == 0))
        inputs = {"attention_mask": sees.tril()[None, None], "position_ids": torch.tensor([places])}
        hidden = model.model(torch.tensor([ids]), **inputs, use_cache=False).last_hidden_state[0]
        logits = model.lm_head(hidden[[place for own in readers for place in own]])
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="none")
        means = iter(own.mean().item() for own in losses.split(list(map(len, readers))))
        return [[next(means) for _ in prompt_and_answers(item)[1]] for item in items]

    def measured(self, region, run):
        """By task, the `summary` of its answers after one run."""
        if (region, run) not in self.runs:
            model, tasks = self.trained(region, run), {}
            for task, items in self.items.items():
                pieces = (self.answer_losses(model, items[at : at + 5]) for at in range(0, len(items), 5))
                tasks[task] = summary([row for piece in pieces for row in piece])
            with self.file.open("a") as file:
                print(json.dumps({"region": region, "run": run, "tasks": tasks}), file=file)
            self.runs[region, run] = tasks
        return self.runs[region, run]

    def truth(self, regions, runs):
        """By task and measure, [regions, runs]."""
        found = [[self.measured(region, run) for run in range(runs)] for region in regions]
        return {
            task: {name: np.array([[run[task][name] for run in own] for own in found]) for name in measures}
            for task, measures in found[0][0].items()
        }


def summary(losses):
    """The right answers' mean loss, and the mean margin by which any wrong ones' is higher."""
    found = {"loss": np.mean([row[0] for row in losses])}
    if len(losses[0]) > 1:
        found["margin"] = np.mean([np.mean(row[1:]) - row[0] for row in losses])
    return {name: round(float(value), 5) for name, value in found.items()}


def backward(model, batch):
    for part in batch.split(4):
        hidden = model.model(part, use_cache=False).last_hidden_state[:, :-1]
        loss = torch.nn.functional.cross_entropy(model.lm_head(hidden).flatten(0, 1), part[:, 1:].flatten())
        (loss * len(part) / len(batch)).backward()


def agreement(truth, tasks):
    """The two runs' Spearman correlation over the regions, as a mean over tasks."""
    found = {"loss": [], "margin": []}
    for task in tasks:
        for name, values in truth[task].items():
            found[name].append(stats.spearmanr(*values.T).statistic)
    return {name: round(float(np.mean(values)), 3) for name, values in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, default=RUNS_FILE)
    parser.add_argument("--regions", type=int, default=MEASURED_REGIONS, help="train on the first so many")
    parser.add_argument("--repeated", type=int, default=REPEATED_REGIONS, help="train twice on the first so many")
    data = os.environ.get("CAPPROV_REFERENCE_DATA")
    parser.add_argument("--data", type=Path, default=data, required=not data)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    experiment = Experiment(options.data, options.runs)
    experiment.truth(REGIONS[: options.regions], runs=1)
    truth = experiment.truth(REGIONS[: options.repeated], runs=2)
    result = {split: agreement(truth, tasks) for split, tasks in TASKS.items()}
    print(json.dumps(result, indent=1) if options.json else "\n".join(f"{k}: {v}" for k, v in result.items()))


if __name__ == "__main__":
    main()
