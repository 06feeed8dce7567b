"""The stages that estimate the sizes of the bins and describe the corpus."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from capprov.corpus import statistics
from capprov.corpus.hunt import first_axis
from capprov.corpus.statistics import BinCounts, count_bins
from capprov.files.database import connect
from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import CapprovError, console
from capprov.schemas import corpus as schemas
from capprov.schemas import read_columns, write_table
from capprov.stages.corpus.enrichment import CorpusManifest
from capprov.stages.corpus.hunt import NONE_WITHIN_REACH, BinQuotas, LabellingOrder, LabelSlices, fill_of
from capprov.stages.corpus.labelling import Labelling
from capprov.stages.corpus.sampling import WorkingSetManifest
from capprov.stages.corpus.sources import BATCHES, SourceShards, folder_scales
from capprov.store import plain
from capprov.study.taxonomy import Taxonomy

_LENGTHS_FILE = "lengths.parquet"


class BinEstimates(Stage):
    """How large each bin is likely to be.

    One row for each bin: its size in the corpus, estimated from the labelled documents, with a 95% interval.
    """

    name = "bin_estimates"
    tables = schemas.BIN_ESTIMATES

    slices = Input(LabelSlices)
    labelling = Uses(Labelling, through=slices)
    order = Uses(LabellingOrder, through=slices)
    full = Uses(BinQuotas, through=slices)

    def build(self, out: Path) -> Facts:
        taxonomy, documents, slices = self.labelling.taxonomy, self.order.documents, self.slices.outputs
        looked_at, ruled_out = (sum(one.facts[name] for one in slices) for name in ("looked_at", "ruled_out"))
        if not looked_at:
            raise CapprovError(NONE_WITHIN_REACH)
        files, first = self.slices.table_files("label_slices"), first_axis(self.labelling.by_model)
        sizes, lengths = statistics.estimate_bins(files, taxonomy, first, documents, self.full.min_tokens)
        write_table(out / _LENGTHS_FILE, lengths, schemas.CORPUS_STATISTICS["corpus_lengths"])
        short = (fill_of(slices, taxonomy.size) < self.full.quotas(taxonomy.size).amounts) & (looked_at < documents)
        facts = {"documents": documents, "looked_at": looked_at, "labelled": looked_at - ruled_out}
        facts |= {"capped": bool(short.any()), "bins_left_short": int(short.sum())}
        bins = _bin_columns(taxonomy) | sizes | {"left_short": short}
        self.write_tables(out, bin_estimates=bins, label_summary=[facts])
        (out / "summary.md").write_text(summary := _summary(facts))
        console.print(summary)
        return facts


def _summary(facts: Facts) -> str:
    seen = "Documents looked at for labels: {looked_at:,} of {documents:,}.".format(**facts)
    if facts["labelled"] < facts["documents"]:
        seen += " Bin sizes are estimates."
    if not facts["capped"]:
        return seen
    return (
        f"{seen} Bins left short by the cap: {facts['bins_left_short']:,}. They are marked `left_short` in the table "
        "`bin_estimates`. To look further, raise `labels.max_docs`."
    )


def _bin_columns(taxonomy: Taxonomy) -> dict[str, Any]:
    topics, formats = zip(*taxonomy.bins, strict=True)
    return {"topic": topics, "format": formats, "bin_id": range(1, taxonomy.size + 1)}


class CorpusStatistics(Stage):
    """How the corpus divides among the bins.

    One row for each bin: its documents and tokens, and how many documents an equal or a proportional sample would take.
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
        """The recipe is that of `working_set_manifest` without its wave size or uniform sample, which fill no bin."""
        recipe = plain(self.plan.recipe(without=[WorkingSetManifest.uniform_sample]))
        del recipe["sample"]["wave_size"], recipe["code"]
        return recipe | {"folder_scales": folder_scales(self.listing)}

    def build(self, out: Path) -> Facts:
        taxonomy, settings = self.taxonomy, self.sample
        manifests = [self.corpus.output.file(f"corpus_manifest/{key}.parquet") for key in BATCHES.keys(self.listing)]
        with connect({"manifest": manifests, "plan": self.plan.table_files("sampling_plan")}) as db:
            drawn = db.sql("""SELECT bin_id - 1 AS place FROM plan WHERE "sample" = 'working_set'""").fetchnumpy()
            if self.estimates.on:
                columns = self.estimates.table("bin_estimates", ["doc_count", "token_count", "eligible"]).columns
                counts = BinCounts(*(column.to_numpy() for column in columns))
                lengths = read_columns(self.estimates.output.file(_LENGTHS_FILE), None).to_pylist()
            else:
                counts, lengths = count_bins(manifests, taxonomy.size, settings.min_tokens), statistics.lengths(db)
        sampled = np.bincount(drawn["place"], minlength=taxonomy.size)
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
        bins = _bin_columns(taxonomy) | {"sampled": sampled, "stratified": stratified, "proportional": proportional}
        bins |= {"doc_count": counts.documents, "token_count": counts.tokens, "eligible": counts.eligible}
        names = self.listing.table("source_shards")["source_file"].to_pylist()
        scales, copies = statistics.file_scales(names, folder_scales(self.listing)), out / "text_copies.parquet"
        self.write_tables(
            out,
            corpus_supply=statistics.supply_rows(manifests, copies, scales, counts, lengths[0], settings.min_tokens),
            corpus_bins=bins,
            corpus_summary=[{"statistic": name, "value": float(value)} for name, value in summary.items()],
            corpus_marginals=statistics.marginals(counts, taxonomy),
            corpus_extreme_bins=statistics.extreme_bins(counts, taxonomy),
            corpus_lengths=lengths,
        )
        return summary
