"""The report stage."""

import json
from pathlib import Path

import pyarrow as pa

from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.schemas import column
from capprov.stages.analysis import inputs
from capprov.store.recipes import Recipe, fingerprint

REPORT_FILE, FIGURES_FILE = "report.html", "figures.json"
FINDINGS = pa.schema(
    [
        column("section", pa.string(), "The part of the report that backs it."),
        column("finding", pa.string(), "As it stands at the top of the report."),
    ]
)


class Report(Stage):
    """One offline HTML page with every figure, and one row for each of the findings that open it."""

    name = "report"
    version = 2
    deps = (
        "stability",
        "contrasts",
        "correctness",
        "consensus",
        "lexical_profiles",
        "score_distributions",
        "bin_documents",
        "contamination",
        "unlearning_outcomes",
    )
    tables = {"findings": FINDINGS}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        from capprov.report.recipe import settings_text

        return {"assets": self._addresses(pipeline), "settings": settings_text(pipeline.study)}

    def _addresses(self, pipeline: Pipeline) -> list[list[str]]:
        """Observing stages are left out: what they saw is in the recipes after them, without its location."""
        rows = []
        for name in pipeline.order(self.name):
            if name != self.name and not (stage := pipeline.stage(name)).observes:
                outputs = pipeline.outputs(name)
                address = fingerprint(outputs) if stage.partitions else outputs[0].fingerprint
                rows.append([name, str(stage.version), str(len(outputs)), address])
        return rows

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.report.page import build_sections, figure_specs, figures_of, render_page

        report = inputs.report_inputs(pipeline)
        sections = build_sections(report, self._addresses(pipeline))
        specs = figure_specs(report, sections)
        (out / REPORT_FILE).write_text(render_page(report, sections, specs), encoding="utf-8")
        figures = [{"name": one.name, "caption": one.caption, "spec": specs[one.name]} for one in figures_of(sections)]
        (out / FIGURES_FILE).write_text(json.dumps(figures))
        findings = [{"section": section.name, "finding": text} for section in sections for text in section.findings]
        inputs.write_tables(self, out, {"findings": findings})
        inputs.write_summary(out, [*report.notices, *(row["finding"] for row in findings)])
        return {"figures": len(specs), "megabytes": round((out / REPORT_FILE).stat().st_size / 1e6, 1)}


STAGES: list[Stage] = [Report()]
