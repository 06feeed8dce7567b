"""The pictures and sentences that the UI shows of a data stage. They are no part of its output, so cannot fail it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from capprov.graph import Reader
from capprov.graph.graph import Graph
from capprov.messages import console, describe_error
from capprov.report.sections import Figure, ReportInputs, Table, flattened, markdown_list
from capprov.stages.analysis.matrices import BinMatrices, Captions
from capprov.stages.analysis.trust import Contrasts, Stability
from capprov.stages.evaluation.items import query_set_key
from capprov.stages.report import report_inputs
from capprov.stages.unlearning.outcomes import UnlearningOutcomes
from capprov.store import DamagedOutput

_MOST_MAPS = 8
_MOST_TABLE_ROWS = 12


@dataclass
class Preview:
    pictures: dict[str, bytes] = field(default_factory=dict)
    """PNG files, by name."""
    summary: str = ""
    """Markdown."""


def study_report_inputs(graph: Graph) -> ReportInputs:
    return report_inputs(graph.study, Captions(graph), (Reader(graph, stage) for stage in graph.known_stages))


def preview(graph: Graph, name: str) -> Preview:
    if not (draw := _DRAWINGS.get(graph.stage(name))):
        return Preview()
    from capprov.report.style import figure_spec, render_png

    shown, sentences = Preview(), []
    try:
        report = study_report_inputs(graph)
        for block in report.reworded(list(draw(report))):
            if isinstance(block, Figure):
                shown.pictures[block.name] = render_png(figure_spec(block, report.notices, report.warnings), scale=1)
            else:
                sentences.append(block)
    except DamagedOutput:
        raise
    except Exception as error:
        sentences.append(f"The pictures of {name} could not be drawn: {describe_error(error)}")
        console.print(f"warning: {sentences[-1]}")
    return replace(shown, summary=markdown_list(sentences))


def _maps(report: ReportInputs) -> Iterator[Figure | str]:
    from capprov.report.heatmaps import bin_heatmap

    caution = "Any map can be noise: the asset `stability` says how far to trust this one."
    for name in list(report.study.query_sets)[:_MOST_MAPS]:
        own = report.rows("bin_matrices", benchmark=name)
        # With no test to mark the bins that stand out, a wider scale lets them show.
        limit = float(np.clip(max(abs(row["zscore"] or 0) for row in own) // 1, 3, 6))
        chart = bin_heatmap(report.taxonomy, own, limit=limit)
        yield Figure(query_set_key(name), f"Influence on {name}", "", chart, [name], notes=[caution])


def _trust(report: ReportInputs) -> Iterator[Figure | str]:
    from capprov.report.trust import reliability_figure, trust_sentence

    yield from report.notices
    yield from (trust_sentence(report, row) for row in report.rows("map_reliability", level="grid"))
    yield reliability_figure(report)


def _correlations(report: ReportInputs) -> Iterator[Figure | str]:
    from capprov.report.contrasts import correlation_figure

    if len(names := list(report.study.query_sets)) > 1:
        yield correlation_figure(report, names)


def _unlearning(report: ReportInputs) -> Iterator[Figure | str]:
    from capprov.report.unlearning import unlearning_section

    section = unlearning_section(report)
    yield from section.findings
    for block in flattened(section.blocks):
        if isinstance(block, Figure):
            yield block
        elif isinstance(block, Table):
            for row in block.rows[:_MOST_TABLE_ROWS]:
                yield f"{block.title}. {'; '.join(map(': '.join, zip(block.columns, row, strict=True)))}"


_DRAWINGS = {BinMatrices: _maps, Stability: _trust, Contrasts: _correlations, UnlearningOutcomes: _unlearning}
