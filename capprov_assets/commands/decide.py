"""The commands that say what to train on: which mixture, which data set and which documents."""

import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import pyarrow as pa
import typer

from capprov import CapprovError, open_study
from capprov.files.writing import CsvWriter
from capprov.messages import console
from capprov.mixing.trainers import format_named
from capprov.report.wording import (
    EFFECT_UNITS,
    bin_name,
    clustering,
    count,
    listing,
    number,
    signed,
    text_table,
    with_interval,
)
from capprov.schemas import grouped
from capprov.study.taxonomy import Taxonomy
from capprov_assets.commands.options import EncodingOption, JsonOption, RootOption, StudyArgument, study_and_rest

_PASSAGE_WIDTH = 160


def forecast(
    study: Annotated[Path, typer.Argument(metavar="STUDY", help="The study file. It needs no model.")],
    mixtures: Annotated[str, typer.Argument(metavar="MIXTURES.csv", help="A column `run`, and each region's shares.")],
    runs: Annotated[
        str | None, typer.Option(metavar="LOSSES.csv", help="Four or more of your runs: `run`, and each loss.")
    ] = None,
    encoding: EncodingOption = None,
    root: RootOption = None,
) -> None:
    """Print each benchmark's loss for a new model under each mixture. It counts words, and takes no gradient."""
    made = open_study(study, root).forecast(mixtures, runs, encoding)
    CsvWriter(sys.stdout, made.losses.column_names).add_table(made.losses)
    cells = [
        [name, f"{trained:,}", number(error, ".3g"), signed(spearman), signed(without_runs)]
        for name, trained, spearman, error, without_runs in map(dict.values, made.fits.to_pylist())
    ]
    if cells:
        header = ["", "runs", "typical error", "Spearman", "from words alone"]
        console.print(text_table("How well each run is predicted when it is left out", header, cells))
    console.print(*made.notes, sep="\n")


def mix(
    study: StudyArgument = None,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=WEIGHT]", help="A benchmark or probe. =-1 avoids it. Repeat for more."),
    ] = None,
    tokens: Annotated[str | None, typer.Option(metavar="N", help="The budget, such as 2.5B or 1e6.")] = None,
    max_repeats: Annotated[
        float | None, typer.Option(metavar="R", help="How often a text may be read. Default: 4.")
    ] = None,
    protect: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A benchmark or probe that must not be predicted to lose.")
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="bin (the default), topic (the first axis) or format.")
    ] = None,
    training: Annotated[
        str | None, typer.Option(metavar="KIND", help="continued (the default if the study has a model), or new.")
    ] = None,
    mixture: Annotated[str | None, typer.Option(metavar="NAME", help="In place of those: one of the study's.")] = None,
    format: Annotated[
        str, typer.Option(metavar="F", help="csv, olmo-core, megatron, levanter or weborganizer.")
    ] = "csv",
    out: Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Default: stdout.")] = None,
    documents: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the training data to this new folder, in that format.")
    ] = None,
    sequence_length: Annotated[
        int | None,
        typer.Option(metavar="N", help="The trainer's. Regions too small for it share a file. Default: 4096."),
    ] = None,
    root: RootOption = None,
) -> None:
    """Weights to train on: by the maps for more training of this model, or by word counts for a new one."""
    pipeline, format = open_study(study, root), format_named(format)
    options = {"max_repeats": max_repeats, "protect": protect, "by": by, "training": training}
    given = {name: value for name, value in options.items() if value is not None}
    if mixture and (given or target or tokens):
        raise CapprovError("--mixture takes its targets, budget and limits from the study, so give none here")
    if mixture:
        made = pipeline.mixture(mixture)
    elif target and tokens:
        made = pipeline.mix(_weighted(target, pipeline.study.query_sets), tokens, **given)  # type: ignore[arg-type]
    else:
        raise CapprovError(f"give --tokens, and a --target from: {', '.join(pipeline.study.query_sets)}")
    effects = [
        [row["benchmark"], row["role"] or "", "too noisy" if row["too_noisy"] else signed(row["effect"])]
        for row in made.effects.to_pylist()
    ]
    title = f"Predicted effect: {EFFECT_UNITS[made.settings.training]}"
    console.print(text_table(title, ["", "role", "change"], effects), *made.notes, sep="\n")
    text = made.export(format, documents, sequence_length, out)
    if not out:
        print(text, end="")


def _weighted(arguments: list[str], known: Collection[str]) -> dict[str, str]:
    """A name may hold an equals sign itself."""
    targets: dict[str, str] = {}
    for argument in arguments:
        name, _, weight = (argument, "", "1") if argument in known or "=" not in argument else argument.rpartition("=")
        if name in targets:
            raise CapprovError(f"--target {name} is given twice")
        targets[name] = weight
    return targets


def score(
    arguments: Annotated[
        list[str], typer.Argument(metavar="[STUDY] FILES...", help="Each file, folder or quoted glob is one data set.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Ending in .csv or .parquet.")],
    text_field: Annotated[str | None, typer.Option(metavar="PATH", help="Default: that of the corpus.")] = None,
    id_field: Annotated[
        str | None, typer.Option(metavar="PATH", help="Default: that of the corpus, or else the hash of the text.")
    ] = None,
    as_json: JsonOption = False,
    root: RootOption = None,
) -> None:
    """Score documents that are not in the corpus against the study's benchmarks, and compare data sets."""
    from capprov.operations.new_documents import Pattern

    study, files = study_and_rest(arguments, "FILES")
    rows = open_study(study, root).score(list(map(Pattern, files)), out, text_field, id_field).summary.to_pylist()
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    header = ["", "documents", "too short", "mean score", "mean percentile", "lead over the first"]
    for (name,), own in grouped(rows, "benchmark").items():
        cells = [
            [
                row["data_set"],
                f"{row['documents']:,}",
                f"{row['too_short']:,}",
                with_interval(row["mean_score"], row["low"], row["high"], "+.3g"),
                number(row["mean_percentile"], ".1f"),
                with_interval(row["lead"], row["lead_low"], row["lead_high"], "+.3g"),
            ]
            for row in own
        ]
        width = len(header) - (len(cells) == 1)
        print(text_table(name, header[:width], [row[:width] for row in cells]), end="\n\n")
    print("Intervals are at 95%, over documents, queries and projections.")


def ask(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[STUDY [EXAMPLES]]", help="A file of examples, as for a behaviour.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="In place of the file: one prompt.")] = None,
    completion: Annotated[str | None, typer.Option(metavar="TEXT", help="The reply to trace.")] = None,
    top: Annotated[int, typer.Option(metavar="K", help="How many documents to list.")] = 10,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the final list as CSV.")] = False,
    encoding: EncodingOption = None,
    root: RootOption = None,
) -> None:
    """List the documents and passages that most support a reply, and their regions. It changes no study."""
    study, files = study_and_rest(arguments, None) if arguments else (None, [])
    if files and not study:
        raise CapprovError(f"give the study before the examples: capprov ask STUDY {files[0]}")
    if len(files) > 1:
        raise CapprovError(f"give one file of examples, and not {len(files)}. Quote a prompt that holds spaces.")
    pipeline = open_study(study, root)
    taxonomy, say = pipeline.study.taxonomy, console.print if as_csv else print

    def show_estimate(table: pa.Table) -> None:
        say(_listed("By the index, while the leading candidates are scored again", table, taxonomy), end="\n\n")
        sys.stdout.flush()

    table = pipeline.ask(files[0] if files else None, prompt, completion, top, encoding, show_estimate)
    if as_csv:
        CsvWriter(sys.stdout, table.column_names).add_table(table)
    else:
        print(_listed("Scored again", table, taxonomy))
    say(clustering([bin_name(taxonomy, row) for row in table.to_pylist()]))


def _listed(title: str, table: pa.Table, taxonomy: Taxonomy) -> str:
    width = 4 if table["passage"].null_count else 5
    cells = [
        [f"{row['place']}", number(row["score"], "+.3g"), row["doc_id"], bin_name(taxonomy, row), row["passage"] or ""]
        for row in table.to_pylist()
    ]
    header = ["", "score", "document", "region", "its strongest passage"]
    return text_table(title, header[:width], [[cell[:_PASSAGE_WIDTH] for cell in row[:width]] for row in cells])


def select(
    target: Annotated[str, typer.Option(metavar="NAME", help="A benchmark, behaviour or probe.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the records and left_out.csv.")],
    study: StudyArgument = None,
    keep: Annotated[str | None, typer.Option(metavar="N", help="Write only the top: a count, or as 5%.")] = None,
    drop: Annotated[str | None, typer.Option(metavar="N", help="Write all but the top and their copies.")] = None,
    root: RootOption = None,
) -> None:
    """Keep or drop the documents that most support a target, and write the original records."""
    made = open_study(study, root).select(target, out, keep, drop)
    reasons = listing(f"{amount:,} as {reason}" for reason, amount in made.left_out.items())
    print(f"Wrote {count(made.written, 'record')} to {out}, ranked by {made.ranked_by}.")
    print(f"Left out: {reasons}. {out / made.table.name} lists them.")
