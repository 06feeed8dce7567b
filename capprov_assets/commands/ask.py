"""`capprov ask`."""

import sys
from typing import Annotated

import pyarrow as pa
import typer

from capprov import CapprovError, open_study
from capprov.files.writing import CsvWriter
from capprov.messages import console
from capprov.report.wording import bin_name, clustering, number, text_table
from capprov.study.taxonomy import Taxonomy
from capprov_assets.commands.options import EncodingOption, RootOption, study_and_rest

_PASSAGE_WIDTH = 160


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
