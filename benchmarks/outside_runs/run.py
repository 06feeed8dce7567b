"""Checks the forecast against Olmix's 127 training runs on mixtures of 24 topics, beside regressions on those runs.

    python -m benchmarks outside_runs --root DIR [--split held_out] [--json]

A figure is the Spearman correlation of predicted and measured losses over the runs that were not learnt from, as a
mean over tasks and over 20 draws of the runs. Its 95% interval resamples the tasks. In alphabetical order, the tasks
belong in turn to the split for choosing and to the held-out one. The study is kept under the root.
"""

import json
import re
import time
from collections import Counter

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.pages import all_pages, open_variant, yardstick_parser
from capprov.files.records import read_records

SPLITS = {"choosing": slice(0, None, 2), "held_out": slice(1, None, 2)}
RUN_COUNTS, DRAWS = (16, 32, 64), 20
PENALTIES = np.geomspace(1e-3, 1e2, 11)


def ridge(shares, losses, learnt):
    """On the roots of the shares, with each task's penalty chosen by leaving out one run at a time.

    Gives the predictions [runs, tasks] of all runs, and those of the learnt ones when left out.
    """
    roots, centre, fits = np.sqrt(shares), losses[learnt].mean(0), []
    for penalty in PENALTIES:
        kernel = roots @ roots[learnt].T / penalty + 1e4
        precision = np.linalg.inv(kernel[learnt] + np.eye(len(learnt)))
        solved = precision @ (losses[learnt] - centre)
        fits.append((centre + kernel @ solved, losses[learnt] - solved / precision.diagonal()[:, None]))
    predicted, left_out = map(np.array, zip(*fits, strict=True))
    best, tasks = ((left_out - losses[learnt]) ** 2).sum(1).argmin(0), np.arange(losses.shape[1])
    return predicted[best, :, tasks].T, left_out[best, :, tasks].T


def plain_word_model(data, shares, files):
    """The simplest rival: the mean loss of a task's words under the mixture of the topics' smoothed frequencies."""

    def words(text):
        return re.findall(r"[^\W\d_]+", text.lower())

    counts, losses = {topic: Counter() for topic in shares}, []
    for page in all_pages(data):
        counts[page["topic"]].update(words(page["text"]))
    sizes = np.array([[own.total()] for own in counts.values()])
    for file in files:
        asked = Counter(word for _, row in read_records(file) for word in words(row["prompt"] + row["completion"]))
        frequencies = np.array([[own[word] for word in asked] for own in counts.values()]) / sizes.clip(1)
        mean = frequencies[sizes[:, 0] > 0].mean(0)
        smoothed = 0.9 * np.where(sizes > 0, frequencies, mean) + 0.1 * mean + 1e-7
        losses.append(-np.log(shares.to_numpy() @ smoothed) @ list(asked.values()))
    return np.array(losses).T


def by_task(predicted, losses):
    return stats.pearsonr(stats.rankdata(predicted, axis=0), stats.rankdata(losses, axis=0), axis=0).statistic


def estimate(values):
    means = np.random.default_rng(0).choice(values, (2000, len(values))).mean(1)
    low, high = np.percentile(means, [2.5, 97.5])
    return {"value": round(float(np.mean(values)), 3), "low": round(low, 3), "high": round(high, 3)}


def measure(options):
    swarm = options.data / "olmix_swarm"
    files = sorted((swarm / "tasks").glob("*.jsonl"))[SPLITS[options.split]]
    tasks = [file.stem for file in files]
    shares = pd.read_csv(swarm / "ratios.csv", index_col="run")
    losses = pd.read_csv(swarm / "metrics.csv", index_col="run").loc[shares.index, tasks]
    study = {
        "name": options.split,
        "corpus": {"paths": str(options.data / "corpus/web_pages/*.jsonl.gz")},
        "benchmarks": {file.stem: {"kind": "jsonl", "path": str(file)} for file in files},
    }
    options.root.mkdir(parents=True, exist_ok=True)
    pipeline, start = open_variant(study, options.root), time.perf_counter()

    def forecast(learnt):
        made = pipeline.forecast(swarm / "ratios.csv", losses.iloc[learnt].reset_index() if len(learnt) else None)
        table = made.losses.to_pandas().pivot(index="run", columns="benchmark", values="loss")
        return table.loc[shares.index, tasks].to_numpy(), made.fits

    truth, everything = losses.to_numpy(), np.arange(len(losses))
    found = {("forecast", 0): by_task(forecast([])[0], truth)}
    seconds, rng = time.perf_counter() - start, np.random.default_rng(0)
    found["plain word model", 0] = by_task(plain_word_model(options.data, shares, files), truth)
    for count in RUN_COUNTS:
        figures = []
        for learnt, rest in (np.split(rng.permutation(everything), [count]) for _ in range(DRAWS)):
            predictions = forecast(learnt)[0], ridge(shares.to_numpy(), truth, learnt)[0]
            figures.append([by_task(predicted[rest], truth[rest]) for predicted in predictions])
        found["forecast", count], found["regression", count] = np.mean(figures, 0)
    found["forecast", 126] = forecast(everything)[1]["spearman"].to_numpy()
    found["regression", 126] = by_task(ridge(shares.to_numpy(), truth, everything)[1], truth)
    figures = {f"{name} with {count} runs": estimate(values) for (name, count), values in found.items()}
    for name, count in (("plain word model", 0), ("regression", 126)):
        figures[f"lead with 0 over {name} with {count}"] = estimate(found["forecast", 0] - found[name, count])
    unfitted = dict(zip(tasks, found["forecast", 0].round(2).tolist(), strict=True))
    return {"split": options.split, "first_forecast_seconds": round(seconds, 1), "spearman": figures, "tasks": unfitted}


def main():
    parser = yardstick_parser(__doc__, SPLITS)
    options = parser.parse_args()
    result = measure(options)
    if options.json:
        print(json.dumps(result, indent=1))
        return
    for name, figure in result["spearman"].items():
        print("{:44}{value:6.3f} [{low:.2f}, {high:.2f}]".format(name, **figure))


if __name__ == "__main__":
    main()
