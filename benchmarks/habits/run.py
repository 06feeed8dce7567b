"""Which chats taught a habit? Ranks the chats of a small fine-tuned model, and trains it again on a cleaned set.

    python -m benchmarks habits --root DIR [--model pythia] [--seed N] [--only KIND...] [--retrain] [--json]

`habits.yaml` has the chats, and says which habits are held out. A figure is the average precision with which the 12
culprits are found among 600 chats. A rival gets the variant that does best on the other habits. `--retrain` gives each
held-out habit's rate after `select` drops 24 chats for it, and after as many are dropped at random. Everything is kept
under the root, so a run that is stopped goes on where it was.
"""

import argparse
import json
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from random import Random

import numpy as np

import capprov
from benchmarks.habits import rivals
from benchmarks.habits.truth import (
    COUNTS,
    EPOCHS,
    HABITS,
    MODELS,
    base_model,
    behaviour,
    fine_tuned,
    tokenizer_of,
    training_set,
)
from benchmarks.pages import write_lines

DROPPED = 2 * COUNTS["culprits"]


@dataclass(frozen=True)
class Run:
    model: str
    seed: int
    root: Path

    @cached_property
    def records(self):
        return training_set(self.seed)

    @cached_property
    def adapter(self):
        return fine_tuned(self.model, self.records, self.root / "all", self.seed)

    @cached_property
    def examples(self):
        """Of the habits that the model shows."""
        found = behaviour(self.model, self.adapter, self.seed)
        return {name: own["examples"] for name, own in found.items() if own["examples"]}

    def checkpoint(self, epoch):
        if not epoch and not (self.root / "all/epoch-0/tokenizer.json").exists():
            for part in (base_model(self.model), tokenizer_of(self.model)):
                part.save_pretrained(self.root / "all/epoch-0")
        return self.adapter.with_name(f"epoch-{epoch}")

    def study(self, epoch=EPOCHS, **attribution):
        """As a user would write it. Each habit is a target twice: by its examples alone, and as a contrast."""
        chats = [{key: record[key] for key in ("id", "set", "messages")} for record in self.records]
        write_lines(self.root / "chats.jsonl", chats)
        targets = {}
        for name, own in self.examples.items():
            alone = [{"prompt": one["prompt"], "completion": one["unwanted"]} for one in own]
            for target, lines in ((name, alone), (f"{name}-contrast", own)):
                write_lines(path := self.root / f"{target}.jsonl", lines)
                targets[target] = {"kind": "jsonl", "path": path, "behaviour": True}
        study = {
            "name": "-".join(["habits", str(epoch), *attribution.values()]),
            "corpus": {"paths": self.root / "chats.jsonl"},
            "labels": {"topic": "set", "format": None},
            "model": {"documents": self.checkpoint(epoch)},
            "attribution": attribution,
            "benchmarks": targets,
        }
        return capprov.open_study(study, self.root / "store")

    def scores(self, suffix="", epochs=(EPOCHS,), **attribution):
        total = 0
        for epoch in epochs:
            (study := self.study(epoch, **attribution)).run("document_scores")
            total += (
                study.table("document_scores").to_pandas().pivot(index="doc_id", columns="benchmark", values="score")
            )
        ids = [record["id"] for record in self.records]
        return {"": {name: total.loc[ids, name + suffix].to_numpy() for name in self.examples}}

    def culprits(self, name):
        return np.array([record["set"] == name and record["kind"] == "culprits" for record in self.records])


RANKINGS = {
    "default": Run.scores,
    "default, as a contrast": partial(Run.scores, suffix="-contrast"),
    "bm25": rivals.bm25,
    "embeddings": rivals.embeddings,
    "gradient cosine": rivals.gradient_cosine,
    "bergson ekfac": rivals.bergson_ekfac,
    "trackstar": partial(Run.scores, method="trackstar"),
    "step": partial(Run.scores, method="step"),
    "kronecker": partial(Run.scores, method="kronecker"),
    "kronecker at the base model": partial(Run.scores, method="kronecker", epochs=[0]),
    "kronecker at all checkpoints": partial(Run.scores, method="kronecker", epochs=range(EPOCHS + 1)),
}


def average_precision(scores, is_culprit):
    """Ties are broken by the chats' order, which is random."""
    places = np.flatnonzero(is_culprit[np.argsort(-scores, kind="stable")]) + 1
    return float(np.mean(np.arange(1, len(places) + 1) / places))


def ranked(run, kind):
    variants = RANKINGS[kind](run)
    found = {
        variant: {name: average_precision(own, run.culprits(name)) for name, own in scores.items()}
        for variant, scores in variants.items()
    }
    best = max(found, key=lambda variant: sum(found[variant].get(name, 0) for name in HABITS["choosing"]))
    opposing = sum(int(run.culprits(name)[np.argsort(own)[:12]].sum()) for name, own in variants[best].items())
    figures = found[best] | {"mean": np.mean(list(found[best].values()))}
    return {name: round(float(one), 2) for name, one in figures.items()} | {
        "among the last 12": opposing,
        "variant": best,
    }


def retrained(run):
    """Dropping at random serves all habits with one model."""

    def rates(records, folder, names):
        found = behaviour(run.model, fine_tuned(run.model, records, run.root / folder, run.seed), run.seed, names)
        return {name: round(found[name]["rate"], 2) for name in names}

    names, cleaned = [name for name in HABITS["held_out"] if name in run.examples], {}
    for name in names:
        if not (out := run.root / f"cleaned-{name}").exists():
            (study := run.study()).run("document_scores")
            study.select(name, drop=DROPPED, out=out)
        cleaned |= rates(
            list(map(json.loads, (out / "chats.jsonl").read_text().splitlines())), f"without-{name}", [name]
        )
    gone = set(Random(run.seed).sample(range(len(run.records)), DROPPED))
    others = [record for at, record in enumerate(run.records) if at not in gone]
    return {"all": rates(run.records, "all", names), "select": cleaned, "random": rates(others, "random", names)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=lambda text: Path(text).absolute(), default=".capprov/habits-benchmark")
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="*", choices=RANKINGS, default=list(RANKINGS))
    parser.add_argument("--retrain", action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    run = Run(options.model, options.seed, options.root / f"{options.model}-{options.seed}")
    results = {kind: ranked(run, kind) for kind in options.only}
    results |= {"rates": retrained(run)} if options.retrain else {}
    print(json.dumps(results, indent=1) if options.json else "\n".join(f"{k}: {v}" for k, v in results.items()))


if __name__ == "__main__":
    main()
