"""What a run says: its main steps and first rankings, and at the end its failures, verdicts and report."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from capprov.graph.graph import Built, Graph
from capprov.graph.pipeline import WalkResult
from capprov.messages import console, first_few
from capprov.messages.advice import on_this_study, study_arguments
from capprov.report.regions import LISTED
from capprov.report.wording import bin_name, text_table
from capprov.schemas import grouped
from capprov.stages import DEFAULT_ROOT
from capprov.stages.analysis.matrices import BinMatrices
from capprov.stages.corpus.words import StoredCounts, WordCounts
from capprov.store import Output
from capprov.store.ledger import report_folder

_MOST_FACTS = 6
_SLOW_SECONDS = 5
_Ranking = tuple[str, list[str]]
"""A benchmark's name, and those of its regions, the most helpful first."""


def ranking_after(stage: str, graph: Graph) -> str:
    """What the stage `word_counts` or `bin_matrices` has found. It is empty if there is nothing to rank."""
    if stage == WordCounts.name:
        title, rankings = "By word counts alone, the regions that help", _by_words(graph)
    else:
        title, rankings = "By gradients, before any test for noise, the regions that help", _by_gradients(graph)
    rows = [
        [name, "; ".join(regions[:shown]), "; ".join(regions[::-1][:shown])]
        for name, regions in rankings
        if (shown := min(len(regions) // 2, LISTED))
    ]
    return text_table(title, ["", "most", "least"], rows) if rows else ""


def _by_words(graph: Graph) -> Iterator[_Ranking]:
    """Along the first axis, by the forecast loss of a model that is trained on one region alone."""
    counts, taxonomy = StoredCounts(graph.output(WordCounts.name)), graph.study.taxonomy
    bins, axis = np.arange(taxonomy.size), taxonomy.topics if len(taxonomy.topics) > 1 else taxonomy.formats
    words = sparse.csr_array((counts.words.astype(float), (bins, bins // (taxonomy.size // len(axis)))))
    counted = np.flatnonzero(words.sum(0))
    for name in (name for name in counts.names if len(counted) > 1 and counts.occurrences[name].any()):
        order = counted[np.argsort(counts.model(name, words[:, counted]).losses_alone(), kind="stable")]
        yield name, [axis.labels[place].name for place in order]


def _by_gradients(graph: Graph) -> Iterator[_Ranking]:
    """Bins, by their pooled scores. Where too few documents allow no pooling, by their mean scores."""
    bins = grouped(graph.output(BinMatrices.name).table("bin_matrices").to_pylist(), "benchmark")
    for name in graph.study.benchmarks:
        own = [row for row in bins[name,] if row["doc_count"] > row["left_out"]]
        own.sort(key=lambda row: (row["pooled_score"] or 0, row["mean_score"]), reverse=True)
        yield name, [bin_name(graph.study.taxonomy, row) for row in own]


def tally(result: WalkResult) -> str:
    reused = [built.reused for outputs in result.outputs.values() for built in outputs]
    if result.failures or not all(reused):
        return f"Built {reused.count(False):,} outputs and reused {reused.count(True):,}."
    return f"Recomputed nothing: all {len(reused):,} outputs were reused."


def problems(result: WalkResult) -> str:
    """Each cause once, with the partitions that it struck."""
    struck = defaultdict(list)
    for failure in result.failures:
        struck[failure.stage, failure.cause].append(failure.key)
    lines = [f"{stage}{bracketed(keys)}: {cause}" for (stage, cause), keys in struck.items()]
    if result.blocked:
        lines.append(f"Not reached: {first_few(list(result.blocked))}.")
    return "\n".join([*lines, "Run again to build only what failed or is missing."])


def bracketed(keys: list[str]) -> str:
    return f"[{first_few(keys)}]" if any(keys) else ""


def print_stage(graph: Graph, name: str, outputs: list[Built], seconds: float) -> None:
    """Prints a line for a stage that has an asset's name or that was slow. The others pass in silence."""
    if not (built := [one.output for one in outputs if not one.reused]):
        return
    if graph.stage(name).asset == name or seconds >= _SLOW_SECONDS:
        count = f"{len(built):,} built" if built[0].key else "built"
        count += f" and {len(outputs) - len(built):,} reused" if len(built) < len(outputs) else ""
        facts = built[0].facts if len(built) == 1 else _rates(built)
        console.print(_line(f"{name}: {count} in {seconds:.1f} s", {**_rows(built), **facts}))
    if name == BinMatrices.name or (name == WordCounts.name and graph.study.model):
        console.print(ranking_after(name, graph))


def _rows(outputs: list[Output]) -> dict[str, int]:
    """Counts the rows of the stage's first table."""
    counts = [next(iter(output.receipt["rows"].values())) for output in outputs if output.receipt["rows"]]
    return {"rows": sum(counts)} if counts else {}


def _rates(outputs: list[Output]) -> dict[str, float]:
    """Each `..._per_second` fact, averaged over the partitions by the time that they took."""
    timed = defaultdict(list)
    for output in outputs:
        for name, rate in output.facts.items():
            if name.endswith("_per_second") and rate:
                timed[name].append((rate, max(output.receipt["seconds"], 1e-3)))
    return {name: sum(r * s for r, s in pairs) / sum(s for _, s in pairs) for name, pairs in timed.items()}


def _line(head: str, facts: dict[str, Any]) -> str:
    numbers = [(name, value) for name, value in facts.items() if type(value) in (int, float) and value]
    shown = [pair for place, pair in enumerate(numbers) if place < _MOST_FACTS or pair[0].endswith("_per_second")]
    parts = [f"{name.replace('_', ' ')} {value:{',.0f' if abs(value) >= 100 else '.3g'}}" for name, value in shown]
    return f"{head} ({', '.join(parts)})" if parts else head


def closing_words(graph: Graph, complete: Collection[str]) -> list[str]:
    """What these finished stages announce, such as the verdicts, and the paths of their pages."""
    names = [name for name in graph.stages if name in complete]
    lines = [_announcement(graph.outputs(name)[-1]) for name in names if graph.stage(name).announces]
    if WordCounts.name in names and not graph.study.model:
        lines.append(ranking_after(WordCounts.name, graph))
    pages = [f"Report: {url}" for name in names for url in copy_pages(graph, name)]
    return [on_this_study(line, *study_place(graph)) for line in lines] + pages


def study_place(graph: Graph) -> tuple[str, str]:
    """The study's file and root as one types them in this folder. The example and the default root are empty."""
    file, root = (str(path or "").removeprefix(f"{Path.cwd()}/") for path in (graph.file, graph.store.files.url))
    return file, "" if root == DEFAULT_ROOT and not os.environ.get("CAPPROV_ROOT") else root


def _announcement(output: Output) -> str:
    """Markdown that holds users' text is full of escapes, so such a stage also writes plain text."""
    if "summary.txt" in output.names:
        return "\n" + output.file("summary.txt").read_text(encoding="utf-8")
    return output.file("summary.md").read_text(encoding="utf-8").strip()


def copy_pages(graph: Graph, name: str) -> list[str]:
    """Renews the copies in `reports/` of a stage's pages, and gives each one's path."""
    if not (pages := graph.stage(name).pages):
        return []
    folder = report_folder(graph.ledger, output := graph.output(name), pages[0])
    ending = f'<template id="study-arguments">{escape(study_arguments(*study_place(graph)))}</template>'.encode()
    for page in pages:
        content = output.file(page).read_bytes()
        names_study = b" STUDY " in content and graph.study.report.include_documents  # never in a page for publishing
        graph.store.files.write(f"{folder}/{page}", content + ending * names_study)
    return [f"{graph.store.files.url}/{folder}/{page}" for page in pages]
