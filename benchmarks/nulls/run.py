"""How often each test of the report fires on simulated null studies, and on a clear alternative.

    python -m benchmarks nulls [--studies N] [--projections 4 2] [--grid 12 10] [--scenarios NAME ...] [--json]

Each test runs at 5%. A family of q values fires when it makes any discovery. Rows that start
with `unused` are tests that the report does not act on, and rows that start with `power` should be high.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from benchmarks.nulls.studies import (
    DESIGN,
    SCENARIOS,
    SIGNAL,
    Scenario,
    field,
    grid,
    is_right,
    noise_evidence,
    paired_outcomes,
    scenario_of,
    subtask_outcomes,
    unrelated_maps,
)
from capprov.analysis import contrasts
from capprov.analysis.intervals import intervals
from capprov.analysis.lexical import Document, LexicalSample
from capprov.analysis.maps import AXES, Array, Bins, pearson
from capprov.analysis.noise import Evidence, NoisyMap, combine, noisy_map
from capprov.analysis.patterns import correctness_tables, design_tables
from capprov.analysis.pooling import BinNoise, pool
from capprov.analysis.reliability import is_top, noise_p_value, top_count
from capprov.report.confounds import confounding_r
from capprov.schemas import Row, grouped
from capprov.unlearning.inference import agreement, paired_tests, pooled_subtasks

DRAWS, LEVEL = 200, 0.05
Alarms = Iterator[tuple[str, bool]]


def fires(rows: Iterable[Row], column: str) -> bool:
    return any(row.get(column) is not None and row[column] < LEVEL for row in rows)


def excludes_zero(row: Row, prefix: str = "") -> bool:
    return row.get(f"{prefix}low") is not None and row[f"{prefix}low"] * row[f"{prefix}high"] > 0


def with_truth(noise: Mapping[str, NoisyMap], truths: Iterable[Array]) -> dict[str, NoisyMap]:
    """z of each map. Adding a constant to a bin's scores changes no draw, so one bootstrap serves every truth."""
    pairs = zip(noise.items(), truths, strict=False)
    return {name: replace(own, values=own.values + truth).standardized() for (name, own), truth in pairs}


def one_map(noisy: NoisyMap, bins: Bins, lengths: Array) -> Alarms:
    z = noisy.standardized()
    yield "bins against zero", intervals(noisy).q_value.min() < LEVEL
    yield "bins against the average", intervals(z).q_value.min() < LEVEL
    yield "F test of a map", noise_p_value(z) < LEVEL
    marginals = [z.averaged(bins.members(axis)[1]) for axis in AXES]
    for marginal in marginals:
        yield "marginals", intervals(marginal).q_value.min() < LEVEL
        yield "F test of a marginal", noise_p_value(marginal.standardized()) < LEVEL
    loadings = contrasts.register_rows("x", z.values, z, bins, draws=2)
    yield "register loading", any(excludes_zero(row, "noise_") for row in loadings)
    r = abs(pearson(z.values, lengths))
    yield "length confound", r > confounding_r(len(bins), [marginal.values.tolist() for marginal in marginals])


def pooled_misses(noisy: NoisyMap, truths: Mapping[str, Array], bins: Bins) -> Alarms:
    """Whether each bin's pooled interval misses its true mean."""
    noise = BinNoise.of(noisy, bins)
    for kind, truth in truths.items():
        found = pool(noisy.values + truth, noise, bins)
        for missed in (truth < found["low"]) | (truth > found["high"]):
            yield f"pooled interval of a bin ({kind})", missed


def delta_tests(z: Mapping[str, NoisyMap], bins: Bins) -> Alarms:
    found = contrasts.delta_noise(z, bins)
    for level in ("grid", *AXES):
        where = "grid" if level == "grid" else "marginals"
        yield f"Delta's p, {where}", fires([found.get(("a", level), {})], "p_value")
        yield f"Delta's q, {where}", fires((found.get((name, level), {}) for name in z), "q_value")


def papers_delta(z: Mapping[str, NoisyMap], bins: Bins) -> Alarms:
    for row in contrasts.deltas({name: own.values for name, own in z.items()}, bins, 99):
        if row["benchmark"] == "a":
            where = "grid" if row["level"] == "grid" else "marginals"
            yield f"Delta's permutation, {where}", row["permutation_p"] <= LEVEL


def differences(z: Mapping[str, NoisyMap], bins: Bins) -> Alarms:
    gaps = [{"family": key[:2], **row} for key, row in contrasts.gap_noise(z, bins).items()]
    for family in grouped(gaps, "family").values():
        yield "gaps", fires(family, "q_value")
    tables = design_tables(DESIGN, z, bins)
    for family in grouped(tables["design_differences"], "contrast").values():
        yield "design differences", fires(family, "q_value")
    for row in tables["design_contrasts"]:
        yield "verdict on a difference", row["verdict"] != "mostly_noise"


def peak_differences(noise: Mapping[str, NoisyMap], bins: Bins) -> Alarms:
    """Identical true maps with one high bin, which noise flattens most in the z of `a`."""
    z = with_truth({name: noise[name] for name in "ac"}, [2 * SIGNAL * np.sqrt(len(bins)) * (bins.ids == 1)] * 2)
    tables = design_tables({name: DESIGN[name] for name in z}, z, bins)
    yield "design differences (one peak)", fires(tables["design_differences"], "q_value")
    plain = combine([(1, z["a"]), (-1, z["c"])])
    yield "unused: differences of plain z (one peak)", intervals(plain).q_value.min() < LEVEL


def correctness(evidence: Evidence, right: Array, wrong: Array, bins: Bins) -> Row:
    correct = is_right(len(evidence.queries))
    queries = evidence.queries + np.where(correct[:, None], right, wrong)
    return correctness_tables("x", queries, correct.tolist(), bins, DRAWS)["correctness_tests"][0]


def named(template: str, alarms: Alarms) -> Alarms:
    return ((template.format(name), fired) for name, fired in alarms)


def lexical_sample(bins: Bins) -> LexicalSample:
    """Text whose use of `I` depends on the format, and not on any map."""
    rng = np.random.default_rng(0)
    counts = 20 + 4 * (bins.members("format")[1] @ rng.normal(size=len(set(bins.formats))))
    texts = ("I " * own + "stone " * (60 - own) for own in rng.binomial(60, np.clip(counts / 60, 0, 1)))
    return LexicalSample(map(Document, bins.ids, texts), bins, np.ones(len(bins)))


def map_study(seed: int, shape: tuple[int, int], scenario: Scenario, text: LexicalSample | None = None) -> Alarms:
    rng, bins = np.random.default_rng(seed), grid(*shape)
    evidence = noise_evidence(rng, shape, scenario)
    noise = {name: noisy_map(own, DRAWS, seed, name) for name, own in evidence.items()}
    common, *own = SIGNAL * unrelated_maps(rng, shape, 5)
    lengths = 3 * np.tile(rng.normal(size=shape[1]), shape[0]) + field(rng, shape, 0.5)  # mostly a matter of format
    for name in noise:
        yield from one_map(noise[name], bins, lengths)
        if name == "b":
            yield from pooled_misses(noise[name], {"zero": 0 * common, "signal": common / 2}, bins)
        if text:
            profile = text.profile(is_top(noise[name].values, top_count(20, len(bins))))
            yield "unused: lexical interval", any(excludes_zero(r) for r in profile if r["feature"] == "first_person")
    truths = {"zero": [0 * common] * 4, "identical": [common] * 4, "equal r": [0.8 * common + 0.6 * one for one in own]}
    for kind, truth in truths.items():
        z = with_truth(noise, truth)
        yield from named(f"{{}} ({kind})", delta_tests(z, bins))
        if kind != "equal r":
            yield from named(f"{{}} ({kind})", differences(z, bins))
            yield from named(f"unused: {{}} ({kind})", papers_delta(z, bins))
            test = correctness(evidence["b"], truth[0], truth[0], bins)
            yield f"correctness ({kind})", fires([test], "p_value")
            yield f"unused: correctness by shuffling ({kind})", fires([test], "permutation_p")
    yield from peak_differences(noise, bins)
    yield from named("power: {}", alternatives(noise, evidence["b"], common, own[0], bins))


def alternatives(noise: Mapping[str, NoisyMap], evidence: Evidence, common: Array, odd: Array, bins: Bins) -> Alarms:
    """The true map of `a`, or of the wrong answers, is unrelated to the others, which are identical."""
    z = with_truth(noise, [odd, common, common, common])
    yield from delta_tests(z, bins)
    gaps = contrasts.gap_noise(z, bins)
    for axis in AXES:
        yield "gaps", fires((row for key, row in gaps.items() if key[:2] == ("a", axis)), "q_value")
    pair = design_tables({name: DESIGN[name] for name in "ac"}, z, bins)
    yield "design differences", fires(pair["design_differences"], "q_value")
    yield "correctness", fires([correctness(evidence, common, odd, bins)], "p_value")
    yield "bins against the average", intervals(z["b"]).q_value.min() < LEVEL
    yield "marginals", intervals(z["b"].averaged(bins.members("topic")[1])).q_value.min() < LEVEL
    yield "F test of a map", noise_p_value(z["b"]) < LEVEL


def unlearning_study(seed: int, shared: float, seeds: int) -> Alarms:
    """`shared` is the size of the effects that runs or subtasks have in common, against a run's own noise."""
    rng = np.random.default_rng(seed)
    for experiment in ("within_topic", "within_group", "global_top"):
        tests = paired_tests(paired_outcomes(rng, experiment, shared, seeds, 0))
        yield f"paired test, {experiment}", fires(tests, "q_value")
        yield f"unused: Wilcoxon, {experiment}", fires(tests, "wilcoxon_q")
        yield f"unused: t over targets, {experiment}", fires(tests, "t_q")
        yield "unused: interval of the median", excludes_zero(tests[0])
        yield "interval of the mean", excludes_zero(tests[0], "mean_")
        tests = paired_tests(paired_outcomes(rng, experiment, shared, seeds, 6))
        yield f"power: paired test, {experiment}", fires(tests[:1], "q_value")
    pooled = pooled_subtasks(subtask_outcomes(rng, shared, seeds, 0))
    yield "pooled test", fires(pooled, "q_value")
    for row in pooled:
        yield "pooled interval", excludes_zero(row, "noise_")
        yield "unused: sign test", fires([row], "sign_p")
        yield "unused: interval over replicates", excludes_zero(row)
    yield "power: pooled test", fires(pooled_subtasks(subtask_outcomes(rng, shared, seeds, 6))[:1], "q_value")
    support = rng.normal(size=6)
    for label, slope in (("Spearman", 0), ("power: Spearman", 6)):
        damage = slope * support + shared * rng.normal(size=6) + rng.normal(size=(seeds, 6)).mean(0) + rng.normal()
        yield label, fires([agreement(*(dict(zip("abcdef", v, strict=True)) for v in (support, damage)))], "p_value")


def rates(studies: Iterable[Alarms]) -> dict[str, float]:
    fired = defaultdict(list)
    for study in studies:
        for name, alarm in study:
            fired[name].append(alarm)
    return {name: round(float(np.mean(alarms)), 4) for name, alarms in fired.items()}


def show(title: str, columns: Mapping[str, Mapping[str, float]]) -> None:
    print(f"\n{title:56}", *(f"{name:>12}" for name in columns))
    for test in sorted(next(iter(columns.values())), key=lambda name: (name.startswith("power"), ":" in name)):
        print(f"{test:56}", *(f"{found[test]:12.1%}" for found in columns.values()), flush=True)


def show_all(found, as_json):
    if as_json:
        print(json.dumps(found))
        return
    for title, columns in found.items():
        show(title, columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--projections", type=int, nargs="*", default=[4, 2], help="none skips the maps")
    parser.add_argument("--seeds", type=int, nargs="*", default=[3, 5], help="of unlearning; none skips it")
    parser.add_argument("--grid", type=int, nargs=2, default=[12, 10], metavar=("TOPICS", "FORMATS"))
    parser.add_argument("--scenarios", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS))
    parser.add_argument("--first-study", type=int, default=0, help="the seed of the first study")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    shape, studies = tuple(arguments.grid), range(arguments.first_study, arguments.first_study + arguments.studies)
    text, found = lexical_sample(grid(*shape)), {}
    for count in arguments.projections:
        found[f"{count} projections"] = {
            name: rates(map_study(study, shape, scenario_of(name, count), text) for study in studies)
            for name in arguments.scenarios
        }
    for seeds in arguments.seeds:
        found[f"unlearning with {seeds} seeds"] = {
            name: rates(unlearning_study(study, shared, seeds) for study in studies)
            for name, shared in (("independent", 0), ("shared", 1))
        }
    show_all(found, arguments.json)


if __name__ == "__main__":
    main()
