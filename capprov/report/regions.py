"""The regions that a map names. Every mark, and every verdict's choice, starts here, from the column `named`."""

from collections.abc import Sequence
from dataclasses import dataclass

from capprov.report.sections import ReportInputs
from capprov.report.wording import listing, number
from capprov.schemas import Row

LISTED = 3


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

    @property
    def z_text(self) -> str:
        return f"{'z' if self.level == 'bin' else 'mean z'} = {number(self.z, '+.1f')}"


def weak_topics(regions: Sequence[Region]) -> set[str]:
    """Those whose regions all have under half the z of the strongest at their level."""
    best = {one.level: max(other.z for other in regions if other.level == one.level) for one in regions}
    strong = {one.topic for one in regions if one.z >= best[one.level] / 2}
    return {one.topic for one in regions if one.topic and one.topic not in strong}


def ranked_bins(inputs: ReportInputs, name: str) -> list[Row]:
    return sorted(inputs.rows("bin_intervals", benchmark=name), key=lambda row: row["rank"])


def named_regions(inputs: ReportInputs, name: str, sign: int = 1) -> list[Region]:
    """Those above the average, or with -1 those below. Bins come first, and within a level the strongest."""
    bins = ranked_bins(inputs, name)[::sign]
    found = [
        Region("bin", inputs.bin_name(row), row["zscore"], row["topic"], row["format"], row["bin_id"])
        for row in bins
        if row["named"] and sign * row["zscore"] > 0
    ]
    for axis in inputs.axes:
        labels = inputs.rows("marginals", benchmark=name, axis=axis)
        for row in sorted(labels, key=lambda row: -sign * row["mean_z"]) if len(labels) < len(bins) else ():
            if row["named"] and sign * row["mean_z"] > 0:
                slug = row["label"]
                topic, format = (slug, None) if axis == "topic" else (None, slug)
                strongest = next(one["bin_id"] for one in bins if one[axis] == slug)
                found.append(Region(axis, inputs.label(axis, slug), row["mean_z"], topic, format, strongest))
    return found


def by_level(inputs: ReportInputs, regions: list[Region]) -> dict[str, list[Region]]:
    """Under headings such as `Bin` and `Topics`. With a single axis, a bin is called by that."""
    groups = {}
    for level in dict.fromkeys(region.level for region in regions):
        own = [region for region in regions if region.level == level]
        noun = inputs.axes[0] if len(inputs.axes) == 1 else level
        groups[noun.capitalize() + "s" * (len(own) > 1)] = own
    return groups


def regions_text(inputs: ReportInputs, regions: list[Region], most: int = LISTED) -> str:
    sentences = []
    for heading, own in by_level(inputs, regions).items():
        more = [f"{len(own) - most:,} more"] * (len(own) > most)
        sentences.append(f"{heading}: {listing([*(f'{one.name} ({one.z_text})' for one in own[:most]), *more])}.")
    return " ".join(sentences)
