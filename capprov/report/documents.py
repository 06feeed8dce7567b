"""Single documents: those that a verdict names, the strongest with their passages, and those that a cell lists."""

from collections import Counter
from typing import Any

from scipy import stats

from capprov.messages.secrets import masked, masked_url
from capprov.report.regions import LISTED, in_items, unlearnt
from capprov.report.sections import Block, Columns, Folded, Marked, ReportInputs, Section, Table, tabulate
from capprov.report.wording import clustering, listing, number, span, unread_text
from capprov.schemas import Row, grouped

MOST_ENTRIES, MOST_TEXT = 16_000, 4_000_000
"""Past these, cells list fewer documents and shorter excerpts, so that the page stays small enough to mail."""
_LONGEST_URL = 200
_STRONGEST = 10
_LEAST_DEVIATIONS, _SHARE_OF_BEST, _LEAST_EFFECT, _CHANCE = 8, 0.25, 0.05, 0.001


def _cut(text: str, length: int) -> str:
    text = masked(text)
    return text if len(text) <= length + 1 else f"{text[:length]}…"


def _strongest_documents(inputs: ReportInputs, name: str) -> list[Block]:
    """Only where they were scored without the sketch, which decides most of a single document's score."""
    rows = sorted(inputs.rows("exact_scores", benchmark=name), key=lambda row: (-row["score"], row["doc_id"]))
    if not rows or not inputs.study.report.include_documents:
        return []
    copies = {row["doc_id"] for row in inputs.rows("contamination", benchmark=name)}
    columns: Columns = [
        ("Score", "{score:+.2g}"),
        ("Bin", inputs.bin_name),
        ("Document", lambda row: masked(row["doc_id"]) + " (holds a benchmark item)" * (row["doc_id"] in copies)),
        ("It starts", lambda row: _cut(row["excerpt"], inputs.study.report.excerpt_chars)),
    ]
    note = f"The {len(rows):,} strongest candidates, for and against, were scored again without the sketch."
    shown = [row for row in rows if row["score"] > 0][: min(_STRONGEST, inputs.study.attribution.top_k)]
    return [tabulate("The most supporting documents", columns, shown, note)]


def _marked_documents(inputs: ReportInputs, name: str) -> list[Marked]:
    marked, copies = [], {row["doc_id"] for row in inputs.rows("contamination", benchmark=name)}
    for rows in grouped(inputs.rows("passages", benchmark=name), "doc_id").values():
        whole = sum(abs(row["part"]) for row in rows) or 1
        title = f"{rows[0]['place']}. {inputs.bin_name(rows[0])} · {masked(rows[0]['doc_id'])}"
        title += " (holds a benchmark item)" * (rows[0]["doc_id"] in copies)
        marked.append(Marked(title, [(masked(row["text"]), row["part"] / whole) for row in rows]))
    return marked


def documents_section(inputs: ReportInputs) -> Section:
    blocks: list[Block] = [
        Folded(name, own, name == next(iter(inputs.study.benchmarks)), f"documents-{inputs.stem(name)}")
        for name in inputs.study.benchmarks
        if (own := list[Block](_marked_documents(inputs, name)) + _strongest_documents(inputs, name))
    ]
    if inputs.rows("passages"):
        key = (
            "These are each benchmark's highest-scoring documents, as far as the model read them. Red passages with a "
            "solid line support the benchmark, and blue ones with a dotted line oppose it. After each is its share of "
            "the document's pull. One document is far weaker evidence than a region."
        )
        blocks.insert(0, key)
    return Section("documents", "Which documents and passages carry it?", [], blocks, "The top documents")


def cell_documents(inputs: ReportInputs) -> dict[str, Any]:
    """`cells` lists (query set, bin, side, score, position in `documents`, contamination)."""
    rows = inputs.rows("bin_documents") if inputs.study.report.include_documents else []
    at_place, places = Counter(row["place"] for row in rows), 1
    while at_place[places + 1] and sum(at_place[place] for place in range(places + 2)) <= MOST_ENTRIES:
        places += 1
    kept = [row for row in rows if row["place"] <= places]
    documents = {row["doc_id"]: row for row in kept}
    positions = {doc_id: position for position, doc_id in enumerate(documents)}
    length = MOST_TEXT // max(len(documents), 1)
    copies: dict[tuple[str, str], str] = {}
    for row in sorted(inputs.rows("contamination"), key=lambda row: row["with_answer"]):
        copies[row["benchmark"], row["doc_id"]] = "question and answer" if row["with_answer"] else "question"
    sets, cells = inputs.study.query_sets, []
    exact = {(row["benchmark"], row["doc_id"]) for row in inputs.rows("exact_scores")}
    for row in kept:
        name = row["benchmark"]
        copy = copies.get((name, row["doc_id"])) or copies.get((sets[name].variant_of or name, row["doc_id"]))
        kind = " exactly" if (name, row["doc_id"]) in exact else " by the sketch" if exact else ""
        cells.append(
            [name, row["bin_id"], row["side"], number(row["score"], "+.2g") + kind, positions[row["doc_id"]], copy]
        )
    return {
        "cells": cells,
        "documents": [
            [masked(doc_id), _cut(masked_url(row["url"] or ""), _LONGEST_URL), _cut(row["excerpt"], length)]
            for doc_id, row in documents.items()
        ],
        "shortened": len(kept) < len(rows) or any(len(row["excerpt"]) > length + 1 for row in kept),
    }


def named_documents(inputs: ReportInputs, name: str) -> list[Row]:
    """Those of the top by exact score that are far above the median, near the best, and not negligible.

    Some document always resembles a benchmark, so there they must also lie together in one bin.
    """
    is_behaviour = inputs.study.query_sets[name].behaviour
    left_out = {row["doc_id"] for row in inputs.rows("left_out_documents") if row["copy_of"] or not is_behaviour}
    rows = [row for row in inputs.rows("exact_scores", benchmark=name) if row["doc_id"] not in left_out]
    if not rows or unlearnt(inputs, name):
        return []
    rows.sort(key=lambda row: (-row["score"], row["doc_id"]))
    (scores,) = inputs.rows("score_summaries", benchmark=name)
    median = scores["median_score"]
    lead = max(_LEAST_DEVIATIONS * scores["median_deviation"], _SHARE_OF_BEST * (rows[0]["score"] - median))
    top = [row for row in rows[: inputs.study.attribution.top_k] if row["score"] > max(median + lead, 0)]
    top = [row for row in top if (in_items(inputs, name, row["score"]) or 1) >= _LEAST_EFFECT]
    return top if top and (is_behaviour or _lie_together(inputs, top)) else []


def culprits_table(inputs: ReportInputs, name: str) -> Table | None:
    """For a terminal: the documents that a behaviour's verdict names, if they may be shown."""
    is_shown = inputs.study.benchmarks[name].behaviour and inputs.study.report.include_documents
    rows = [
        [
            f"{place}",
            masked(row["doc_id"]),
            inputs.bin_name(row),
            number(row["score"], "+.2g"),
            _cut(row["excerpt"], 90),
        ]
        for place, row in enumerate(named_documents(inputs, name)[:_STRONGEST] if is_shown else [], 1)
    ]
    return Table(name, ["rank", "document", inputs.say("bin"), "score", "it starts"], rows) if rows else None


def partly_read(inputs: ReportInputs, name: str) -> str:
    (scores,) = inputs.rows("score_summaries", benchmark=name)
    return unread_text(scores["most_tokens"], inputs.study.attribution.max_tokens)


def _lie_together(inputs: ReportInputs, top: list[Row]) -> bool:
    sizes = {row["bin_id"]: row["sampled"] for row in inputs.rows("corpus_bins") if row["sampled"]}
    [(bin_id, most)] = Counter(row["bin_id"] for row in top).most_common(1)
    chance = stats.hypergeom.sf(most - 1, sum(sizes.values()), sizes[bin_id], len(top))
    return 2 * most >= len(top) and bool(chance * len(sizes) < _CHANCE)


def documents_text(inputs: ReportInputs, top: list[Row]) -> str:
    where = clustering(list(map(inputs.bin_name, top)))
    if not inputs.study.report.include_documents:
        return f"A few documents stand out. {where}"
    return f"Documents: {listing((masked(row['doc_id']) for row in top), LISTED)}. {where}"


def documents_effect(inputs: ReportInputs, name: str, top: list[Row]) -> str:
    first, last = (in_items(inputs, name, row["score"]) for row in (top[0], top[-1]))
    if first is None:
        return "Its size is unknown, since that takes several examples that score for each other."
    subject = "It scores" if len(top) == 1 else "They score"
    return f"{subject} {span([first, last or first], '.0%')} of what the examples do for each other."
