"""How large a named region's effect is, whether that is teaching at all, and what else would explain it."""

from statistics import fmean

from capprov.report.regions import Region, named_regions, regions_text
from capprov.report.sections import ReportInputs
from capprov.report.wording import number
from capprov.schemas import Row, known

_LEARNT = 0.9
"""A model has learnt something if its loss is below this share of a blind guess's."""
_LEAST_EFFECT = 0.01
_RIVALS = {"words": "shared words", "template": "the prompt's form"}


def _within(region: Region, rows: list[Row], column: str) -> float | None:
    own = [row for row in rows if region.topic in (None, row["topic"]) and region.format in (None, row["format"])]
    return fmean(values) if (values := known(own, column)) else None


def in_items(inputs: ReportInputs, name: str, score: float | None) -> float | None:
    """As a share of what one of the query set's items scores for the others."""
    scales = [scale for scale in known(inputs.rows("item_scores", benchmark=name), "item_score") if scale > 0]
    return score / scales[0] if scales and score is not None else None


def effect_of(inputs: ReportInputs, name: str, region: Region) -> float | None:
    return in_items(inputs, name, _within(region, inputs.rows("bin_intervals", benchmark=name), "mean_score"))


def unlearnt(inputs: ReportInputs, name: str) -> Row | None:
    """Its row of `controls`, if the model does no better on it than a blind guess."""
    rows = inputs.rows("controls", benchmark=name)
    return next((row for row in rows if row["loss"] > _LEARNT * row["blind_loss"]), None)


def taught_regions(inputs: ReportInputs, name: str) -> list[Region]:
    """The named regions whose effect is not known to be negligible."""
    if unlearnt(inputs, name):
        return []
    effects = ((region, effect_of(inputs, name, region)) for region in named_regions(inputs, name))
    return [region for region, effect in effects if effect is None or effect >= _LEAST_EFFECT]


def why_nothing_teaches(inputs: ReportInputs, name: str) -> str | None:
    """None if a region teaches it, or if the noise leaves that open."""
    if row := unlearnt(inputs, name):
        return (
            f"The model has not learnt it: its loss is {row['loss']:.1f} nats a token, and a blind guess has "
            f"{row['blind_loss']:.1f}. The map shows only resemblance."
        )
    highest = in_items(inputs, name, max(known(inputs.rows("bin_intervals", benchmark=name), "high"), default=None))
    is_small = named_regions(inputs, name) or (highest is not None and highest < _LEAST_EFFECT)
    if is_small and not taught_regions(inputs, name):
        return f"No region clearly scores {_LEAST_EFFECT:.0%} of what the items do for each other."
    return None


def support_text(inputs: ReportInputs, name: str) -> str:
    if why_nothing_teaches(inputs, name):
        return "Nothing here teaches this."
    return regions_text(inputs, taught_regions(inputs, name)) or "No region can be named."


def rival_scores(inputs: ReportInputs, name: str, region: Region) -> dict[str, float]:
    """The region's z in each rival map that was made."""
    found = {rival: _within(region, inputs.rows("rival_maps", benchmark=name), f"{rival}_z") for rival in _RIVALS}
    return {rival: z for rival, z in found.items() if z is not None}


def explained_by(inputs: ReportInputs, name: str, region: Region) -> list[str]:
    """The rival maps in which the region leads by at least half as much."""
    return [rival for rival, z in rival_scores(inputs, name, region).items() if z >= region.z / 2]


def effect_text(inputs: ReportInputs, name: str, region: Region | None) -> str:
    """Of the verdict's first region, or without one of the highest bin."""
    if not (scores := known(inputs.rows("bin_intervals", benchmark=name), "mean_score")):
        return "No bin has a score."
    size = "Its size is unknown, since that takes several items that score for each other."
    if (own := effect_of(inputs, name, region) if region else in_items(inputs, name, max(scores))) is not None:
        first, average = (number(value, ".1%") for value in (own, in_items(inputs, name, fmean(scores))))
        which = "first" if region else "highest bin"
        size = f"The {which} scores {first} of what the items do for each other, and the average {average}."
    if not (region and (rivals := rival_scores(inputs, name, region))):
        return size
    explaining = explained_by(inputs, name, region)
    clauses = [f"{_RIVALS[rival]} {'would' if rival in explaining else 'would not'}" for rival in rivals]
    clauses[0] = f"{clauses[0].capitalize()} explain its lead"
    return f"{size} {', and '.join(clauses)}."
