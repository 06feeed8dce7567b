"""What the analysis stages read from the store, and how they write their tables."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Stage
from capprov.report.sections import Figure, ReportInputs, Row
from capprov.schemas import write_table
from capprov.store import Output

SYNTHETIC = "Synthetic study: the corpus, model and benchmarks are generated. It says nothing about any real model."


def gate_warnings(pipeline: Pipeline) -> dict[str, str]:
    return {row["benchmark"]: row["warning"] for row in pipeline.table("benchmark_gate").to_pylist() if row["warning"]}


def notices(pipeline: Pipeline) -> list[str]:
    facts = pipeline.output("document_scores").facts
    found = [SYNTHETIC] if pipeline.study.example else []
    if facts.get("partial"):
        found.append(f"Partial map: only {facts['waves']} of {facts['waves_planned']} waves of documents are scored.")
    return found


def report_inputs(pipeline: Pipeline, fresh: Mapping[str, list[Row]] | None = None) -> ReportInputs:
    """What figures and sentences are made from. `fresh` holds the tables of a stage that is still being built."""
    tables = dict(fresh or {})
    known = {table for stage in pipeline.stages.values() for table in stage.tables}

    def read(table: str) -> list[Row]:
        if table not in tables:
            tables[table] = pipeline.table(table).to_pylist() if table in known else []
        return tables[table]

    partial = bool(pipeline.output("document_scores").facts.get("partial"))
    return ReportInputs(
        pipeline.study, pipeline.study.taxonomy, read, gate_warnings(pipeline), notices(pipeline), partial
    )


def labelling(pipeline: Pipeline) -> dict[str, Any]:
    """What a stage's previews say beside its results, for its recipe."""
    return {"taxonomy": pipeline.study.taxonomy, "warnings": gate_warnings(pipeline), "notices": notices(pipeline)}


def query_set_outputs(pipeline: Pipeline, stage: str) -> dict[str, Output]:
    """By name, the outputs of a stage that is partitioned by query set."""
    from capprov.stages.evaluation import query_set_key

    return {name: pipeline.output(stage, query_set_key(name)) for name in pipeline.study.query_sets}


def score_stages(pipeline: Pipeline) -> dict[str, str]:
    """The tables that hold a score for each document, and the stages that write them."""
    tables = {"document_scores": "document_scores", "probe_scores": "index_scores"}
    return {table: stage for table, stage in tables.items() if stage in pipeline.stages}


def score_outputs(pipeline: Pipeline) -> list[Output]:
    return [output for stage in score_stages(pipeline).values() for output in pipeline.outputs(stage)]


def score_files(pipeline: Pipeline) -> list[Path]:
    return [file for table in score_stages(pipeline) for file in pipeline.table_files(table)]


def per_bin(pipeline: Pipeline, rows: Sequence[Row], column: str) -> NDArray[np.float64]:
    """One column of a table of bins, in bin_id order, with NaN for null or no row."""
    values = np.full(pipeline.study.taxonomy.size, np.nan)
    for row in rows:
        if row[column] is not None:
            values[row["bin_id"] - 1] = row[column]
    return values


def corpus_counts(pipeline: Pipeline) -> NDArray[np.float64]:
    return np.nan_to_num(per_bin(pipeline, pipeline.table("corpus_bins").to_pylist(), "doc_count"))


def bin_columns(pipeline: Pipeline, column: str) -> dict[str, NDArray[np.float64]]:
    """One column of `bin_matrices` for each query set."""
    rows: dict[str, list[Row]] = {name: [] for name in pipeline.study.query_sets}
    for row in pipeline.table("bin_matrices", ["benchmark", "bin_id", column]).to_pylist():
        rows[row["benchmark"]].append(row)
    return {name: per_bin(pipeline, own, column) for name, own in rows.items()}


def write_tables(stage: Stage, out: Path, tables: Mapping[str, Sequence[Row]]) -> None:
    for name, schema in stage.tables.items():
        write_table(out / f"{name}.parquet", tables[name], schema)


def write_preview(out: Path, report: ReportInputs, figure: Figure, notes: Sequence[str] = ()) -> None:
    from capprov.report.style import figure_spec, save_figure

    spec = figure_spec(figure, [*report.notices, *notes], report.warnings)
    save_figure(spec, out / "previews" / f"{figure.name}.png", scale=1)


def write_summary(out: Path, sentences: Sequence[str]) -> None:
    """A Markdown list for the UI, in which no name can become a link, an image or a tag."""
    lines = (re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", " ".join(sentence.split())) for sentence in sentences)
    (out / "summary.md").write_text("".join(f"- {line}\n" for line in lines), encoding="utf-8")
