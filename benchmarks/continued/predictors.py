"""What `continued/run.py` compares. Each predictor gives, for each task, how much each region should help it."""

from functools import cached_property, partial

import numpy as np
from transformers import AutoTokenizer

from benchmarks.continued.peer import DAMPINGS, LAYERS, ekfac
from benchmarks.continued.truth import (
    ASKED_ITEMS,
    MEASURED_ITEMS,
    MODEL,
    REGION_WINDOWS,
    TASKS,
    prompt_and_answers,
    region_texts,
    task_items,
)
from benchmarks.pages import open_variant, write_lines
from capprov.corpus.zero_shot import Embedder
from capprov.evaluation.prompts import CONCLUSION
from capprov.models.pins import pin_model

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class Inputs:
    def __init__(self, data, root, regions, seed):
        self.data, self.root, self.regions, self.seed = data, root, regions, seed
        self.texts = {region: texts for region, texts in region_texts(data).items() if region in regions}

    def items(self, task):
        return task_items(self.data, task)[MEASURED_ITEMS:][:ASKED_ITEMS]

    def asked_texts(self, task, part):
        pairs = map(prompt_and_answers, self.items(task))
        return [answers[0] if part == "answers" else prompt + answers[0] for prompt, answers in pairs]

    def study(self, tasks, style, **sections):
        """The tasks are probes, so that all studies of one method share their pass over the corpus."""
        documents = [
            {"id": f"{region}/{at}", "text": text, "region": region}
            for region, texts in self.texts.items()
            for at, text in enumerate(texts)
        ]
        write_lines(self.root / "corpus.jsonl", documents)
        for task in (first := TASKS["choosing"][0], *tasks):
            write_lines(self.root / f"{task}.jsonl", map(as_row, self.items(task)))
        study = {
            "name": "continued",
            "corpus": {"paths": "corpus.jsonl"},
            "labels": {"topic": "region", "taxonomy": {"topics": self.regions}},
            "model": {"documents": MODEL},
            "sample": {"docs_per_bin": REGION_WINDOWS, "seed": self.seed},
            "evaluation": {"enabled": False},
            "benchmarks": {"first": {"kind": "jsonl", "path": f"{first}.jsonl"}},
            "probes": {task: {"kind": "jsonl", "path": f"{task}.jsonl", "queries": style} for task in tasks},
        }
        return open_variant(study | sections, self.root)

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(MODEL)

    @cached_property
    def token_frequencies(self):
        """[regions, vocabulary], over all of their text."""
        ids = (np.concatenate(self.tokenizer(self.texts[region])["input_ids"]) for region in self.regions)
        return np.array([np.bincount(own, minlength=len(self.tokenizer)) / len(own) for own in ids])

    @cached_property
    def embedder(self):
        return Embedder(pin_model(EMBEDDER), 128)

    @cached_property
    def centres(self):
        """Each region's mean embedding, of as many windows as a map reads."""
        rng, centres = np.random.default_rng(0), []
        for texts in map(self.texts.get, self.regions):
            drawn = (texts[at] for at in rng.choice(len(texts), REGION_WINDOWS, len(texts) < REGION_WINDOWS))
            windows = [text[rng.integers(max(len(text) - 600, 1)) :][:600] for text in drawn]
            centres.append(self.embedder.embed(windows).mean(0))
        return np.array(centres)


def as_row(item):
    if item.verbatim:
        return {"prompt": item.question, "completion": item.answer}
    if item.choices:
        return {"question": item.question, "choices": item.choices, "answer": "ABCDEFGH"[item.gold]}
    return {"question": item.question, "answer": item.answer, "rationale": item.rationale.rpartition(CONCLUSION)[0]}


def gradient_map(inputs, tasks, attribution=None, template=False, **style):
    if style.get("objective") == "margin":
        tasks = [task for task in tasks if inputs.items(task)[0].choices]
    sections = {"attribution": attribution or {}, "queries": {"compare_variants": ["template"] * template}}
    return region_means(inputs, inputs.study(tasks, style, **sections), tasks, ".template" * template)


def region_means(inputs, pipeline, tasks, suffix=""):
    pipeline.run("bin_matrices")
    maps = pipeline.table("bin_matrices").to_pandas().pivot(index="topic", columns="benchmark", values="mean_score")
    return {task: maps.loc[inputs.regions, task + suffix].to_numpy() for task in tasks}


def paper(inputs, tasks):
    """The tasks are benchmarks, since they shape its preconditioner. It reads the first 128 tokens of a page."""
    recipe = {"method": "trackstar", "window": "start", "projections": 1, "preconditioner": {"docs": 400}}
    asked = {task: {"kind": "jsonl", "path": f"{task}.jsonl"} for task in tasks}
    return region_means(inputs, inputs.study(tasks, {}, attribution=recipe, benchmarks=asked, probes={}), tasks)


def forecast(inputs, tasks):
    """capprov's own word counts, for a model that is trained on one region alone."""
    alone = [{"run": run} | {region: int(region == run) for region in inputs.regions} for run in inputs.regions]
    write_lines(inputs.root / "alone.jsonl", alone)
    losses = inputs.study(tasks, {}).forecast(inputs.root / "alone.jsonl").losses.to_pandas()
    table = losses.pivot(index="run", columns="benchmark", values="loss")
    return {task: -table.loc[inputs.regions, task].to_numpy() for task in tasks}


def token_counts(inputs, tasks, part, own_share):
    """The likelihood of a task's tokens under a region's frequencies, which are mixed with those of all regions."""
    frequencies = inputs.token_frequencies
    logs = np.log(own_share * frequencies + (1 - own_share) * frequencies.mean(0) + 1e-7)
    asked = {task: inputs.tokenizer(inputs.asked_texts(task, part))["input_ids"] for task in tasks}
    return {task: np.mean([logs[:, ids].mean(1) for ids in items], 0) for task, items in asked.items()}


def embeddings(inputs, tasks, part):
    return {task: inputs.centres @ inputs.embedder.embed(inputs.asked_texts(task, part)).mean(0) for task in tasks}


kronecker_map = partial(gradient_map, attribution={"method": "kronecker"})
PARTS = ("answers", "items")
PREDICTORS = {
    "map": {"defaults": gradient_map},
    "kronecker": {"": kronecker_map},
    "text": {"": partial(kronecker_map, objective="text")},
    "margin": {"": partial(kronecker_map, objective="margin")},
    "template": {"": partial(kronecker_map, template=True)},
    "paper": {"": paper},
    "ekfac": {
        f"damping {damping}, {layers}": partial(ekfac, damping=damping, layers=layers)
        for damping in DAMPINGS
        for layers in LAYERS
    },
    "counts": {"forecast": forecast}
    | {
        f"tokens of {part}, {share}": partial(token_counts, part=part, own_share=share)
        for part in PARTS
        for share in (0.1, 0.5, 0.9)
    },
    "embeddings": {part: partial(embeddings, part=part) for part in PARTS},
}
"""By kind, its variants. The one that does best on the tasks for choosing stands for the kind."""
