"""The commands that read a study's results."""

import json
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from capprov import CapprovError, exports, open_study
from capprov.files.writing import CsvWriter
from capprov.messages import console
from capprov.operations.sql import connection_for
from capprov.public.results import explanation_path
from capprov.report.wording import listing, number, probability, signed, text_table, with_interval
from capprov.schemas import grouped
from capprov_assets.commands.options import (
    EncodingOption,
    JsonOption,
    RootOption,
    StudyArgument,
    is_study_file,
    study_and_rest,
)

_MOST_ROWS_SHOWN = 1000
_KINDS = "; ".join(f"{kind}: {one.description}" for kind, one in exports.EXPORTS.items())
_GAPS_SHOWN, _MOVES_SHOWN = 3, 15
_UNTESTED = (
    "A Delta without a p is untested, and may only show that one map is noisier. The test needs a measure of each\n"
    "map's noise, which CSV files lack. Give the study file in their place to have it."
)


def sql(
    query: Annotated[str, typer.Option(metavar="SQL", help="A DuckDB query. `SHOW TABLES` lists the built tables.")],
    study: StudyArgument = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print all rows as CSV.")] = False,
    root: RootOption = None,
) -> None:
    """Query a study's finished tables. `capprov reference` lists them, and describes their columns."""
    with connection_for(open_study(study, root), query) as db:
        if not db.extract_statements(query):
            raise CapprovError("--query is empty. `SHOW TABLES` lists the tables.")
        if not as_csv:
            if (table := db.sql(query)) is not None:
                table.show(max_rows=_MOST_ROWS_SHOWN, max_width=shutil.get_terminal_size((10_000, 0)).columns)
            return
        result = db.execute(query)
        columns = [column[0] for column in result.description or ()]
        rows = result.fetchmany(10_000)  # before the header, so that a query that fails prints nothing
        writer = CsvWriter(sys.stdout, columns)
        while rows:
            writer.add(rows)
            rows = result.fetchmany(10_000)


def export(
    study: StudyArgument = None,
    what: Annotated[str, typer.Option(metavar="KIND", help=f"{_KINDS}.")] = "tables",
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write into.")] = Path("export"),
    root: RootOption = None,
) -> None:
    """Write a study's results as files for other tools, and print their paths."""
    for path in exports.export(open_study(study, root), what, out):
        print(path)


def explain(
    arguments: Annotated[list[str], typer.Argument(metavar="[STUDY] DOC_ID", help="A document of the study's sample.")],
    benchmark: Annotated[str | None, typer.Option(metavar="NAME", help="A benchmark or probe.")] = None,
    out: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Also write it, as .html or .json. Repeat for both.")
    ] = None,
    as_json: JsonOption = False,
    root: RootOption = None,
) -> None:
    """Show which passages of a document carry its score, and which queries it helps most."""
    study, ids = (arguments[0], arguments[1:]) if len(arguments) > 1 else study_and_rest(arguments, "DOC_ID")
    if len(ids) > 1:
        raise CapprovError("give one study and one document id. Quote an id that holds spaces.")
    pipeline = open_study(study, root)
    paths = [explanation_path(pipeline, path) for path in out or ()]
    explanation = pipeline.explain(ids[0], benchmark)
    for path in paths:
        explanation.save(path)
    print(explanation.to_json().rstrip() if as_json else explanation)


def compare(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="One or two study files, or CSV files.")],
    as_json: JsonOption = False,
    draws: Annotated[int, typer.Option(min=100, help="For contrasts: bootstrap draws and permutations.")] = 10_000,
    seed: Annotated[int, typer.Option(min=0, help="Seeds those draws.")] = 0,
    encoding: EncodingOption = None,
    root: RootOption = None,
) -> None:
    """What moved between two studies of one sample, or contrasts among the maps of one study or of any CSVs.

    A CSV has topic_label, format_label, and zscore or mean_score, as `export --what bins` writes them.
    """
    from capprov.analysis.compare import compare_files

    studies = list(filter(is_study_file, files))
    if studies and (studies != files or len(studies) > 2):
        raise CapprovError("give one or two study files, or CSV files alone")
    result: Any
    if len(studies) == 2:
        comparison = open_study(files[0], root).compare(files[1])
        result, notes = comparison.regions.to_pylist(), comparison.notes
    elif studies:
        notes = (result := open_study(files[0], root).contrasts(draws, seed))["notes"]
    else:
        notes = (result := compare_files(files, draws, seed, encoding))["notes"]
    for note in notes:
        console.print(f"note: {note}")
    describe = _describe_movement if len(studies) == 2 else _describe_contrasts
    print(json.dumps(result, indent=1, allow_nan=False) if as_json else describe(result))


def _describe_movement(rows: list[dict[str, Any]]) -> str:
    parts = []
    for (name,), own in grouped(rows, "benchmark").items():
        counts = [
            f"{sum(r['moved'] for r in of)} of {len(of)} {level}s" for (level,), of in grouped(own, "level").items()
        ]
        moved = sorted((row for row in own if row["moved"]), key=lambda row: (row["level"] == "bin", row["q_value"]))
        cells = [
            [" x ".join(filter(None, [row["topic"], row["format"]])), signed(row["first"]), signed(row["second"]),
             with_interval(row["difference"], row["low"], row["high"]), probability(row["q_value"])]
            for row in moved[:_MOVES_SHOWN]
        ]  # fmt: skip
        title = f"{name}: {listing(counts)} moved by more than noise"
        parts.append(text_table(title, ["", "first", "second", "change", "q"], cells) if cells else title)
    return "\n\n".join([*parts, "Values are in standard deviations of each map without its noise. --json has all."])


def _estimate(found: dict[str, float]) -> str:
    return with_interval(found["value"], found["low"], found["high"])


def _describe_contrasts(result: dict[str, Any]) -> str:
    names = list(result["pearson"])
    parts = [
        text_table(title, ["", *names], [[name, *map(signed, result[kind][name].values())] for name in names])
        for kind, title in (("pearson", "Pearson r"), ("spearman", "Spearman r"))
    ]
    deltas = [
        [name, level, _estimate(found[name]), probability(found[name]["p_value"])]
        for name in names
        for level, found in result["delta"].items()
        if name in found
    ]
    title = "Delta: the mean r among the others minus the mean r to them, with a 95% interval over bins"
    table = text_table(title, ["", "level", "Delta", "p"], deltas)
    parts.append(table if deltas else "Delta needs at least three maps.")
    if any(one["p_value"] is None for found in result["delta"].values() for one in found.values()):
        parts.append(_UNTESTED)
    gaps = [
        [name, label, _estimate(gap)]
        for name in names
        for found in result["gap"].values()
        for label, gap in sorted(found.get(name, {}).items(), key=lambda item: -abs(item[1]["value"]))[:_GAPS_SHOWN]
    ]
    if gaps:
        parts.append(text_table("Largest gaps to the others' mean z (--json has all)", ["", "label", "gap"], gaps))
    heaviest = [
        [
            name,
            f"{result['bins'][name]}",
            signed(result["register_loading"][name]),
            f"{found['topic']} x {found['format']}",
            number(found["variance_share"], ".0%"),
            signed(found["delta_without"]),
        ]
        for name, found in result["leverage"].items()
    ]
    header = ["", "bins", "register loading", "heaviest bin", "its share of variance", "Delta without it"]
    parts.append(text_table("Register and leverage", header, heaviest))
    return "\n\n".join(parts)
