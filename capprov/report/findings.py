"""The sentences that say what each map shows: first the bins that stand out, then how far to trust the rest."""

from collections import Counter
from math import inf

from capprov.report.sections import ReportInputs
from capprov.report.trust import VERDICTS, advice, blind_spots, short_verdict
from capprov.report.wording import count, listing, number, probability, with_interval
from capprov.schemas.rows import Row

_NAMED = 3


def stands_out(row: Row, column: str = "z_q_value") -> bool:
    return row[column] is not None and row[column] < 0.05


def z_text(row: Row) -> str:
    return with_interval(row["zscore"], row["z_low"], row["z_high"], "+.1f")


def ranked_bins(inputs: ReportInputs, name: str) -> list[Row]:
    return sorted(inputs.rows("bin_intervals", benchmark=name), key=lambda row: row["rank"])


def _standing_above(ranked: list[Row]) -> list[Row]:
    return [row for row in ranked if stands_out(row) and row["zscore"] > 0]


def _confirmed(inputs: ReportInputs, name: str, ranked: list[Row]) -> str:
    above = _standing_above(ranked)
    named = listing(f"{inputs.bin_name(row)} (z = {z_text(row)})" for row in above[:_NAMED])
    if len(above) == 1:
        return f"For {name}, {named} stands out as supportive, alone among {len(ranked):,} bins."
    led = ", led by" if len(above) > _NAMED else ":"
    return f"For {name}, {len(above):,} of {len(ranked):,} bins stand out as supportive{led} {named}."


def _unconfirmed(inputs: ReportInputs, name: str, ranked: list[Row]) -> str:
    """Gives no interval of z: it borrows from other bins, and so can look surer than the test that failed."""
    first = ranked[0]
    if first["zscore"] is None:
        return f"For {name}, no bin differs from the others."
    best, z = inputs.bin_name(first), f"z = {number(first['zscore'], '+.1f')}"
    if first["z_q_value"] is None:
        return f"For {name}, the highest bin is {best} ({z}), but it cannot be tested."
    chance = f"chance among {count(len(ranked), 'bin')} (q = {probability(first['z_q_value'])})"
    if first["z_low"] > max(ranked[1]["zscore"], 0):
        lead = f"{z}, against {number(ranked[1]['zscore'], '+.1f')} for the next"
        return f"For {name}, {best} is well ahead ({lead}), but its scores vary too much to rule out {chance}."
    return f"For {name}, no bin stands out as supportive. The highest, {best} ({z}), could be {chance}."


def _opposing(inputs: ReportInputs, ranked: list[Row]) -> str:
    below = [row for row in ranked if stands_out(row) and row["zscore"] < 0]
    if not below:
        return ""
    lowest = f"{inputs.bin_name(below[-1])} (z = {z_text(below[-1])})"
    if len(below) == 1:
        return f"{lowest} stands out as below the average."
    return f"{len(below):,} bins stand out as below the average, most of all {lowest}."


def _marginal_sentence(inputs: ReportInputs, name: str) -> str:
    """Names a leading topic or format only from a marginal that is not itself noise."""
    found = []
    for axis in inputs.axes if len(inputs.axes) > 1 else ():
        best = max(inputs.rows("marginals", benchmark=name, axis=axis), key=lambda row: row["mean_z"], default=None)
        if best and stands_out(best, "q_value") and inputs.verdict(name, axis) != "mostly_noise":
            estimate = with_interval(best["mean_z"], best["low"], best["high"])
            found.append(f"the leading {axis} is {inputs.label(axis, best['label'])} (mean z = {estimate})")
    return f"Across bins, {listing(found)}." if found else ""


def map_finding(inputs: ReportInputs, name: str, with_advice: bool = True) -> str:
    (trust,) = inputs.rows("map_reliability", benchmark=name, level="grid")
    ranked = ranked_bins(inputs, name)
    sentences = [
        (_confirmed if _standing_above(ranked) else _unconfirmed)(inputs, name, ranked),
        _opposing(inputs, ranked),
        *(blind_spots(inputs, trust) if any(map(stands_out, ranked)) else []),
        f"As a whole the map is {short_verdict(trust)}.",
        f"The accuracy gate flags it. {inputs.warnings[name]}" if name in inputs.warnings else "",
        _marginal_sentence(inputs, name),
        advice(inputs, trust) if with_advice else "",
    ]
    return " ".join(filter(None, sentences))


def _overview(inputs: ReportInputs, any_stands_out: bool) -> str:
    """The verdict on the study as a whole, and the one setting that most of its weak maps ask for."""
    rows = [row for row in inputs.rows("map_reliability", level="grid") if row["benchmark"] in inputs.study.benchmarks]
    verdicts = Counter(row["verdict"] for row in rows)
    if len(verdicts) == 1:
        text = f"{'Both' if len(rows) == 2 else f'All {len(rows)}'} benchmark maps are {VERDICTS[rows[0]['verdict']]}."
    else:
        parts = (f"{amount} {'is' if amount == 1 else 'are'} {VERDICTS[kind]}" for kind, amount in verdicts.items())
        text = f"Of the {len(rows)} benchmark maps, {listing(parts)}."
    if "mostly_noise" in verdicts and any_stands_out:
        text += " In such a map, rely on the bins that stand out, and not on the order of the others."
    if weak := [row for row in rows if row["limited_by"]]:
        source = Counter(row["limited_by"] for row in weak).most_common(1)[0][0]
        worst = max((row for row in weak if row["limited_by"] == source), key=lambda row: row["growth"] or inf)
        text += f" {advice(inputs, worst, named=True)}"
    return text


def opening_findings(inputs: ReportInputs) -> list[str]:
    """Benchmarks with a bin that stands out come first. With none at all, the verdict on the study does."""
    names = list(inputs.study.benchmarks)
    if len(names) == 1:
        return [map_finding(inputs, names[0])]
    found = {name for name in names if _standing_above(ranked_bins(inputs, name))}
    maps = [map_finding(inputs, name, with_advice=False) for name in sorted(names, key=lambda name: name not in found)]
    return [*maps, _overview(inputs, True)] if found else [_overview(inputs, False), *maps]
