"""Runs the synthetic example on other seeds, and checks its known answers on each.

    python -m benchmarks example.seeds [--seeds 11 12 13] [--root DIR] [--json]

A seed draws the corpus, the model and the unlearning runs afresh. Unlike in the demo, all four benchmarks guide.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

import capprov
from capprov.stages.example import STUDY_FILE


def measure(seed: int, root: Path) -> list[dict[str, Any]]:
    study = yaml.safe_load(STUDY_FILE.read_text())
    study["example"]["seed"] = seed
    study["unlearning"] |= {"seeds": [seed], "guides": list(study["benchmarks"])}
    path = root / f"seed{seed}.yaml"
    path.write_text(yaml.safe_dump(study, sort_keys=False))
    pipeline = capprov.open_study(path, root)
    pipeline.run(until="planted_ranks")
    pipeline.run(until="unlearning_outcomes")
    outcomes = pipeline.table("unlearning_outcomes").to_pylist()
    gammas = {(row["target"], row["condition"], row["benchmark"]): row["gamma"] for row in outcomes}
    baselines = {row["benchmark"]: row["baseline"] for row in outcomes}
    rows = []
    for planted in pipeline.table("planted_ranks").to_pylist():
        name, topic = planted["benchmark"], planted["topic"]
        own, null = gammas[topic, "random", name], gammas["all", "random", name]
        others = min(gammas[topic, "random", other] for other in baselines if other != name)
        top, random, bottom = (gammas.get((f"{name}:{topic}", arm, name)) for arm in ("top", "random", "bottom"))
        found = {"accuracy": baselines[name], "z": planted["zscore"], "best_other_z": planted["best_other_zscore"]}
        found |= {"own": own, "null": null, "worst_other": others, "top": top, "random": random, "bottom": bottom}
        selective = own < min(null, others) and top is not None and bottom is not None and top < bottom
        rows.append(
            {"seed": seed, "benchmark": name, "rank": planted["rank"]}
            | {key: value and round(value, 2) for key, value in found.items()}
            | {"passed": planted["rank"] == 1 and baselines[name] > 0.8 and selective}
        )
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--root", type=Path, help="keeps the store")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = options.root or Path(temporary)
        root.mkdir(parents=True, exist_ok=True)
        rows = [row for seed in options.seeds for row in measure(seed, root)]
    lines = (", ".join(f"{key} {value}" for key, value in row.items()) for row in rows)
    print(json.dumps(rows) if options.json else "\n".join(lines))
    return 0 if all(row["passed"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
