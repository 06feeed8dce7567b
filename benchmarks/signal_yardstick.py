"""How much of a map of real pages is signal, with SmolLM2-135M.

    python benchmarks/signal.py --root DIR [--split held_out] [--only NAME...] [--json]

Each variant is a study. Two maps are made from disjoint halves of its pages, its queries and its projections. Their
correlation r is stepped up to that of two whole studies, as 2r / (1 + r). The rank is that of the topic which an MMLU
subject is about, among the topic marginals. The store is under the root, so a run that is stopped goes on where it was.
"""

import argparse
import json
import os
from itertools import product
from pathlib import Path

import numpy as np
import yaml
from safetensors.numpy import load_file
from signal_sets import EXPECTED_TOPICS, VARIANTS, open_variant, pages_of, write_lines

from capprov.analysis.maps import Bins
from capprov.schemas.attribution import QUERY_BIN_ARRAYS

WEB_PAGES = Path(__file__).parent.parent / "studies" / "web-pages.yaml"
SUBJECT_ITEMS = 64
LEVELS = ("bins", "topic", "format")


def run_study(options, variant):
    """It has the sizes of `web-pages.yaml`. The held-out split has its benchmarks too. Its subjects are probes."""
    write_lines(options.root / f"{options.split}.jsonl", pages_of(options.data, options.split))
    study = yaml.safe_load(WEB_PAGES.read_text().replace("${CAPPROV_REFERENCE_DATA}", str(options.data)))
    mmlu = {"kind": "mmlu", "path": str(options.data / "benchmarks/mmlu"), "limit": SUBJECT_ITEMS}
    subjects = {subject: mmlu | {"subjects": subject} for subject in EXPECTED_TOPICS[options.split]}
    study["probes" if options.split == "held_out" else "benchmarks"] = subjects
    study |= {"name": variant, "corpus": {"paths": f"{options.split}.jsonl"}, "evaluation": {"enabled": False}}
    study["sample"]["wave_size"] = study["sample"]["docs_per_bin"]
    sizes = {key: study["attribution"][key] for key in ("max_tokens", "max_query_tokens", "preconditioner")}
    study["attribution"] = sizes | VARIANTS[variant]["attribution"] | {"precision": options.precision}
    study["attribution"]["projections"] = max(study["attribution"]["projections"], 2)  # one cannot be split
    study["queries"] = VARIANTS[variant]["queries"]
    pipeline = open_variant(variant, study, options.root)
    return pipeline, [built.output for built in pipeline.run("stability")]


def split_reliability(arrays, bins):
    filled = arrays["counts"].min(0) > 0
    cells, correlations = arrays["cells"][..., filled], {level: [] for level in LEVELS}  # [groups, P, 2, bins]
    for queries, projections in product((0, 1), repeat=2):
        first = cells[queries::2, projections::2, 0].mean((0, 1))
        second = cells[1 - queries :: 2, 1 - projections :: 2, 1].mean((0, 1))
        for level, found in correlations.items():
            members = np.eye(len(first)) if level == "bins" else bins[filled].members(level)[1]
            found.append(np.corrcoef(np.array([first, second]) @ members / members.sum(0))[0, 1])
    return {level: round(2 * max(np.mean(r), 0) / (1 + max(np.mean(r), 0)), 2) for level, r in correlations.items()}


def measure(options, variant):
    pipeline, outputs = run_study(options, variant)
    bins, marginals, sets = Bins.of(pipeline.study.taxonomy), pipeline.table("marginals").to_pandas(), {}
    reported = pipeline.table("map_reliability").to_pandas().set_index(["benchmark", "level"]).reliability
    for name in pipeline.study.query_sets:
        sets[name] = split_reliability(
            load_file(pipeline.output("query_bin_scores", name).file(QUERY_BIN_ARRAYS)), bins
        )
        sets[name]["reported"] = reported[name].round(2).to_dict()
        if expected := EXPECTED_TOPICS[options.split].get(name):
            topics = marginals[(marginals.benchmark == name) & (marginals.axis == "topic")].set_index("label").mean_z
            sets[name]["rank"] = int(topics.rank(ascending=False)[expected])
    ranks = [own["rank"] for own in sets.values() if "rank" in own]
    costly = [output for output in outputs if pipeline.stage(output.stage).uses_gpu(pipeline.study)]
    return {
        "reliability": {level: round(np.mean([own[level] for own in sets.values()]), 2) for level in LEVELS},
        "share_in_top_3": round(np.mean(np.array(ranks) <= 3), 2),
        "documents": pipeline.output("document_scores").facts["documents"],
        "tokens": sum(output.facts.get("tokens", 0) for output in costly),
        "seconds": round(sum(output.receipt["seconds"] for output in costly)),
        "gigabytes": round(sum(file["bytes"] for one in outputs for file in one.receipt["files"].values()) / 1e9, 1),
        "query_sets": sets,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=lambda text: Path(text).absolute(), required=True)
    data = os.environ.get("CAPPROV_REFERENCE_DATA")
    parser.add_argument("--data", type=lambda text: Path(text).absolute(), default=data, required=not data)
    parser.add_argument("--split", choices=EXPECTED_TOPICS, default="choosing")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = {variant: measure(options, variant) for variant in options.only}
    if options.json:
        print(json.dumps(results, indent=1))
        return
    for variant, result in results.items():
        print(variant, json.dumps({key: value for key, value in result.items() if key != "query_sets"}))
