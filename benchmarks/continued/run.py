"""How well gradient maps, word counts and embeddings predict what more training does to SmolLM2-135M's answers.

    python -m benchmarks continued --root DIR [--split held_out] [--only KIND...] [--sample-seeds N...] [--json]

`continued/truth.py` has the truth. A figure is the Spearman correlation over its regions, as a mean over tasks: with
the fall in the right answers' loss, or with the rise in their margin. A 95% interval resamples regions and tasks. The
ceiling is the root of two runs' agreement. A map's figures are means over the samples of the seeds. The store is under
the root, so a run that is stopped goes on where it was.
"""

import json
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.continued.predictors import PREDICTORS, Inputs
from benchmarks.continued.truth import (
    MEASURED_REGIONS,
    REGIONS,
    REPEATED_REGIONS,
    RUNS_FILE,
    TASKS,
    Experiment,
    agreement,
)
from benchmarks.pages import yardstick_parser

SIGNS = {"loss": -1, "margin": 1}
DRAWS = 2000


def correlations(predicted, truth, measure):
    """The mean over the tasks that have both, and then the same for each resampling. All calls resample alike."""
    tasks = [task for task in predicted if measure in truth[task]]
    sides = np.array([[predicted[task], SIGNS[measure] * truth[task][measure][:, 0]] for task in tasks])
    rng, regions = np.random.default_rng(0), sides.shape[-1]
    drawn = np.vstack([np.arange(regions), rng.integers(regions, size=(DRAWS, regions))])
    ranks = stats.rankdata(sides[..., drawn], axis=-1)  # [tasks, 2, draws, regions]
    found = stats.pearsonr(ranks[:, 0], ranks[:, 1], axis=-1).statistic
    chosen = np.vstack([np.arange(len(tasks)), rng.integers(len(tasks), size=(DRAWS, len(tasks)))])
    return np.take_along_axis(found.T, chosen, 1).mean(1)


def estimate(values):
    low, high = np.percentile(values[1:], [2.5, 97.5]).round(2).tolist()
    return {"value": round(float(values[0]), 2), "low": low, "high": high}


def measure(options):
    experiment, tasks = Experiment(options.data, options.runs), TASKS[options.split]
    regions = REGIONS[: options.regions]
    samples = [Inputs(options.data, options.root, regions, seed) for seed in options.sample_seeds]
    truth, results, ours = experiment.truth(regions, runs=1), {}, None

    def over_samples(predictions, name):
        return np.mean([correlations(one, truth, name) for one in predictions], 0)

    for kind in options.only:
        variants = PREDICTORS[kind]

        def merit(name, variants=variants):
            return correlations(variants[name](samples[0], TASKS["choosing"]), truth, "loss")[0]

        best = max(variants, key=merit) if len(variants) > 1 else next(iter(variants))
        predicted = [variants[best](inputs, tasks) for inputs in samples]
        ours = predicted if kind == "map" else ours
        results[kind] = {"variant": best} | {name: estimate(over_samples(predicted, name)) for name in SIGNS}
        results[kind]["by_sample"] = [round(float(over_samples([one], "loss")[0]), 2) for one in predicted]
        if ours and kind != "map":
            own = over_samples([{task: one[task] for task in predicted[0]} for one in ours], "loss")
            results[kind]["lead_of_the_map"] = estimate(own - over_samples(predicted, "loss"))
    agreed = agreement(experiment.truth(REGIONS[:REPEATED_REGIONS], runs=2), tasks)
    return results | {"ceiling": {name: round(value**0.5, 2) for name, value in agreed.items()}}


def main():
    parser = yardstick_parser(__doc__, TASKS)
    parser.add_argument("--only", nargs="+", choices=PREDICTORS, default=list(PREDICTORS))
    parser.add_argument("--sample-seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--runs", type=Path, default=RUNS_FILE)
    parser.add_argument("--regions", type=int, default=MEASURED_REGIONS)
    options = parser.parse_args()
    options.root.mkdir(parents=True, exist_ok=True)
    results = measure(options)
    print(json.dumps(results, indent=1) if options.json else "\n".join(f"{k}: {v}" for k, v in results.items()))


if __name__ == "__main__":
    main()
