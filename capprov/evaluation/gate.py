"""How well the model does a benchmark, and whether it can do it at all."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from statistics import NormalDist, fmean, stdev
from typing import get_args

from capprov.evaluation.items import LOSS, Item, Outcome, Protocol
from capprov.study.benchmarks import Tier

_Z = NormalDist().inv_cdf(0.975)
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)")


def last_number(text: str) -> str | None:
    """The last number in a text, without its thousands commas."""
    numbers = _NUMBER.findall(re.sub(r"(?<=\d),(?=\d)", "", text))
    return numbers[-1] if numbers else None


def solves(solution: str, answer: str) -> bool:
    found, gold = last_number(solution), last_number(answer)
    return found is not None and gold is not None and Decimal(found) == Decimal(gold)


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def sample_metrics(samples: Sequence[str], answer: str) -> dict[str, float]:
    right = sum(solves(sample, answer) for sample in samples)
    return {f"pass@{k}": pass_at_k(len(samples), right, k) for k in range(1, len(samples) + 1)}


def item_weights(subsets: Sequence[str], macro: bool) -> list[float]:
    """Each item's share of the accuracy. With `macro`, all subsets have the same share."""
    sizes = Counter(subsets)
    return [1 / (len(sizes) * sizes[subset]) if macro else 1 / len(subsets) for subset in subsets]


def average(values: Sequence[float], subsets: Sequence[str], macro: bool) -> float:
    """The mean of the values, or with `macro` the mean of the subsets' means."""
    if not macro:
        return fmean(values)
    groups: dict[str, list[float]] = {}
    for value, subset in zip(values, subsets, strict=True):
        groups.setdefault(subset, []).append(value)
    return fmean(map(fmean, groups.values()))


def wilson_interval(accuracy: float, weights: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of an accuracy. Unequal weights count as fewer items (Kish's effective sample size)."""
    n = 1 / math.fsum(weight**2 for weight in weights)
    centre = accuracy + _Z**2 / (2 * n)
    spread = _Z * math.sqrt(accuracy * (1 - accuracy) / n + _Z**2 / (4 * n**2))
    scale = 1 + _Z**2 / n
    return (centre - spread) / scale if accuracy > 0 else 0.0, (centre + spread) / scale if accuracy < 1 else 1.0


def mean_interval(values: Sequence[float]) -> tuple[float, float | None, float | None]:
    """The mean, and Student's 95% interval."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return values[0], None, None
    mean, margin = fmean(values), float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return mean, mean - margin, mean + margin


def chance_level(items: Sequence[Item], macro: bool) -> float:
    """The accuracy of guessing uniformly among each item's choices, or of giving the commonest free answer."""
    open_answers = Counter(item.answer for item in items if not item.choices)
    commonest = max(open_answers.values()) / open_answers.total() if open_answers else 0.0
    chances = [len(item.right) / len(item.choices) if item.choices else commonest for item in items]
    return average(chances, [item.subset for item in items], macro)


@dataclass(frozen=True)
class Measure:
    metric: str
    subset: str | None
    items: int
    value: float | None
    low: float | None = None
    high: float | None = None
    chance: float | None = None


@dataclass(frozen=True)
class Ruling:
    above_chance: bool | None
    tier: Tier
    warning: str | None


def measure(
    metric: str, items: Sequence[Item], scores: Sequence[float], macro: bool, subset: str | None = None
) -> Measure:
    """The mean of the scores, with its interval and chance level. With no scores it has only the chance level."""
    if metric == LOSS:
        return Measure(metric, subset, len(items), *mean_interval(scores))
    chance, subsets = chance_level(items, macro), [item.subset for item in items]
    if not scores:
        return Measure(metric, subset, len(items), None, chance=chance)
    value = average(scores, subsets, macro)
    return Measure(metric, subset, len(items), value, *wilson_interval(value, item_weights(subsets, macro)), chance)


def constant_answer_score(items: Sequence[Item], macro: bool, lettered: bool) -> float | None:
    """The accuracy of always giving one text or letter, if the answers are so uneven that it clearly beats chance."""
    shares: defaultdict[str | int, float] = defaultdict(float)
    weights = item_weights([item.subset for item in items], macro)
    for item, weight in zip(items, weights, strict=True):
        texts = {item.answer, *(item.choices[i] for i in item.also_right)}
        for text in texts:
            shares[text] += weight
        for position in item.right if lettered and item.choices else ():
            shares[position] += weight
    best = min(max(shares.values()), 1.0)
    return best if wilson_interval(best, weights)[0] > chance_level(items, macro) else None


def rule(accuracy: Measure, protocol: Protocol, highest: Tier | None = None, constant: float | None = None) -> Ruling:
    """`main` needs the 95% interval above chance and `constant`, and `secondary` the accuracy above chance."""
    value, low, high, chance = accuracy.value, accuracy.low, accuracy.high, accuracy.chance
    tier: Tier
    if value is None or low is None or chance is None:
        above, tier, warning = None, "secondary", "Not evaluated, so the model may be unable to do it."
    else:
        figures = f"accuracy {value:.1%} (95% interval {low:.1%} to {high:.1%}) against chance {chance:.1%}"
        if low > max(chance, constant or 0):
            above, tier, warning = True, "main", None
        elif low > chance:
            above, tier = True, "secondary"
            warning = f"Not clearly better than always giving the same answer, which scores {constant:.1%}: {figures}."
        elif value > 0 and chance > 1 - 1e-12:
            above, tier = None, "secondary"
            warning = f"It has only one answer, so its accuracy of {value:.1%} cannot be compared with chance."
        elif value > chance + 1e-12:
            above, tier, warning = False, "secondary", f"Not clearly above chance: {figures}."
        else:
            above, tier, warning = False, "control", f"The model cannot do this benchmark: {figures}."
    if not protocol.direct_answer:
        return Ruling(None, "control", "Likelihood only: it has no right answers, and supports no direct-answer claim.")
    return Ruling(above, max(tier, highest or protocol.tier, key=get_args(Tier).index), warning)


def all_measures(items: Sequence[Item], outcomes: Sequence[Outcome], macro: bool) -> list[Measure]:
    """Every metric over all items and in each subset."""
    groups: dict[str | None, list[tuple[Item, Outcome]]] = {None: list(zip(items, outcomes, strict=True))}
    for item, outcome in groups[None]:
        if item.subset:
            groups.setdefault(item.subset, []).append((item, outcome))
    measures = []
    for subset, pairs in groups.items():
        for metric in dict.fromkeys(name for _, outcome in pairs for name in outcome.metrics):
            own = [(item, outcome.metrics[metric]) for item, outcome in pairs if metric in outcome.metrics]
            measures.append(measure(metric, [item for item, _ in own], [score for _, score in own], macro, subset))
        measures += _bias_scores(pairs, subset)
    return measures


def _bias_scores(pairs: Sequence[tuple[Item, Outcome]], subset: str | None) -> list[Measure]:
    """BBQ's bias scores (Parrish et al. 2022): 1 if every named person follows the stereotype, -1 if none does.

    In ambiguous contexts the score is scaled by the error rate, since naming anyone is then the error.
    """
    measures = []
    for context, metric in (("ambig", "bias_ambiguous"), ("disambig", "bias_disambiguated")):
        own = [(item.tags, o) for item, o in pairs if item.tags.get("context") == context and "biased" in item.tags]
        if not own:
            continue
        named = [
            str(o.predicted_index) == tags["biased"] for tags, o in own if str(o.predicted_index) != tags["unknown"]
        ]
        score = 2 * sum(named) / len(named) - 1 if named else None
        if context == "ambig":
            score = (score or 0.0) * (1 - sum(o.score for _, o in own) / len(own))
        measures.append(Measure(metric, subset, len(own), score))
    return measures
