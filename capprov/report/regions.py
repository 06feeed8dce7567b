"""The regions that a map names, how large their effect is, and what else would explain it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from capprov.report.sections import ReportInputs, Table
from capprov.report.wording import listing, number, with_interval
from capprov.schemas import Row, known

LISTED = 3
_LEARNT = 0.9
"""A model has learnt something if its loss is below this share of a blind guess's."""
_LEAST_EFFECT = 0.01
_RIVALS = {"words": "shared words", "template": "the prompt's form"}


@dataclass(frozen=True)
class Region:
    level: str
    """`bin`, `topic` or `format`."""
    name: str
    z: float
    topic: str | None
    format: str | None
    bin_id: int
    """Its strongest bin."""
    interval: tuple[float | None, float | None] = (None, None)
    named: bool = True
    """Whether it is clear of the noise. Every mark in a figure, and every verdict, follows this."""

    @property
    def z_text(self) -> str:
        return f"{'z' if self.level == 'bin' else 'mean z'} = {number(self.z, '+.1f')}"


def weak_topics(regions: Sequence[Region]) -> set[str]:
    """Those whose regions all have under half the z of the strongest at their level."""
    best = {one.level: max(other.z for other in regions if other.level == one.level) for one in regions}
    strong = {one.topic for one in regions if one.z >= best[one.level] / 2}
    return {one.topic for one in regions if one.topic and one.topic not in strong}


def ranked_bins(inputs: ReportInputs, name: str, **equal: bool) -> list[Row]:
    return sorted(inputs.rows("bin_intervals", benchmark=name, **equal), key=lambda row: row["rank"])


def ranked_regions(inputs: ReportInputs, name: str, level: str, **equal: bool) -> list[Region]:
    """All bins, topics or formats whose rows have the given values, the highest first."""
    if level == "bin":
        found = [(row, row["zscore"], row["z_low"], row["z_high"]) for row in ranked_bins(inputs, name, **equal)]
    else:
        strongest = {row[level]: row["bin_id"] for row in ranked_bins(inputs, name)[::-1]}
        rows = sorted(inputs.rows("marginals", benchmark=name, axis=level, **equal), key=lambda row: -row["mean_z"])
        rows = [row | {"topic": None, "format": None, level: row["label"]} for row in rows]
        found = [(row | {"bin_id": strongest[row["label"]]}, row["mean_z"], row["low"], row["high"]) for row in rows]
    return [
        Region(level, inputs.region_name(row), z, row["topic"], row["format"], row["bin_id"], (low, high), row["named"])
        for row, z, low, high in found
    ]


def named_regions(inputs: ReportInputs, name: str, sign: int = 1) -> list[Region]:
    """Those above the average, or with -1 those below. Bins come first, and within a level the strongest."""
    bins = len(inputs.rows("bin_intervals", benchmark=name))
    coarser = [axis for axis in inputs.axes if len(inputs.rows("marginals", benchmark=name, axis=axis)) < bins]
    levels = (ranked_regions(inputs, name, level, named=True)[::sign] for level in ("bin", *coarser))
    return [region for regions in levels for region in regions if sign * region.z > 0]


def by_level(inputs: ReportInputs, regions: list[Region]) -> dict[str, list[Region]]:
    """The regions under headings such as `Bin` and `Topics`, in the user's words."""
    groups = {level: [one for one in regions if one.level == level] for level in ("bin", *inputs.axes)}
    return {inputs.say(level.capitalize() + "s" * (len(own) > 1)): own for level, own in groups.items() if own}


def regions_text(inputs: ReportInputs, regions: list[Region], most: int = LISTED) -> str:
    groups = by_level(inputs, regions).items()
    return " ".join(
        f"{title}: {listing((f'{one.name} ({one.z_text})' for one in own), most)}." for title, own in groups
    )


def _within(region: Region, rows: list[Row], column: str) -> float | None:
    own = [row for row in rows if region.topic in (None, row["topic"]) and region.format in (None, row["format"])]
    return fmean(values) if (values := known(own, column)) else None


def in_items(inputs: ReportInputs, name: str, score: float | None) -> float | None:
    """The score as a share of what one of the query set's items scores for the others."""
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
    """The size of the verdict's first region or, if it has none, of the highest bin."""
    if not (scores := known(inputs.rows("bin_intervals", benchmark=name), "mean_score")):
        return "No bin has a score."
    size = "Its size is unknown, since that takes several items that score for each other."
    if (own := effect_of(inputs, name, region) if region else in_items(inputs, name, max(scores))) is not None:
        first = number(math.floor(own * 1000) / 1000, ".1%")  # so that 0.96% does not read as the least effect
        average = number(in_items(inputs, name, fmean(scores)), ".1%")
        which = "first" if region else "highest bin"
        size = f"The {which} scores {first} of what the items do for each other, and the average {average}."
    if not (region and (rivals := rival_scores(inputs, name, region))):
        return size
    explaining = explained_by(inputs, name, region)
    clauses = [f"{_RIVALS[rival]} {'would' if rival in explaining else 'would not'}" for rival in rivals]
    clauses[0] = f"{clauses[0].capitalize()} explain its lead"
    return f"{size} {', and '.join(clauses)}."


def ranking_table(inputs: ReportInputs, name: str) -> Table:
    """The leading and trailing regions by gradients, at the verdict's level, with the forecast by word counts."""
    taught = taught_regions(inputs, name)
    level = taught[0].level if taught else "bin" if len(inputs.axes) < 2 or inputs.has_order([name]) else "topic"
    ranked = list(enumerate(ranked_regions(inputs, name, level), 1))
    rows = [
        [
            f"{place}",
            region.name,
            with_interval(region.z, *region.interval, "+.1f"),
            "no" if not region.named else "yes" if region in taught or region.z < 0 else "yes, but it teaches little",
            number(rival_scores(inputs, name, region).get("words"), "+.1f"),
        ]
        for place, region in ranked[:LISTED] + ranked[LISTED:][-LISTED:]
    ]
    return Table(name, ["rank", inputs.say(level), "z by gradients", "clear of noise", "z by word counts"], rows)
