"""The stages that label only as many documents as the sample needs."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from safetensors.numpy import load_file, save_file

from capprov.corpus.hunt import MAX_DOCS, CandidateWriter, Hunt, Reach, first_rows, reach, rounds, slice_count, slice_of
from capprov.corpus.labels import LeftOpen
from capprov.corpus.reserve import reserve_share
from capprov.corpus.sampling import Quotas, bin_quotas
from capprov.graph import STUDY, Facts, Input, Inputs, Partitions, Reader, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import CapprovError, progress
from capprov.schemas.corpus import LABEL_SLICES
from capprov.stages.corpus.dedup import DedupManifest
from capprov.stages.corpus.labelling import Labelling, LabelModels
from capprov.stages.corpus.measuring import Measuring, reading_facts
from capprov.stages.corpus.sources import BATCHES, SourceShards
from capprov.stages.models import ModelShapes
from capprov.store import Output, fingerprint
from capprov.study import Study

_FILL_FILE = "fill.safetensors"
NONE_WITHIN_REACH = "labels.max_docs: no document is within so low a cap. Raise it, or corpus.reserve."


class Order(Inputs):
    """In which order documents are looked at, and how far."""

    unique = Input(DedupManifest)
    listing = Input(SourceShards)
    max_docs = Setting(STUDY.labels.max_docs)
    reserve = Setting(STUDY.corpus.reserve)
    seed = Setting(STUDY.sample.seed)

    @stands_for(unique, listing, max_docs, reserve)
    def _range(self) -> Recipe:
        return {"share": self.reach.share, "slices": self.slices}

    @property
    def documents(self) -> int:
        return self.unique.output.facts["documents"]

    @property
    def slices(self) -> int:
        return slice_count(self.documents)

    @property
    def reach(self) -> Reach:
        return reach(self.max_docs, reserve_share(self.reserve, self.listing.output.facts["bytes"]), self.documents)


class LabelCandidates(Stage):
    """The documents that may be labelled.

    A batch's first copies that come early enough in priority to be labelled, with all that a model needs of them.
    """

    name = "label_candidates"
    partitions = BATCHES
    after = (ModelShapes,)
    only_if = STUDY.labels.only_sample

    measuring = Uses(Measuring)
    order = Uses(Order)

    def build(self, out: Path) -> Facts:
        labelling, order = self.measuring.labelling, self.order
        topics, formats = (
            LeftOpen() if name in labelling.by_model else labelling.labeller(name) for name in ("topic", "format")
        )
        batch, enricher = self.measuring.open(topics, formats)
        rows = first_rows(self.measuring.first_copies, order.seed, order.reach.share)
        writer = CandidateWriter(enricher, order.seed, order.slices, labelling.url_paths, bool(labelling.by_model))
        with progress(f"Measuring {self.key}", total := sum(map(len, rows.values())), "documents") as advance:
            writer.write(batch, rows, order.reach.share, out, advance)
        sizes = Counter[int]()
        for path in out.iterdir():
            sizes[slice_of(path.name)] += pq.read_metadata(path).num_rows
        by_slice = [sizes[number] for number in range(max(sizes, default=-1) + 1)]
        return {"documents": total, "by_slice": by_slice} | reading_facts(batch, enricher)


def _slice_keys(unique: Reader) -> list[str]:
    return [f"slice-{number:04d}" for number in range(slice_count(unique.output.facts["documents"]))]


SLICES = Partitions("priority_slices", _slice_keys, found_by=DedupManifest)


class Wanted(Inputs):
    """What fills a bin."""

    docs_per_bin = Setting(STUDY.sample.docs_per_bin)
    tokens_per_bin = Setting(STUDY.sample.tokens_per_bin)
    proportional_docs = Setting(STUDY.sample.proportional_docs)
    min_tokens = Setting(STUDY.sample.min_tokens)

    def quotas(self, bins: int) -> Quotas:
        return bin_quotas(self.declared_part(STUDY.sample), [0] * bins)


def fill_of(slices: list[Output], bins: int) -> np.ndarray:
    return sum((load_file(output.file(_FILL_FILE))["fill"] for output in slices), np.zeros(bins, np.int64))


class LabelSlices(Stage):
    """Topics and formats, until the bins are full.

    One row for each document that was looked at in one range of priorities, with its labels and token count.
    """

    name = "label_slices"
    tables = {"label_slices": LABEL_SLICES}
    partitions = SLICES
    limits = (SLICES,)

    candidates = Input(LabelCandidates)
    labelling = Uses(Labelling, through=candidates)
    order = Uses(Order, through=candidates)
    full = Uses(Wanted)

    @stands_for(candidates)
    def _place(self) -> Recipe:
        """The earlier slices follow from the same."""
        candidates = self.candidates.cached("addresses", lambda: fingerprint(self.candidates.outputs))
        return {"candidates": candidates, "cap": self.order.reach.documents, "slice": self.key}

    @classmethod
    def uses_gpu(cls, study: Study) -> bool:
        return LabelModels.enabled(study)

    @classmethod
    def most_rounds(cls, study: Study) -> int:
        """A slice holds at least half of its largest size."""
        return len(list(rounds(2 * slice_count(study.labels.max_docs or MAX_DOCS))))

    def _rounds(self) -> list[range]:
        return list(rounds(math.ceil(self.order.reach.share * self.order.slices)))

    def _fill(self, keys: list[str]) -> np.ndarray:
        return fill_of([self.sibling(key) for key in keys], self.labelling.taxonomy.size)

    def wanted(self, keys: list[str]) -> list[str]:
        """Up to the first round that is not yet done, or that filled the last bin."""
        fill, quotas = self._fill([]), self.full.quotas(self.labelling.taxonomy.size)
        for own in self._rounds():
            try:
                fill += self._fill(keys[own.start : own.stop])
            except CapprovError:
                break
            if (fill >= quotas.amounts).all():
                break
        return keys[: own.stop]

    def build(self, out: Path) -> Facts:
        labelling, keys, batches = self.labelling, _slice_keys(self.order.unique), self.candidates.outputs
        number, taxonomy = keys.index(self.key), labelling.taxonomy
        earlier = self._fill(keys[: next(own.start for own in self._rounds() if number in own)])
        shelf = [self.order.seed, self.order.slices, number]
        models = {name: labelling.shelved_labeller(name, shelf) for name in labelling.by_model}
        quotas = self.full.quotas(taxonomy.size)
        hunt = Hunt(taxonomy, quotas, self.full.min_tokens, models, labelling.shares_a_model, earlier.copy())
        files = [batch.file(name) for batch in batches for name in batch.names if slice_of(name) == number]
        before, through = (sum(sum(one.facts["by_slice"][:end]) for one in batches) for end in (number, number + 1))
        with progress(f"Labelling {self.key}", through - before, "documents") as advance:
            facts = hunt.label_slice(files, before, self.order.reach.documents, out / f"{self.name}.parquet", advance)
        save_file({"fill": hunt.fill - earlier}, out / _FILL_FILE)
        return facts | {"open_bins": int((hunt.fill < quotas.amounts).sum())}
