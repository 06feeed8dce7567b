"""`capprov query`: a query as the model reads it."""

import json
from typing import Annotated

import typer

from capprov import open_study
from capprov.operations.query_preview import preview_queries
from capprov_assets.commands.options import RootOption, StudyArgument


def query(
    study: StudyArgument = None,
    benchmark: Annotated[
        str | None, typer.Option("--benchmark", metavar="NAME", help="A benchmark or probe. Default: each of them.")
    ] = None,
    query_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Default: the first queries.")] = None,
    count: Annotated[int, typer.Option("--count", min=1, help="How many queries of each to print.")] = 1,
    tokens: Annotated[bool, typer.Option("--tokens", help="Also list every token.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object for each query.")] = False,
    root: RootOption = None,
) -> None:
    """Print rendered queries. The tokens that carry loss stand between [[ and ]]."""
    for preview in preview_queries(open_study(study, root), benchmark, query_id, count):
        if as_json:
            print(json.dumps(preview))
            continue
        ids, mask = preview["input_ids"], preview["loss_mask"]
        start, end = preview["tokens_cut_from_start"], "text's end" if preview["is_text"] else "reply's end"
        cuts = {"prompt's start": start, end: preview["tokens_cut"] - start}
        cut = "".join(f", {lost} cut from the {where}" for where, lost in cuts.items() if lost)
        print(f"--- {preview['benchmark']}, query {preview['query_id']}: {len(ids)} tokens, {sum(mask)} with loss{cut}")
        print(f"{preview['text_without_loss']}[[{preview['text_with_loss']}]]")
        for token_id, text, loss in zip(ids, preview["tokens"], mask, strict=True) if tokens else ():
            print(f"{token_id:>8}  {'loss' if loss else '-':<4}  {text!r}")
