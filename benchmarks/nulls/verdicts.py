"""How often the report names a region in a study of pure noise, and how often it names one that is there.

    python -m benchmarks nulls.verdicts [--studies N] [--grid 24 24] [--docs 6] [--projections 4] [--json]
    python -m benchmarks nulls.verdicts --shuffle STUDY [--root DIR]
    python -m benchmarks nulls.verdicts --untrained STUDY --root DIR

A simulated study has four benchmarks. `--shuffle` deals a finished study's real scores out to its bins at random, which
keeps their tails and leaves nothing to find. `--untrained` runs a study with new random weights in its model.
"""

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.nulls.run import Alarms, rates, show_all
from benchmarks.nulls.studies import SCENARIOS, Scenario, grid, noise_evidence
from capprov import open_study
from capprov.analysis.maps import AXES, Array, Bins, standardize
from capprov.analysis.noise import BLOCKS, Blocks, Evidence, noisy_map
from capprov.analysis.support import find_support
from capprov.graph.pipeline import Pipeline
from capprov.study.attribution import ModelSettings
from capprov.unlearning.verdicts import Trial, unlearning_verdict

ITEMS = 500


def supportive(evidence: Evidence, bins: Bins) -> dict[str, Array]:
    """By level, which regions the verdict would list."""
    named, filled = find_support(evidence, bins).named, evidence.filled
    z = standardize(evidence.blocks.sums.sum(0)[filled] / evidence.blocks.counts.sum(0)[filled])
    leads = {"bin": z} | {axis: z @ bins[filled].members(axis)[1] for axis in AXES}
    return {level: named[level] & (lead > 0) for level, lead in leads.items()}


def alarms(maps: Iterable[Evidence], bins: Bins) -> Alarms:
    fired = [any(own.any() for own in supportive(evidence, bins).values()) for evidence in maps]
    yield from (("a map names a region", one) for one in fired)
    yield "a study names a region", any(fired)


def with_truth(evidence: Evidence, truth: Array) -> Evidence:
    blocks = Blocks(evidence.blocks.counts, evidence.blocks.sums + evidence.blocks.counts * truth)
    return Evidence(blocks, evidence.queries + truth, evidence.projections + truth, evidence.cells + truth)


def simulated_study(seed: int, shape: tuple[int, int], scenario: Scenario) -> Alarms:
    """What is planted is 8 standard deviations of the noise in a bin, or 3 in each of a topic's bins."""
    bins, maps = grid(*shape), noise_evidence(np.random.default_rng(seed), shape, scenario)
    yield from alarms(maps.values(), bins)
    spread = noisy_map(maps["b"], 2).values.std()
    found = supportive(with_truth(maps["b"], 8 * spread * (bins.ids == 1)), bins)
    yield "power: a planted bin", bool(found["bin"][0])
    yield "a planted bin's topic or format is named too", bool(found["topic"][0] or found["format"][0])
    found = supportive(with_truth(maps["b"], 3 * spread * (bins.topics == "topic0")), bins)
    yield "power: a planted topic", bool(found["topic"][0])


def shuffled_studies(study: str, root: str | None, seeds: Iterable[int]) -> Iterator[Alarms]:
    """Single documents have no scores by query, so that noise goes unmeasured. This can only raise the rate."""
    pipeline = open_study(study, root)
    bins, scores = Bins.of(pipeline.study.taxonomy), pipeline.table("document_scores").to_pandas().sort_values("doc_id")
    each = [np.stack(own.projection_scores) for _, own in scores.groupby("benchmark")]
    places = scores.drop_duplicates("doc_id")
    cells = places["rank"].to_numpy() % BLOCKS, places.bin_id.to_numpy() - 1

    def evidence(values: Array) -> Evidence:
        counts, sums = np.zeros((BLOCKS, len(bins))), np.zeros((BLOCKS, len(bins), values.shape[1]))
        np.add.at(counts, cells, 1)
        np.add.at(sums, cells, values)
        projections = sums.sum(0).T / counts.sum(0).clip(1)
        return Evidence(Blocks(counts, sums.mean(2)), projections.mean(0, keepdims=True), projections)

    for seed in seeds:
        order = np.random.default_rng(seed).permutation(len(places))
        yield alarms((evidence(values[order]) for values in each), bins)


def untrained_studies(study: str, root: str, seeds: Iterable[int]) -> Iterator[Alarms]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    trained = open_study(study, root)
    name = trained.study.model_names["documents"]
    for seed in seeds:
        if not (folder := Path(root, f"untrained-{seed}").absolute()).exists():
            torch.manual_seed(seed)
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).save_pretrained(folder)
            AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        settings = trained.study.model_copy(update={"name": folder.name, "model": ModelSettings(documents=str(folder))})
        (pipeline := Pipeline(settings, trained.store, trained.known_stages)).run("report")
        yield [
            ("a map has a bin that is clear of the noise", any(pipeline.table("bin_intervals")["named"].to_pylist())),
            ("a study names a region", any(pipeline.table("verdicts")["regions"].to_pylist())),
        ]


def unlearning_study(seed: int, topics: int) -> Alarms:
    """Any topic costs 2 ± 2 points of an accuracy of 60%, with a long tail. The named one costs that or 20 more."""
    rng = np.random.default_rng(seed)
    losses = rng.gamma(2, 1, topics + 1) + rng.normal(0, 2**0.5, topics + 1)
    checks = [{"run": at, "forget_perplexity": level} for at in range(topics + 1) for level in (10, 100)]
    for extra in (0, 20):
        outcomes = [
            {"run": at, "experiment": "single_topic" if at < topics else "null_control", "target": f"t{at}"}
            | {"topics": [f"t{at}"], "seed": 0, "baseline": 0.6, "unlearned": 0.6 - (lost + extra * (at == 0)) / 100}
            for at, lost in enumerate(losses)
        ]
        verdict = unlearning_verdict(Trial(outcomes, [], checks, ITEMS, True), [("t0", None)])["verdict"]
        yield "power: confirmed" if extra else "confirmed with no extra loss", verdict == "confirmed"
        if extra:
            yield "not confirmed with a loss of 20 points", verdict == "not_confirmed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=100)
    parser.add_argument("--first-study", type=int, default=0, help="the seed of the first study")
    parser.add_argument("--grid", type=int, nargs=2, default=[24, 24], metavar=("TOPICS", "FORMATS"))
    parser.add_argument("--docs", type=int, default=6, help="in each bin, except under `heavy`")
    parser.add_argument("--projections", type=int, default=4)
    parser.add_argument("--scenarios", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS))
    parser.add_argument("--shuffle", metavar="STUDY")
    parser.add_argument("--untrained", metavar="STUDY")
    parser.add_argument("--root")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_study, options.first_study + options.studies)
    if options.shuffle:
        found = {"real scores": {"shuffled": rates(shuffled_studies(options.shuffle, options.root, seeds))}}
    elif options.untrained:
        found = {"real pages": {"untrained": rates(untrained_studies(options.untrained, options.root, seeds))}}
    else:
        design, shape = {"docs": options.docs, "projections": options.projections}, tuple(options.grid)
        maps = {
            name: rates(simulated_study(seed, shape, replace(SCENARIOS[name], **design)) for seed in seeds)
            for name in options.scenarios
        }
        tested = {f"{n} topics": rates(unlearning_study(seed, n) for seed in range(2000)) for n in (2, 4, 24)}
        found = {"maps": maps, "unlearning, 2,000 studies": tested}
    show_all(found, options.json)


if __name__ == "__main__":
    main()
