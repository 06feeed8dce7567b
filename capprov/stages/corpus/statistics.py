"""The stage that describes the corpus."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from capprov.corpus import statistics, supply
from capprov.files.database import connect
from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, stands_for
from capprov.schemas import corpus as schemas
from capprov.stages.corpus.enrichment import CorpusManifest
from capprov.stages.corpus.estimates import BinEstimates, estimated_counts
from capprov.stages.corpus.sampling import WorkingSetManifest
from capprov.stages.corpus.sources import BATCHES, SourceShards, folder_scales
from capprov.store import plain


class CorpusStatistics(Stage):
    """How the corpus divides among the bins.

    One row for each bin, with its documents and tokens in the corpus and its fill under each kind of draw.
    """

    name = "corpus_statistics"
    version = 2
    tables = schemas.CORPUS_STATISTICS

    plan = Input(WorkingSetManifest)
    corpus = Input(CorpusManifest, through=plan)
    listing = Input(SourceShards, through=plan)
    estimates = Input(BinEstimates, optional=True)
    sample = Setting(STUDY.sample, through=plan)
    taxonomy = Setting(STUDY.taxonomy, through=plan)

    @stands_for(plan)
    def _draw(self) -> Recipe:
        """The plan's recipe, less its code's version, its waves and its uniform sample, which change no bin's fill."""
        recipe = plain(self.plan.recipe(without=[WorkingSetManifest.uniform_sample]))
        del recipe["sample"]["wave_size"], recipe["code"]
        return recipe

    @stands_for()
    def _unread(self) -> Recipe:
        return {"folder_scales": folder_scales(self.listing)}

    def build(self, out: Path) -> Facts:
        taxonomy, settings = self.taxonomy, self.sample
        manifests = [self.corpus.output.file(f"corpus_manifest/{key}.parquet") for key in BATCHES.keys(self.listing)]
        if self.estimates.on:
            counts, lengths = estimated_counts(self.estimates)
        else:
            counts = statistics.count_bins(manifests, taxonomy.size, settings.min_tokens)
            lengths = statistics.lengths(manifests)
        sampled = np.zeros(taxonomy.size, np.int64)
        with connect({"plan": self.plan.table_files("sampling_plan")}) as db:
            query = """SELECT bin_id, count(*) FROM plan WHERE "sample" = 'working_set' GROUP BY bin_id"""
            for bin_id, count in db.execute(query).fetchall():
                sampled[bin_id - 1] = count
        quota = settings.docs_per_bin
        if settings.tokens_per_bin or settings.proportional_docs:
            quota = math.ceil(sampled.sum() / np.count_nonzero(counts.eligible))
        stratified, proportional = statistics.compare_fill(counts.eligible, quota)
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
        supply.write_text_copies(manifests, copies := out / "text_copies.parquet")
        names = self.listing.table("source_shards")["source_file"].to_pylist()
        scales = supply.file_scales(names, folder_scales(self.listing))
        self.write_tables(
            out,
            corpus_supply=supply.supply_rows(manifests, copies, scales, counts, lengths[0], settings.min_tokens),
            corpus_bins=bins,
            corpus_summary=[{"statistic": name, "value": float(value)} for name, value in summary.items()],
            corpus_marginals=statistics.marginals(counts, taxonomy),
            corpus_extreme_bins=statistics.extreme_bins(counts, taxonomy),
            corpus_lengths=lengths,
        )
        return summary
