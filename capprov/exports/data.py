"""A study's data, report and adapters, in the layouts that other tools read."""

import json
import shutil
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from capprov.exports.records import current_finder
from capprov.files.database import connect
from capprov.files.records.json_lines import as_line
from capprov.files.tokenized import as_record
from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, NotBuilt, console, first_few, tracked
from capprov.messages.secrets import URL_START, masked, masked_cell
from capprov.models.loading import load_tokenizer
from capprov.models.tokens import encode_query
from capprov.operations.previews import study_report_inputs
from capprov.operations.sql import complete_tables, table_names
from capprov.operations.status import why_missing
from capprov.schemas.corpus import DOCUMENTS_FILE, stored_documents
from capprov.schemas.unlearning import ADAPTER_FOLDER
from capprov.stages.evaluation.items import query_set_key
from capprov.stages.evaluation.results import stored_queries
from capprov.stages.models import ModelPins, pinned_model
from capprov.stages.report import FIGURES_FILE, REPORT_FILE
from capprov.stages.unlearning.outcomes import AllRounds

_LABELS = ["doc_id", "topic", "format", "bin_id", "token_count"]
_MOST_FILES = 128
"""All are open at once, and some systems allow a process only 256 files."""
_PRINT_SCALE = 4.5  # 300 dots an inch when a map fills the width of a page


def export_tables(pipeline: Pipeline, out: Path) -> None:
    files, problems = complete_tables(pipeline, table_names(pipeline))
    lacking = next((problem.stage for problem in problems.values() if isinstance(problem, NotBuilt)), "")
    why = why_missing(pipeline, lacking) if problems else ""
    if not files:
        raise CapprovError(f"no table of this study is built yet.{why} `capprov run` builds them.")
    if problems:
        console.print(f"Not built, so not exported: {first_few(list(problems))}.{why}")
    for table, parts in files.items():
        schema = pq.read_schema(parts[0]) if parts else pipeline.table(table).schema  # a release's may lack columns
        with pq.ParquetWriter(out / f"{table}.parquet", schema, compression="zstd") as writer:
            for part in parts:
                with pq.ParquetFile(part) as source:
                    for batch in source.iter_batches():
                        writer.write_batch(_without_secrets(batch.cast(schema)))


def export_scores(pipeline: Pipeline, out: Path) -> None:
    """Probes are included when the index is kept, since only then do they have document scores."""
    files, names = pipeline.table_files("document_scores"), list(pipeline.study.benchmarks)
    if pipeline.study.attribution.keep_index:
        files, names = files + pipeline.table_files("probe_scores"), list(pipeline.study.query_sets)
    columns = ", ".join("max(score) FILTER (benchmark = ?)" for _ in names)
    path = out / ("scores_partial.parquet" if pipeline.output("document_scores").facts["partial"] else "scores.parquet")
    with connect({"scores": files}) as db:
        query = f"SELECT {', '.join(_LABELS)}, {columns} FROM scores GROUP BY ALL ORDER BY bin_id, doc_id"
        batches = db.sql(query, params=names).to_arrow_reader()
        schema = pa.schema(zip(_LABELS + [f"score_{name}" for name in names], batches.schema.types, strict=True))
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for batch in batches:
                writer.write_batch(_without_secrets(batch.rename_columns(schema.names)))


def export_bins(pipeline: Pipeline, out: Path) -> None:
    from capprov.analysis.bin_files import write_bin_file

    inputs = study_report_inputs(pipeline.with_results_of("bin_matrices"))
    label = "_partial" if inputs.partial else ""
    for name in pipeline.study.query_sets:
        write_bin_file(out / f"zscored_{inputs.stem(name)}{label}.csv", inputs.rows("bin_matrices", benchmark=name))
    # The layout has no place for these.
    for note in [*inputs.notices, *(f"{name}: {warning}" for name, warning in inputs.warnings.items())]:
        console.print(f"note: {note}")


def export_queries(pipeline: Pipeline, out: Path) -> None:
    """Lines hold `input_ids` and `labels` too: given text alone, Bergson would put it through a chat template."""
    pins, limit = Reader(pipeline, ModelPins), pipeline.study.attribution.query_token_limit
    for name, settings in pipeline.study.query_sets.items():
        queries = stored_queries(pipeline.output("benchmark_results", query_set_key(name)))
        tokenizer = load_tokenizer(pinned_model(pins, settings.model_role))
        with (out / f"queries_{query_set_key(name)}.jsonl").open("wb") as file:
            for query in queries:
                query |= {part: _masked_like(query[part]) for part in ("prompt", "completion")}
                example = encode_query(tokenizer, query["prompt"], query["completion"], limit, "is_text" in query)
                tokens = {"input_ids": example.ids, "labels": example.labels, "length": len(example.ids)}
                file.write(masked(orjson.dumps(query | tokens).decode()).encode() + b"\n")


def export_documents(pipeline: Pipeline, out: Path) -> None:
    """As the paper's scoring jobs read it, in as many files as the study has shards, up to 128.

    Someone may train on it, so it has no document that holds a test item.
    """
    shards, finder, left_out = pipeline.outputs("working_set"), current_finder(pipeline), []
    count = min(len(shards), _MOST_FILES)
    paths = [out / "documents" / f"shard_{index:03d}_of_{count:03d}.jsonl" for index in range(count)]
    (out / "documents").mkdir()
    with ExitStack() as stack:
        files = cycle([stack.enter_context(path.open("wb")) for path in paths])
        for shard in tracked("Exporting documents", shards, "shards"):
            for record in stored_documents(shard.file(DOCUMENTS_FILE)):
                if finder.find(record["text"]):
                    left_out.append(masked(record["id"]))
                else:
                    next(files).write(as_line(as_record(masked(record["id"]), _masked_like(record["text"]))))
    if left_out:
        console.print(f"Documents left out, since they hold a test item: {len(left_out):,} ({first_few(left_out)}).")


def _masked_like(text: str) -> str:
    """A text without a secret stays what it was. One with a secret loses its own tokens, which spell it too."""
    return text if (hidden := masked(text)) == text else hidden


def _without_secrets(batch: pa.RecordBatch) -> pa.RecordBatch:
    def hidden(column: str, cell: Any) -> Any:
        return [hidden(column, one) for one in cell] if isinstance(cell, list) else cell and masked_cell(column, cell)

    for at, field in enumerate(batch.schema):
        texts = batch[at].flatten() if pa.types.is_list(field.type) else batch[at]
        if texts.type in (pa.string(), pa.large_string()) and (
            field.name == "url" or pc.match_substring_regex(texts, URL_START).true_count
        ):
            cells = [hidden(field.name, cell) for cell in batch[at].to_pylist()]
            batch = batch.set_column(at, field, pa.array(cells, field.type))
    return batch


def export_report(pipeline: Pipeline, out: Path) -> None:
    shutil.copyfile(pipeline.with_results_of("report").output("report").file(REPORT_FILE), out / REPORT_FILE)


def export_figures(pipeline: Pipeline, out: Path) -> None:
    from capprov.report.style import render_figure

    figures = json.loads(pipeline.with_results_of("report").output("report").file(FIGURES_FILE).read_text())
    captions = []
    for figure in tracked("Drawing", figures, "figures"):
        files, least_width = render_figure(figure["spec"], _PRINT_SCALE)
        for suffix, content in files.items():
            (out / f"{figure['name']}.{suffix}").write_bytes(content)
        captions.append(f"{figure['name']}\n{figure['caption']}\nPrint it at least {least_width} mm wide.\n\n")
    (out / "captions.txt").write_text("".join(captions), encoding="utf-8")


def export_adapters(pipeline: Pipeline, out: Path) -> None:
    if pipeline.study.unlearning is None:
        raise CapprovError("this study has no `unlearning` section, so it has no adapters")
    for row, output in AllRounds(pipeline.with_results_of("unlearning_outcomes")).finished():
        for name in (name for name in output.names if name.startswith(f"{ADAPTER_FOLDER}/")):
            (out / row["run"]).mkdir(exist_ok=True)
            shutil.copyfile(output.file(name), out / row["run"] / Path(name).name)
    if not any(out.iterdir()):
        raise CapprovError("no unlearning run has an adapter: see stop_reason in the table unlearning_outcomes")
