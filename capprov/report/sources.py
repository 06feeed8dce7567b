"""The single documents that a verdict names, where a few stand out from all the others."""

from collections import Counter

from scipy import stats

from capprov.messages.secrets import masked
from capprov.report.effects import in_items, unlearnt
from capprov.report.regions import LISTED
from capprov.report.sections import ReportInputs
from capprov.report.wording import clustering, listing, number
from capprov.schemas.rows import Row

_LEAST_SD, _LEAST_EFFECT, _CHANCE = 4, 0.05, 0.001


def named_documents(inputs: ReportInputs, name: str) -> list[Row]:
    """The top by exact score, if the first is far above the rest and not negligible.

    Some document always resembles a benchmark, so there they must also lie together in one bin.
    """
    is_behaviour = inputs.study.query_sets[name].behaviour
    left_out = set() if is_behaviour else {row["doc_id"] for row in inputs.rows("left_out_documents")}
    rows = [row for row in inputs.rows("exact_scores", benchmark=name) if row["doc_id"] not in left_out]
    top = sorted((row for row in rows if row["score"] > 0), key=lambda row: (-row["score"], row["doc_id"]))
    if not (top := top[: inputs.study.attribution.top_k]) or unlearnt(inputs, name):
        return []
    (scores,) = inputs.rows("score_summaries", benchmark=name)
    # Among few documents, no score can be many standard deviations from their mean.
    least_sd = min(_LEAST_SD, scores["doc_count"] ** 0.5 / 3)
    stands_out = top[0]["score"] > scores["mean_score"] + least_sd * (scores["sd"] or 0)
    is_large = (in_items(inputs, name, top[0]["score"]) or 1) >= _LEAST_EFFECT
    return top if stands_out and is_large and (is_behaviour or _lie_together(inputs, top)) else []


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
    return f"They score {number(last, '.0%')} to {number(first, '.0%')} of what the examples do for each other."
