"""The single documents that a verdict names, where a few stand out from all the others."""

from collections import Counter

from scipy import stats

from capprov.messages.secrets import masked
from capprov.report.effects import in_items, unlearnt
from capprov.report.regions import LISTED
from capprov.report.sections import ReportInputs
from capprov.report.wording import clustering, listing, number, unread_text
from capprov.schemas.rows import Row

_LEAST_DEVIATIONS, _SHARE_OF_BEST, _LEAST_EFFECT, _CHANCE = 8, 0.25, 0.05, 0.001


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
    more = [f"{len(top) - LISTED:,} more"] * (len(top) > LISTED)
    return f"Documents: {listing([*(masked(row['doc_id']) for row in top[:LISTED]), *more])}. {where}"


def documents_effect(inputs: ReportInputs, name: str, top: list[Row]) -> str:
    first, last = (in_items(inputs, name, row["score"]) for row in (top[0], top[-1]))
    if first is None:
        return "Its size is unknown, since that takes several examples that score for each other."
    if len(top) == 1:
        return f"It scores {number(first, '.0%')} of what the examples do for each other."
    return f"They score {number(last, '.0%')} to {number(first, '.0%')} of what the examples do for each other."
