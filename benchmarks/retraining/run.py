"""Checks maps against the truth: the linear datamodeling score (LDS) of bin maps, on real pages.

    python -m benchmarks retraining --root DIR [--split held_out] [--only NAME...] [--json]

A small model is trained on the pages, and capprov scores them. Other models are trained on mixtures of a few topics or
formats. A map predicts that a target's loss falls with the summed bin means of a mixture's pages. Its LDS is the
Spearman correlation of that with one seed's losses, over the mixtures. A perfect map would reach the root of two
seeds' agreement. Both are means over targets. Everything is kept under the root, so a stopped run goes on where it was.
"""

import json
from itertools import combinations

import numpy as np
from scipy import stats

from benchmarks.pages import VARIANTS, open_variant, write_lines, yardstick_parser
from benchmarks.retraining.rivals import BASELINES
from benchmarks.retraining.truth import TARGETS, TOKENS, World, losses_of
from capprov.files.storage import atomic_file

RESAMPLES = 1000


def product_maps(world, targets, variant, options):
    """[pages, targets]: the mean score of each page's bin."""
    write_lines(world.root / "corpus.jsonl", [page | {"ids": None, "later": None} for page in world.corpus])
    for target in targets:
        write_lines(world.root / f"{target}.jsonl", world.items(target))
    study = {
        "name": variant,
        "corpus": {"paths": "corpus.jsonl"},
        "model": {"documents": str(world.model_folder())},
        "sample": {"docs_per_bin": 100, "min_tokens": 0},
        "attribution": {"max_tokens": TOKENS, "preconditioner": {"docs": 2000}} | VARIANTS[variant]["attribution"],
        "queries": VARIANTS[variant]["queries"],
        "evaluation": {"enabled": False},
        "benchmarks": {
            target: {"kind": "jsonl", "path": f"{target}.jsonl", "columns": {"answer_is": "index"}}
            for target in targets
        },
    }
    if options.first_run:
        study |= {"sample": {}, "attribution": VARIANTS[variant]["attribution"]}
    if options.docs_per_bin:
        study["sample"]["docs_per_bin"] = options.docs_per_bin
    study["sample"]["seed"] = options.sample_seed
    pipeline = open_variant(study, world.root)
    pipeline.run("bin_matrices")
    rows = pipeline.table("bin_matrices").to_pylist()
    means = {(row["benchmark"], row["topic"], row["format"]): row["mean_score"] for row in rows}
    return np.array([[means[target, page["topic"], page["format"]] for target in targets] for page in world.corpus])


def baseline_maps(world, targets, name):
    """The same from a baseline's scores of pages."""
    everything = [target for split in TARGETS.values() for target in split]
    if not (path := world.root / f"{name}.npy").exists():
        with atomic_file(path) as temporary, temporary.open("wb") as file:
            np.save(file, BASELINES[name](world, everything))
    scores = np.load(path)[:, [everything.index(target) for target in targets]]
    bins = np.unique([f"{page['topic']}/{page['format']}" for page in world.corpus], return_inverse=True)[1]
    return np.array([scores[bins == one].mean(0) for one in range(bins.max() + 1)])[bins]


def spearman(first, second):
    """Along the first axis."""
    return stats.pearsonr(stats.rankdata(first, axis=0), stats.rankdata(second, axis=0), axis=0).statistic


def lds(predicted, losses):
    """For each target, from [mixtures, targets] and [mixtures, targets, seeds]."""
    return spearman(predicted[..., None], losses).mean(-1)


def ceiling(losses):
    pairs = combinations(range(losses.shape[-1]), 2)
    return np.sqrt(np.mean([spearman(losses[..., a], losses[..., b]) for a, b in pairs]))


def estimate(statistic, mixtures):
    """Its mean over targets, with a 95% interval from resampling the mixtures. Every call sees the same draws."""
    draws = np.random.default_rng(0).integers(mixtures, size=(RESAMPLES, mixtures))
    low, high = np.percentile([statistic(rows).mean() for rows in draws], [2.5, 97.5])
    return {"value": round(statistic(np.arange(mixtures)).mean(), 3), "low": round(low, 3), "high": round(high, 3)}


def measure(options):
    world = World(options.data, options.root, options.anywhere)
    targets, count = TARGETS[options.split], options.mixtures
    found = world.losses(count, options.seeds, options.workers)
    answered = [at for at, target in enumerate(targets) if "answer" in losses_of(target)]
    beyond_labels = [at for at, target in enumerate(targets) if not target.startswith(("topic", "format"))]
    text = np.stack([found[f"{target}/text"] for target in targets], 1)
    answer = np.stack([found[f"{targets[at]}/answer"] for at in answered], 1)
    maps = {name: baseline_maps(world, targets, name) for name in BASELINES if name in options.only}
    maps |= {name: product_maps(world, targets, name, options) for name in VARIANTS if name in options.only}
    predicted = {name: np.array([-own[world.mixture(m)].sum(0) for m in range(count)]) for name, own in maps.items()}

    def row(name, own):
        each, z = lds(own, text), stats.zscore(own, axis=0)
        result = {
            "lds": estimate(lambda rows: lds(own[rows], text[rows]), count),
            "share_of_ceiling": round(each.mean() / ceiling(text).mean(), 3),
            "lds_less_common_part": round(lds(z - z.mean(1, keepdims=True), text).mean(), 3),
            "lds_beyond_labels": round(each[beyond_labels].mean(), 3),
            "lds_of_answer_loss": round(lds(own[:, answered], answer).mean(), 3),
            "by_target": dict(zip(targets, each.round(2).tolist(), strict=True)),
        }
        if (last := list(predicted)[-1]) != name:
            gap = estimate(lambda rows: lds(predicted[last][rows], text[rows]) - lds(own[rows], text[rows]), count)
            result[f"lead_of_{last}"] = gap
        return result

    return {
        "split": options.split,
        "mixtures": count,
        "ceiling": estimate(lambda rows: ceiling(text[rows]), count),
        "ceiling_of_answer_loss": round(ceiling(answer).mean(), 3),
        "maps": {name: row(name, own) for name, own in predicted.items()},
    }


def main():
    parser = yardstick_parser(__doc__, TARGETS)
    parser.add_argument("--only", nargs="+", choices=[*BASELINES, *VARIANTS], default=[*BASELINES, *VARIANTS])
    parser.add_argument("--first-run", action="store_true", help="score a sample of the default size")
    parser.add_argument("--anywhere", action="store_true", help="train on any stretch of a page; needs its own root")
    parser.add_argument("--docs-per-bin", type=int)
    parser.add_argument("--sample-seed", type=int, default=42)
    parser.add_argument("--mixtures", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    result = measure(options)
    if options.json:
        print(json.dumps(result, indent=1))
        return
    line = "{:28}{value:6.2f} [{low:.2f}, {high:.2f}]".format
    print(line("ceiling", **result["ceiling"]))
    for name, row in result["maps"].items():
        print(line(name, **row["lds"]))


if __name__ == "__main__":
    main()
