"""The section on the study's mixtures."""

import math
from collections.abc import Sequence
from typing import Any

from capprov.report.heatmaps import bin_heatmap
from capprov.report.regions import LISTED
from capprov.report.sections import Block, Columns, Figure, Heading, ReportInputs, Section, tabulate
from capprov.report.wording import EFFECT_UNITS, listing
from capprov.schemas import Row
from capprov.study.taxonomy import Taxonomy

_TABLED = 10


def mixture_chart(taxonomy: Taxonomy, weights: Sequence[Row]) -> Any:
    """Each bin's weight over its natural weight, in doublings. A topic's or format's bins all show its own."""
    by_region, cells = {(row["topic"], row["format"]): row for row in weights}, []
    for bin_id, (topic, format) in enumerate(taxonomy.bins, 1):
        if row := by_region.get((topic, format)) or by_region.get((topic, None)) or by_region.get((None, format)):
            doublings = math.log2(max(row["weight"] / row["natural_weight"], 2**-10))
            detail = f"{row['natural_weight']:.2%} to {row['weight']:.2%}, read {row['repeats']:.2g} times"
            cells.append({"bin_id": bin_id, "doublings": doublings, "detail": detail})
    return bin_heatmap(taxonomy, cells, "doublings", "doublings")


def mixtures_section(inputs: ReportInputs) -> Section:
    weight_columns: Columns = [
        ("", inputs.region_name),
        ("Natural", "{natural_weight:.2%}"),
        ("Mixture", "{weight:.2%}"),
        ("Tokens", "{tokens:,}"),
        ("Repeats", "{repeats:.2f}"),
    ]
    effect_columns: Columns = [
        ("", "{benchmark}"),
        ("Role", "{role}"),
        ("Predicted effect", lambda row: "too noisy" if row["too_noisy"] else f"{row['effect']:+z.2f}"),
    ]
    findings, blocks = [], list[Block]()
    for name, settings in inputs.study.mixtures.items():
        weights, effects, notes = (
            inputs.rows(f"mixture_{part}", mixture=name) for part in ("weights", "effects", "notes")
        )
        ranked = sorted(weights, key=lambda row: row["natural_weight"] - row["weight"])
        raised = [row for row in ranked if row["weight"] > 1.001 * row["natural_weight"]]
        cut = [row for row in ranked[::-1] if row["weight"] < 0.999 * row["natural_weight"]]
        moved = sum(row["weight"] - row["natural_weight"] for row in raised)
        lead = f"moves {moved:.1%} of the tokens" if raised else "is the natural one"
        if raised and cut:
            gaining, losing = (listing(map(inputs.region_name, own[:LISTED])) for own in (raised, cut))
            lead += f", most of all to {gaining}, and from {losing}"
        aims = (target if weight > 0 else f"less of {target}" for target, weight in settings.targets.items())
        findings.append(f"The mixture {name}, for {listing(aims)}, {lead}.")
        caption = "Each bin's share of the mixture over its share of the corpus, in doublings: −1 is half."
        caption += " Regions that are not clear of the noise all change alike." * (settings.training == "continued")
        chart, unit = mixture_chart(inputs.taxonomy, weights), f"An effect is {EFFECT_UNITS[settings.training]}."
        blocks += [
            Heading(f"{name}: {settings.tokens:,} tokens"),
            " ".join(row["note"] for row in notes if row["note"] not in inputs.notices),
            Figure(f"mixture_{inputs.stem(name)}", f"The mixture {name}", caption, chart, list(settings.targets)),
            tabulate("Predicted effects", effect_columns, effects, f"{unit} Only training can confirm them."),
        ]
        sides = {"The largest gains": raised, "The largest cuts": cut}
        blocks += [tabulate(title, weight_columns, own[:_TABLED], folded=True) for title, own in sides.items() if own]
    return Section("mixtures", "What should I train on?", findings, blocks)
