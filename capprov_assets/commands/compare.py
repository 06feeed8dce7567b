"""`capprov compare`."""

import json
from typing import Annotated, Any

import typer

from capprov import CapprovError, open_study
from capprov.messages import console
from capprov.report.wording import listing, number, probability, signed, text_table, with_interval
from capprov.schemas import grouped
from capprov_assets.commands.options import EncodingOption, RootOption, is_study_file

_GAPS_SHOWN, _MOVES_SHOWN = 3, 15
_UNTESTED = (
    "A Delta without a p is untested, and may only show that one map is noisier. The test needs a measure of each\n"
    "map's noise, which CSV files lack: `capprov compare STUDY` has it."
)


def compare(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="One or two study files, or CSVs with topic_label, format_label, and zscore or mean_score, as "
            "`export --what bins` writes them.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    draws: Annotated[int, typer.Option(min=100, help="For contrasts: bootstrap draws and permutations.")] = 10_000,
    seed: Annotated[int, typer.Option(min=0, help="Seeds those draws.")] = 0,
    encoding: EncodingOption = None,
    root: RootOption = None,
) -> None:
    """What moved between two studies of one sample, or contrasts among the maps of one study or of any CSVs."""
    studies = list(filter(is_study_file, files))
    if studies and (studies != files or len(studies) > 2):
        raise CapprovError("give one or two study files, or CSV files alone")
    if len(studies) == 2:
        comparison = open_study(files[0], root).compare(files[1])
        for note in comparison.notes:
            console.print(f"note: {note}")
        rows = comparison.regions.to_pylist()
        print(json.dumps(rows, indent=1, allow_nan=False) if as_json else _describe_movement(rows))
        return
    from capprov.analysis.compare import compare_files

    result = (
        open_study(files[0], root).contrasts(draws, seed) if studies else compare_files(files, draws, seed, encoding)
    )
    for note in result["notes"]:
        console.print(f"note: {note}")
    print(json.dumps(result, indent=1, allow_nan=False) if as_json else _describe(result))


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


def _describe(result: dict[str, Any]) -> str:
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
    if deltas:
        parts.append(text_table(title, ["", "level", "Delta", "p"], deltas))
        if any(one["p_value"] is None for found in result["delta"].values() for one in found.values()):
            parts.append(_UNTESTED)
    else:
        parts.append("Delta needs at least three maps.")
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
