"""How much of a map of real pages is signal, with SmolLM2-135M.

    python -m benchmarks repeats --root DIR [--split held_out] [--only NAME...] [--also VARIANT...] [--json]

Each variant is a study. Two maps are made from disjoint halves of its pages, its queries and its projections. Their
correlation r is stepped up to that of two whole studies, as 2r / (1 + r). For pooled bins, each half is pooled alone
and r is not stepped up. The store is under the root, so a run that is stopped goes on where it was.
"""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import yaml

from benchmarks.pages import SUBJECTS, VARIANTS, open_variant, pages_of, write_lines, yardstick_parser
from benchmarks.repeats.exact import agreement_with_autograd
from capprov.analysis.noise import noisy_map
from capprov.analysis.pooling import BinNoise, pool
from capprov.stages.analysis.matrices import MapEvidence

WEB_PAGES = Path(__file__).parents[2] / "studies" / "web-pages.yaml"
SUBJECT_ITEMS = 64
LEVELS = ("bins", "pooled_bins", "topic", "format")


def run_study(options, variant):
    """It has the sizes of `web-pages.yaml`. The held-out split has its benchmarks too, and the subjects as probes."""
    write_lines(options.root / f"{options.split}.jsonl", pages_of(options.data, options.split))
    study = yaml.safe_load(WEB_PAGES.read_text().replace("${CAPPROV_REFERENCE_DATA}", str(options.data)))
    mmlu = {"kind": "mmlu", "path": str(options.data / "benchmarks/mmlu"), "limit": SUBJECT_ITEMS}
    subjects = {subject: mmlu | {"subjects": subject} for subject in SUBJECTS[options.split]}
    study["probes" if options.split == "held_out" else "benchmarks"] = subjects
    study |= {"name": variant, "corpus": {"paths": f"{options.split}.jsonl"}, "evaluation": {"enabled": False}}
    study["model"]["queries"] = f"{study['model']['documents']}-Instruct"
    if "method" in VARIANTS[variant]["attribution"]:  # what the same compute buys with no exact scores
        study["sample"]["docs_per_bin"], study["attribution"]["preconditioner"] = 16, {"docs": 500}
    study["sample"]["wave_size"] = study["sample"]["docs_per_bin"]
    study["attribution"] |= VARIANTS[variant]["attribution"] | {"precision": options.precision}
    if study["attribution"].get("projections") == 1:  # one cannot be split
        study["attribution"]["projections"] = 2
    study["queries"] = VARIANTS[variant]["queries"] | {"compare_variants": options.also}
    pipeline = open_variant(study, options.root)
    ends = ["stability", *(["exact_scores"] if options.split == "held_out" else [])]
    built = [one for end in ends if end in pipeline.stages for one in pipeline.run(end)]
    return pipeline, list({one.output.fingerprint: one.output for one in built}.values())


def split_reliability(evidence, bins):
    halves = np.array([evidence.blocks.counts[half::2].sum(0) for half in (0, 1)])
    both, noise = halves.min(0) > 0, BinNoise.of(noisy_map(evidence), bins[evidence.filled])
    spreads = {name: 2 * getattr(noise, name)[both[evidence.filled]] for name in ("documents", "unmoderated")}
    noise, bins = replace(noise, shared=2 * noise.shared, **spreads), bins[both]
    cells, correlations = evidence.cells[..., both].astype(float), {level: [] for level in LEVELS}
    for queries, projections in product((0, 1), repeat=2):  # cells are [query groups, projections, halves, bins]
        first = cells[queries::2, projections::2, 0].mean((0, 1))
        second = cells[1 - queries :: 2, 1 - projections :: 2, 1].mean((0, 1))
        maps = {"bins": np.array([first, second])}
        maps["pooled_bins"] = [pool(half, noise, bins)["score"] for half in (first, second)]
        for axis in ("topic", "format"):
            maps[axis] = maps["bins"] @ (members := bins.members(axis)[1]) / members.sum(0)
        for level, pair in maps.items():
            correlations[level].append(np.corrcoef(pair)[0, 1])
    r = {level: max(np.mean(found), 0) for level, found in correlations.items()}
    return {level: round(one if level == "pooled_bins" else 2 * one / (1 + one), 2) for level, one in r.items()}


def summarise(sets, names):
    """Of query sets that are asked in one way."""
    return {"reliability": {level: round(np.mean([sets[name][level] for name in names]), 2) for level in LEVELS}}


def measure(options, variant):
    pipeline, outputs = run_study(options, variant)
    evidence, subjects = MapEvidence(pipeline), SUBJECTS[options.split]
    reported = pipeline.table("map_reliability").to_pandas().set_index(["benchmark", "level"]).reliability
    sets = {
        name: split_reliability(own, evidence.bins) | {"reported": reported[name].round(2).to_dict()}
        for name, own in evidence.each("Splitting")
    }
    result = summarise(sets, subjects)
    for also in options.also:
        if repeats := [f"{name}.{also}" for name in subjects if f"{name}.{also}" in sets]:
            result[also] = summarise(sets, repeats)
    if "template" in options.also:
        means = pipeline.table("bin_matrices").to_pandas().pivot(index="bin_id", columns="benchmark", values="zscore")
        result["template_share"] = round(np.mean([means[n].corr(means[f"{n}.template"]) ** 2 for n in subjects]), 2)
    if any(output.stage == "exact_scores" for output in outputs):
        result["top_documents"] = agreement_with_autograd(pipeline, options.root)
    # Probes are no part of the study's own cost.
    probes = pipeline.study.query_sets.keys() - pipeline.study.benchmarks.keys()
    outputs = [output for output in outputs if output.key not in probes]
    costly = [output for output in outputs if pipeline.stage(output.stage).uses_gpu(pipeline.study)]
    return result | {
        "documents": pipeline.output("document_scores").facts["documents"],
        "tokens": sum(output.facts.get("tokens", 0) for output in costly),
        "seconds": round(sum(output.receipt["seconds"] for output in costly)),
        "gigabytes": round(sum(file["bytes"] for one in outputs for file in one.receipt["files"].values()) / 1e9, 1),
        "query_sets": sets,
    }


def main():
    parser = yardstick_parser(__doc__, SUBJECTS)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--also", nargs="+", default=[], help="values of queries.compare_variants, from the bin sums")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    options = parser.parse_args()
    results = {variant: measure(options, variant) for variant in options.only}
    if options.json:
        print(json.dumps(results, indent=1))
        return
    for variant, result in results.items():
        print(variant, json.dumps({key: value for key, value in result.items() if key != "query_sets"}))


if __name__ == "__main__":
    main()
