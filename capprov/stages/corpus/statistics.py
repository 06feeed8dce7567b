"""The stage that describes the corpus."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from capprov.corpus import statistics
from capprov.files.database import connect
from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.schemas import corpus as schemas
from capprov.schemas import write_table
from capprov.store.recipes import Recipe


class CorpusStatistics(Stage):
    """One row for each bin, with its documents and tokens in the corpus and its fill under each kind of draw."""

    name = "corpus_statistics"
    deps = ("corpus_manifest", "working_set_manifest")
    tables = {
        "corpus_bins": schemas.CORPUS_BINS,
        "corpus_summary": schemas.CORPUS_SUMMARY,
        "corpus_marginals": schemas.CORPUS_MARGINALS,
        "corpus_extreme_bins": schemas.CORPUS_EXTREME_BINS,
        "corpus_lengths": schemas.CORPUS_LENGTHS,
    }

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {
            "corpus": pipeline.output("corpus_manifest"),
            "sample": pipeline.study.sample.model_dump(exclude={"wave_size"}),
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        taxonomy, settings, manifests = (
            pipeline.study.taxonomy,
            pipeline.study.sample,
            pipeline.table_files("corpus_manifest"),
        )
        counts = statistics.count_bins(manifests, taxonomy.size, settings.min_tokens)
        sampled = np.zeros(taxonomy.size, np.int64)
        with connect({"plan": pipeline.table_files("sampling_plan")}) as db:
            query = """SELECT bin_id, count(*) FROM plan WHERE "sample" = 'working_set' GROUP BY bin_id"""
            for bin_id, count in db.execute(query).fetchall():
                sampled[bin_id - 1] = count
        quota = settings.docs_per_bin
        if settings.tokens_per_bin or settings.proportional_docs:
            quota = math.ceil(sampled.sum() / np.count_nonzero(counts.eligible))
        stratified, proportional = statistics.compare_fill(counts.eligible, quota)
        lengths = statistics.lengths(manifests)
        summary = {
            "documents": lengths[0]["doc_count"],
            "binned_documents": int(counts.documents.sum()),
            "bins": taxonomy.size,
            "empty_bins": int((counts.documents == 0).sum()),
            "gini_documents": statistics.gini(counts.documents),
            "gini_tokens": statistics.gini(counts.tokens),
            "effective_bins_documents": statistics.effective_bins(counts.documents),
            "effective_bins_tokens": statistics.effective_bins(counts.tokens),
            "median_tokens": lengths[0]["median"],
            "fill_quota": quota,
            "full_bins_stratified": int((stratified >= quota).sum()),
            "full_bins_proportional": int((proportional >= quota).sum()),
            "empty_bins_stratified": int((stratified == 0).sum()),
            "empty_bins_proportional": int((proportional == 0).sum()),
        }
        topics, formats = zip(*taxonomy.bins, strict=True)
        bins: dict[str, Any] = {"topic": topics, "format": formats, "bin_id": range(1, taxonomy.size + 1)}
        bins |= {"doc_count": counts.documents, "token_count": counts.tokens, "eligible": counts.eligible}
        bins |= {"sampled": sampled, "stratified": stratified, "proportional": proportional}
        tables: dict[str, Any] = {
            "corpus_bins": bins,
            "corpus_summary": [{"statistic": name, "value": float(value)} for name, value in summary.items()],
            "corpus_marginals": statistics.marginals(counts, taxonomy),
            "corpus_extreme_bins": statistics.extreme_bins(counts, taxonomy),
            "corpus_lengths": lengths,
        }
        for name, data in tables.items():
            write_table(out / f"{name}.parquet", data, self.tables[name])
        return summary
