"""Checks the map against the truth: the bin-level linear datamodeling score (LDS) on the synthetic example.

    python -m benchmarks example.retraining [--topics 4] [--subsets 24] [--root DIR] [--json]

The example's model is trained again from the same first weights on random halves of the bins. The map predicts that a
benchmark's loss rises by the sum of the mean scores of the bins left out. LDS is the Spearman correlation, over the
halves, of that prediction and the measured loss. Whether a half holds the planted bin decides most of it, so `rest` is
the LDS among halves that agree on that. 1 and 4 projections are means over disjoint groups of the 16.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from scipy import stats

import capprov
from capprov.evaluation.evaluator import evaluate
from capprov.example.corpus import generate
from capprov.example.training import new_model, train
from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.messages import progress
from capprov.models.loading import load_tokenizer
from capprov.stages.evaluation.items import Benchmarks
from capprov.stages.example import STUDY_FILE
from capprov.stages.models import ModelPins, pinned_model

PROJECTIONS = (1, 4, 16)
RESAMPLES = 1000


def scored_example(options: argparse.Namespace, root: Path, preconditioned: bool) -> Pipeline:
    study = yaml.safe_load(STUDY_FILE.read_text()) | {"unlearning": None}
    study["example"] = {"seed": options.seed, "topics": options.topics}
    study["attribution"] = {"method": "trackstar", "projections": max(PROJECTIONS), "preconditioner": {"docs": 1000}}
    study |= {"sample": {"docs_per_bin": 4}, "queries": {"objective": "answer"}}
    if not preconditioned:
        study["attribution"]["preconditioner"] = None
    path = root / "lds.yaml"
    path.write_text(yaml.safe_dump(study, sort_keys=False))
    pipeline = capprov.open_study(path, root / "store")
    pipeline.run(until="document_scores")
    return pipeline


def retrained_losses(pipeline: Pipeline, bins: list[tuple[str, str]], kept: np.ndarray) -> dict[str, np.ndarray]:
    """Each benchmark's mean gold loss after training on each row of `kept` [subsets, bins]."""
    example = pipeline.study.example
    assert example is not None
    documents, _ = generate(example.seed, example.topics)
    tokenizer = load_tokenizer(pinned_model(Reader(pipeline, ModelPins), "documents"))
    tokens = tokenizer([document.text for document in documents])["input_ids"]
    losses: dict[str, list[float]] = {name: [] for name in pipeline.study.benchmarks}
    with progress("Retraining", len(kept), "models") as advance:
        for row in kept:
            chosen = {cell for cell, keep in zip(bins, row, strict=True) if keep}
            sequences = [
                ids
                for document, ids in zip(documents, tokens, strict=True)
                if (document.topic, document.format) in chosen
                for _ in range(document.copies)
            ]
            model = new_model(len(tokenizer), example.seed)
            train(model, sequences, example.epochs, example.seed)
            for name, values in losses.items():
                outcomes = evaluate(Benchmarks(pipeline)[name], model, tokenizer).outcomes
                values.append(-float(np.mean([outcome.gold_log_likelihood or 0 for outcome in outcomes])))
            advance(1)
    return {name: np.array(values) for name, values in losses.items()}


def bin_scores(pipeline: Pipeline, benchmark: str, bins: list[tuple[str, str]]) -> np.ndarray:
    """[bins, projections]"""
    scores = pipeline.table("document_scores").to_pandas().query("benchmark == @benchmark")
    means = {cell: np.stack(rows["projection_scores"]).mean(0) for cell, rows in scores.groupby(["topic", "format"])}
    return np.stack([means[cell] for cell in bins])


def lds(predicted: np.ndarray, measured: np.ndarray) -> float:
    """The mean over the columns of `predicted` [subsets, maps]."""
    ranks = stats.rankdata(np.column_stack([measured, predicted]), axis=0)
    return float(np.corrcoef(ranks, rowvar=False)[0, 1:].mean())


def summarise(predicted: dict[str, np.ndarray], losses: dict[str, np.ndarray], planted: dict[str, np.ndarray]) -> Any:
    def overall(rows: np.ndarray) -> float:
        return float(np.mean([lds(predicted[name][rows], losses[name][rows]) for name in losses]))

    subsets = len(next(iter(losses.values())))
    draws = np.random.default_rng(0).integers(subsets, size=(RESAMPLES, subsets))
    sides = [(name, planted[name] == side) for name in losses for side in (True, False)]
    rest = [lds(predicted[name][rows], losses[name][rows]) for name, rows in sides if rows.sum() > 2]
    return {
        "lds": round(overall(np.arange(subsets)), 2),
        "interval": np.nanpercentile([overall(rows) for rows in draws], [2.5, 97.5]).round(2).tolist(),
        "rest": round(float(np.mean(rest)), 2),
        "by_benchmark": {name: round(lds(predicted[name], losses[name]), 2) for name in losses},
    }


def measure(options: argparse.Namespace, root: Path) -> dict[str, Any]:
    runs = {preconditioned: scored_example(options, root, preconditioned) for preconditioned in (True, False)}
    cells = runs[True].table("document_scores", ["topic", "format"]).to_pylist()
    bins = sorted({(cell["topic"], cell["format"]) for cell in cells})
    rng = np.random.default_rng(options.seed)
    kept = np.stack([rng.permutation(len(bins)) < len(bins) // 2 for _ in range(options.subsets)])
    losses = retrained_losses(runs[True], bins, kept)
    planted = {
        row["benchmark"]: kept[:, bins.index((row["topic"], row["format"]))]
        for row in runs[True].table("planted_bins").to_pylist()
    }
    rows = []
    for preconditioned, run in runs.items():
        scores = {name: bin_scores(run, name, bins) for name in losses}
        for count in PROJECTIONS:
            predicted = {name: ~kept @ own.reshape(len(bins), -1, count).mean(2) for name, own in scores.items()}
            rows.append(
                {"preconditioner": preconditioned, "projections": count} | summarise(predicted, losses, planted)
            )
    knowing = np.mean([lds(~planted[name][:, None], losses[name]) for name in losses])
    return {"bins": len(bins), "subsets": options.subsets, "planted_bin_alone": round(float(knowing), 2), "maps": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--topics", type=int, default=4, help="24 is the whole example")
    parser.add_argument("--subsets", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--root", type=Path, help="keeps the scores for another run")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = options.root or Path(temporary)
        root.mkdir(parents=True, exist_ok=True)
        result = measure(options, root)
    if options.json:
        print(json.dumps(result))
        return
    print(f"{result['bins']} bins, {result['subsets']} halves. The planted bin alone: {result['planted_bin_alone']}")
    for row in result["maps"]:
        print(", ".join(f"{key}: {value}" for key, value in row.items()))


if __name__ == "__main__":
    main()
