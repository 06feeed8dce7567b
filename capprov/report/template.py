"""How much of each map its prompt's template explains."""

import numpy as np

from capprov.report.sections import Block, ReportInputs
from capprov.report.tables import Columns, tabulate
from capprov.report.wording import listing
from capprov.schemas.rows import Row

_MUCH = 0.25
_FEWEST_LABELS = 8


def _share(r: float | None) -> float | None:
    """A template that points the other way explains nothing."""
    return None if r is None else max(r, 0) ** 2


def _shares(inputs: ReportInputs, name: str, template: str) -> Row:
    (pair,) = inputs.rows("correlations", benchmark=name, other=template)
    row = pair | {"grid": _share(pair["pearson"])}
    for axis in ("topic", "format"):
        own, bare = ([r["mean_z"] for r in inputs.rows("marginals", benchmark=n, axis=axis)] for n in (name, template))
        row[axis] = _share(np.corrcoef(own, bare)[0, 1]) if len(own) == len(bare) >= _FEWEST_LABELS else None
    by_chance = 3**2 / len(inputs.rows("bin_intervals", benchmark=name))  # r at three standard errors
    return row | {"much": (row["grid"] or 0) >= max(_MUCH, min(by_chance, 0.9))}


def template_check(inputs: ReportInputs) -> tuple[list[str], list[Block]]:
    """Findings and blocks."""
    sets = inputs.study.query_sets
    rows = [_shares(inputs, own.variant_of or "", name) for name, own in sets.items() if own.is_template]
    if not rows:
        hint = "The prompt's template can be much of a score. To measure it, add template to queries.compare_variants."
        return [], [hint] if any(own.queries.objective == "answer" for own in sets.values()) else []
    columns: Columns = [
        ("", "{benchmark}"),
        ("Share of the map", "{grid:.0%}"),
        *((f"Of {axis}s", f"{{{axis}:.0%}}") for axis in inputs.axes if len(inputs.axes) > 1),
        ("r", "{pearson:+.2f}"),
        ("r on other documents", "{cross_half:+.2f}"),
    ]
    note = (
        "The template was scored with fillers in place of questions and answers. A share is the squared correlation "
        "of its map with the real one, if positive. Both maps have the same documents and projections, so a share "
        "includes noise that they have in common. It describes this map, and is no test."
    )
    much = [f"{row['grid']:.0%} for {row['benchmark']}" for row in rows if row["much"]]
    finding = f"The prompt's template, with no content, explains much of the map: {listing(much)}."
    return [finding] * bool(much), [tabulate("What the template explains", columns, rows, note)]
