"""`capprov compare`."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from capprov.messages import console
from capprov.report.wording import number, probability, signed, with_interval
from capprov_assets.commands.options import EncodingOption

_GAPS_SHOWN = 3
_ASSUMES = (
    "p is the paper's permutation test. It assumes independent bins and equally noisy maps, and is too small when\n"
    "noise moves whole topics or formats, or one map is noisier. These files hold no measure of noise."
)


def compare(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="CSVs with topic_label, format_label, and zscore or mean_score, as `export --what bins` writes them.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    draws: Annotated[int, typer.Option(min=100, help="Bootstrap draws and permutations.")] = 10_000,
    seed: Annotated[int, typer.Option(min=0, help="Seeds those draws.")] = 0,
    encoding: EncodingOption = None,
) -> None:
    """Contrast statistics over bin-score CSVs, from one study or from different models and corpora."""
    from capprov.analysis.compare import compare_files

    result = compare_files(files, draws, seed, encoding)
    for note in result["notes"]:
        console.print(f"note: {note}")
    print(json.dumps(result, indent=1, allow_nan=False) if as_json else _describe(result))


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, cells)) for cells in zip(header, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
    return "\n  ".join([title, *lines])


def _estimate(found: dict[str, float]) -> str:
    return with_interval(found["value"], found["low"], found["high"])


def _describe(result: dict[str, Any]) -> str:
    names = list(result["pearson"])
    parts = [
        _table(title, ["", *names], [[name, *map(signed, result[kind][name].values())] for name in names])
        for kind, title in (("pearson", "Pearson r"), ("spearman", "Spearman r"))
    ]
    deltas = [
        [name, level, _estimate(found[name]), probability(found[name]["p_value"])]
        for name in names
        for level, found in result["delta"].items()
        if name in found
    ]
    title = "Delta: the mean r among the others minus the mean r to them, with a 95% interval over bins"
    if deltas:
        parts += [_table(title, ["", "level", "Delta", "p"], deltas), _ASSUMES]
    else:
        parts.append("Delta needs at least three maps.")
    gaps = [
        [name, label, _estimate(gap)]
        for name in names
        for found in result["gap"].values()
        for label, gap in sorted(found.get(name, {}).items(), key=lambda item: -abs(item[1]["value"]))[:_GAPS_SHOWN]
    ]
    if gaps:
        parts.append(_table("Largest gaps to the others' mean z (--json has all)", ["", "label", "gap"], gaps))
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
    parts.append(_table("Register and leverage", header, heaviest))
    # ASCII minus signs, so that the numbers paste into other tools.
    return "\n\n".join(parts).replace("−", "-")
