"""The stage that turns scores into maps."""

from pathlib import Path

import numpy as np

from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.report.sections import Figure, Row
from capprov.schemas.analysis import BIN_MATRICES
from capprov.stages.analysis import inputs
from capprov.store.recipes import Recipe

_MOST_PREVIEWS = 8


class BinMatrices(Stage):
    """One row for each benchmark or probe and each bin of the taxonomy: the bin's mean score, z and mass."""

    name = "bin_matrices"
    deps = ("document_scores", "query_bin_scores", "index_scores", "corpus_statistics", "benchmark_gate")
    tables = {"bin_matrices": BIN_MATRICES}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {
            "scores": inputs.score_outputs(pipeline),
            "query_sets": list(inputs.query_set_outputs(pipeline, "query_bin_scores").items()),
            "corpus": pipeline.output("corpus_statistics"),
            **inputs.labelling(pipeline),
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.analysis.maps import Bins, BinTotals, aggregate_scores, bin_matrix_rows

        taxonomy = pipeline.study.taxonomy
        from_documents = aggregate_scores(inputs.score_files(pipeline), taxonomy.size)
        totals = {}
        for name, output in inputs.query_set_outputs(pipeline, "query_bin_scores").items():
            if name in from_documents:
                totals[name] = from_documents[name]
            else:
                sums = output.table("bin_sum_scores").to_pylist()
                counts = np.nan_to_num(inputs.per_bin(pipeline, sums, "doc_count")).astype(int)
                totals[name] = BinTotals(counts, counts * inputs.per_bin(pipeline, sums, "mean_score"))
        rows = bin_matrix_rows(totals, Bins.of(taxonomy), inputs.corpus_counts(pipeline))
        inputs.write_tables(self, out, {"bin_matrices": rows})
        _draw_previews(pipeline, rows, out)
        counts = next(iter(totals.values())).counts
        partial = {"partial": True} if pipeline.output("document_scores").facts.get("partial") else {}
        return {"maps": len(totals), "filled_bins": int((counts > 0).sum()), "documents": int(counts.sum()), **partial}


def _draw_previews(pipeline: Pipeline, rows: list[Row], out: Path) -> None:
    from capprov.report.heatmaps import bin_heatmap
    from capprov.stages.evaluation import query_set_key

    report = inputs.report_inputs(pipeline, {"bin_matrices": rows})
    caution = "Any map can be noise: the asset `stability` says how far to trust this one."
    for name in list(pipeline.study.query_sets)[:_MOST_PREVIEWS]:
        own = report.rows("bin_matrices", benchmark=name)
        # With no test to mark the bins that stand out, a wider scale lets them show.
        limit = float(np.clip(max(abs(row["zscore"] or 0) for row in own) // 1, 3, 6))
        chart = bin_heatmap(report.taxonomy, own, limit=limit)
        inputs.write_preview(
            out, report, Figure(query_set_key(name), f"Influence on {name}", "", chart, [name]), [caution]
        )
