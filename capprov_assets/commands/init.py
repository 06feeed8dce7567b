"""`capprov init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from capprov import CapprovError
from capprov.files.writing import write_text
from capprov.messages import console
from capprov.stages.example import STUDY_FILE
from capprov_assets.commands.options import EncodingOption

_STUDY = Path("study.yaml")
_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M"


def init(
    study: Annotated[Path, typer.Argument(metavar="[STUDY]", help="The file to write, or its folder.")] = _STUDY,
    corpus: Annotated[list[str] | None, typer.Option(help="A file, folder or quoted glob. Repeat for more.")] = None,
    model: Annotated[str | None, typer.Option(help="The model trained on it, for maps: a Hub id or a folder.")] = None,
    query_model: Annotated[str | None, typer.Option(help="Another model to answer the benchmarks.")] = None,
    benchmark: Annotated[
        list[str] | None, typer.Option(help="Your file, a built-in kind, or KIND=PATH. Repeat for more.")
    ] = None,
    behaviour: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Examples of a behaviour to trace. Repeat for more.")
    ] = None,
    group_by: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Map over this field, or `folder`. Twice for two axes.")
    ] = None,
    clusters: Annotated[
        int | None, typer.Option(metavar="N", min=2, max=100, help="Map over this many clusters of embeddings.")
    ] = None,
    text_field: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Where a record has its text, chat or token ids, if not found.")
    ] = None,
    encoding: EncodingOption = None,
    example: Annotated[bool, typer.Option("--example", help="Copy the synthetic example's study instead.")] = False,
) -> None:
    """Write a commented study. Without a model it only forecasts and mixes. Other missing inputs get samples."""
    from capprov.starter.study_file import starter_files

    if study.is_dir() or not study.suffix:
        study /= _STUDY
    own_inputs = corpus or benchmark or behaviour or query_model or encoding or group_by or clusters or text_field
    if example and (own_inputs or model):
        raise CapprovError("--example generates its own corpus, model and benchmarks")
    if not (model or corpus):
        model = _SMALL_MODEL
    if query_model and not model:
        raise CapprovError("--query-model needs --model, the one that was trained on the corpus")
    if example:
        files = {study: STUDY_FILE.read_text()}
    else:
        files = starter_files(
            study,
            corpus or [],
            model,
            query_model,
            benchmark or [],
            encoding,
            group_by or [],
            clusters,
            text_field,
            behaviour or [],
        )
    for path, text in files.items():
        if path.exists() and (path == study or path.read_bytes() != text.encode()):
            raise CapprovError(f"{path} exists. Name another study file, or remove it.")
    for path, text in files.items():
        write_text(path, text)
        print(path)
    named = shlex.quote(str(study))
    then = f"run {named}" if model else f"mix {named} --target NAME --tokens N"
    console.print(f"Next: capprov plan {named}, then capprov {then}")
