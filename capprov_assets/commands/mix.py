"""`capprov mix`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from capprov import CapprovError, open_study
from capprov.messages import console
from capprov.report.wording import EFFECT_UNITS, signed, text_table
from capprov_assets.commands.options import RootOption, StudyArgument


def mix(
    study: StudyArgument = None,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=WEIGHT]", help="A benchmark or probe. =-1 avoids it. Repeat for more."),
    ] = None,
    tokens: Annotated[str | None, typer.Option(metavar="N", help="The budget, such as 2.5B or 1e6.")] = None,
    max_repeats: Annotated[
        float | None, typer.Option(metavar="R", help="How often a region may be read. Default: 4.")
    ] = None,
    protect: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Keep its predicted effect from being negative.")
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
    from capprov.exports.mixtures import format_named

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
