"""Trains small models on real pages under `capprov mix`'s weights and under its rivals', with equal tokens.

    python -m benchmarks mixture [--root DIR] [--split choosing] [--seeds N] [--json]

The models, pages and targets are those of `retraining_truth`. Half of a target's items choose the mixture, and the
other half measure the loss. A mixture gains on its target, and costs loss on general pages. Each rival is run at
several strengths, and is given the best gain that they offer for the cost of ours. `choosing` has other targets, and
tries the maps at those strengths too. Everything is kept under the root, so a stopped run goes on where it was.
"""

import argparse
import json
import os
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.mixture.rivals import MAX_REPEATS, Groups, proxy_weights, regression_scores
from benchmarks.pages import VARIANTS, open_variant, write_lines
from benchmarks.retraining.rivals import token_overlap_with
from benchmarks.retraining.truth import PAGES_IN_A_MIXTURE, TARGET_PAGES, TOKENS, World
from capprov.mixing import weights
from capprov.models.tokens import encode_documents

TARGETS = {
    "choosing": ["genre-recipe", "genre-documentation", "mmlu-high_school_biology", "topic-health"],
    "held_out": [
        "genre-fiction", "genre-math_textbook", "genre-government", "mmlu-professional_psychology", "topic-religion",
    ],
}  # fmt: skip
STRENGTHS, GENERAL_PAGES = (1, 2, 4), 200
PROXIES, PROXY_PAGES = 96, 300


def study_of(world, method):
    """One study of all targets. A page is the tokens that training reads."""
    texts = world.tokenizer.batch_decode([page["ids"] for page in world.corpus])
    pages = [
        {key: page[key] for key in ("id", "topic", "format")} | {"text": text}
        for page, text in zip(world.corpus, texts, strict=True)
    ]
    write_lines(world.root / "starts.jsonl", pages)
    benchmarks = {}
    for target in (target for split in TARGETS.values() for target in split):
        write_lines(world.root / f"{target}-half.jsonl", world.items(target)[0::2])
        benchmarks[target] = {"kind": "jsonl", "path": f"{target}-half.jsonl", "columns": {"answer_is": "index"}}
    study = {
        "name": "mixture",
        "corpus": {"paths": "starts.jsonl"},
        "model": {"documents": str(world.model_folder())},
        "sample": {"docs_per_bin": 100, "min_tokens": 0},
        "attribution": {"max_tokens": TOKENS, "preconditioner": {"docs": 2000}} | method["attribution"],
        "queries": method["queries"],
        "evaluation": {"enabled": False},
        "benchmarks": benchmarks,
    }
    pipeline = open_variant(study, world.root)
    for asset in ("bin_matrices", "corpus_statistics"):
        pipeline.run(asset)
    return pipeline


class Trials:
    def __init__(self, options):
        self.world, self.workers, self.seeds = World(options.data, options.root), options.workers, options.seeds
        self.world.first_phases(options.seeds, options.workers)
        self.bins = Groups([(page["topic"], page["format"]) for page in self.world.corpus])
        self.pipeline, self.targets = study_of(self.world, VARIANTS[options.variant]), TARGETS[options.split]
        self.seen = {target: self.world.examples(target)[0::2] for target in self.targets}
        self.unseen = {target: self.world.examples(target)[1::2] for target in self.targets}
        others = [page["text"] for page in self.world.pages[:TARGET_PAGES][-GENERAL_PAGES:]]
        self.unseen["general"] = [one for one in encode_documents(self.world.tokenizer, others, TOKENS) if one.labelled]

    def mix(self, target, training, strength=weights.STRENGTH):
        with patch.object(weights, "STRENGTH", strength):
            made = self.pipeline.mix(target, PAGES_IN_A_MIXTURE * TOKENS, MAX_REPEATS, training=training)
        by_bin = {(row["topic"], row["format"]): row["weight"] for row in made.weights.to_pylist()}
        return self.bins, np.array([by_bin.get(tuple(label), 0) for label in self.bins.labels])

    def rivals(self):
        """By target, name and strength: groups of pages, and their weights. The proxies are judged on seen items."""
        proxies, singles = proxy_weights(self.bins, PROXIES), Groups(np.arange(len(self.world.corpus)))
        runs = {at: (self.bins.draw(own, PROXY_PAGES, at), 0) for at, own in enumerate(proxies)}
        losses, found = self.world.retrained(runs, self.seen, self.workers).values(), {}
        for target, overlap in zip(self.targets, token_overlap_with(self.world, self.seen.values()).T, strict=True):
            regression = regression_scores(self.bins, proxies, np.array([own[target] for own in losses]))
            scored = {"token overlap": (self.bins, overlap), "regression": (self.bins, regression)}
            scored["single pages by token overlap"] = singles, overlap
            for (name, (groups, scores)), strength in product(scored.items(), STRENGTHS):
                found[target, name, strength] = groups, groups.by_our_rule(scores, strength)
        return found

    def outcomes(self, mixtures):
        """For each, its cost in general loss and its gain on its target, against the natural mixture."""
        everything = mixtures | {"natural": (self.bins, self.bins.natural)}
        runs = {
            (key, seed): (groups.draw(shares, PAGES_IN_A_MIXTURE, seed), seed)
            for seed in range(self.seeds)
            for key, (groups, shares) in everything.items()
        }
        found = self.world.retrained(runs, self.unseen, self.workers)

        def rise(key, name):
            return np.mean([found[key, seed][name] - found["natural", seed][name] for seed in range(self.seeds)])

        return {key: (rise(key, "general"), -rise(key, key[0])) for key in mixtures}


def gain_at(cost, points):
    """The best of the (cost, gain) `points` that cost no more, and of the lines from those to the dearer ones."""
    points = [(min(cost, 0), 0), *points]
    cheaper, dearer = [one for one in points if one[0] <= cost], [one for one in points if one[0] > cost]
    between = [np.interp(cost, *zip(*pair, strict=True)) for pair in product(cheaper, dearer)]
    return max([gain for _, gain in cheaper] + between)


def measure(options):
    trials = Trials(options)
    ours, rivals = ("new", "continued"), trials.rivals()
    if options.split == "choosing":
        rivals |= {(t, "maps", s): trials.mix(t, "continued", s) for t, s in product(trials.targets, STRENGTHS)}
    found = trials.outcomes({key: trials.mix(*key) for key in product(trials.targets, ours)} | rivals)
    names = list(dict.fromkeys(name for _, name, _ in rivals))

    def comparison(targets):
        def mean(*key):
            return np.mean([found[target, *key] for target in targets], 0).round(4).tolist()

        curves = {name: [mean(name, strength) for strength in STRENGTHS] for name in names}
        return {
            training: dict(zip(("cost", "gain"), mean(training), strict=True))
            | {name: round(gain_at(mean(training)[0], curve), 4) for name, curve in curves.items()}
            for training in ours
        } | {"cost and gain by strength": curves}

    return {"mean": comparison(trials.targets)} | {target: comparison([target]) for target in trials.targets}


def run_from_command_line(measure, description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=lambda text: Path(text).absolute(), default=".capprov/mixture-benchmark")
    data = os.environ.get("CAPPROV_REFERENCE_DATA")
    parser.add_argument("--data", type=Path, default=data, required=not data)
    parser.add_argument("--split", choices=TARGETS, default="held_out")
    parser.add_argument("--variant", choices=VARIANTS, default="step_answer", help="of the maps")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = measure(options)
    lines = (f"{target}, {name}: {row}" for target, rows in results.items() for name, row in rows.items())
    print(json.dumps(results, indent=1) if options.json else "\n".join(lines))


if __name__ == "__main__":
    run_from_command_line(measure, __doc__)
