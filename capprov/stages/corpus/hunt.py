"""The stages that label only as many documents as the sample needs."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from safetensors.numpy import load_file, save_file

from capprov.corpus.hunt import MAX_DOCS, Hunt, Reach, candidates, reach, rounds, slice_count, slice_numbers
from capprov.corpus.reserve import reserve_share, within
from capprov.corpus.sampling import Quotas, bin_quotas
from capprov.corpus.writing import key_of_file, pieces_of, split_into_files
from capprov.graph import STUDY, Facts, Input, Inputs, Partitions, Reader, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import CapprovError, progress
from capprov.schemas.corpus import LABEL_SLICES
from capprov.stages.corpus.dedup import DedupManifest, first_copies_file
from capprov.stages.corpus.label_models import LabelModels
from capprov.stages.corpus.labelling import Labelling, Measuring
from capprov.stages.corpus.sources import BATCHES, SourceShards
from capprov.stages.models import ModelShapes
from capprov.store import Output, fingerprint
from capprov.study import Study
from capprov.study.draws import priorities

_FILL_FILE = "fill.safetensors"
NONE_WITHIN_REACH = "labels.max_docs: no document is within so low a cap. Raise it, or corpus.reserve."


class LabellingOrder(Inputs):
    """The order in which documents are labelled under `labels.scope: sample`, and how far labelling may go."""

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

    The documents of a batch of files that come early enough in the draw's order to be labelled, with their texts.
    """

    name = "label_candidates"
    partitions = BATCHES
    after = (ModelShapes,)
    only_if = STUDY.labels.only_sample

    measuring = Uses(Measuring)
    order = Uses(LabellingOrder)

    def build(self, out: Path) -> Facts:
        labelling, order, share = self.measuring.labelling, self.order, self.order.reach.share
        (batch, enricher), sizes = self.measuring.open(left_open=labelling.by_model), Counter[int]()
        firsts = pieces_of(first_copies_file(order.unique, self.key), ["doc_id", "source_file", "source_row"])
        early = (piece.filter(within(priorities(piece["doc_id"], str(order.seed)), share)) for piece in firsts)
        chunks = batch.read_listed(f"Measuring {self.key}", early)
        tables = candidates(chunks, enricher, order.seed, share, labelling.url_paths if labelling.by_model else None)
        for name, rows in split_into_files(tables, lambda own: slice_numbers(own["priority"].to_numpy(), order.slices)):
            pq.write_table(rows, out / name, compression="zstd", write_statistics=False)
            sizes[int(key_of_file(name))] += len(rows)
        facts = {"documents": sizes.total(), "by_slice": [sizes[at] for at in range(max(sizes, default=-1) + 1)]}
        return facts | {"unknown_labels": enricher.unknown_labels, "files_read": len(batch.opened)}


def _slice_keys(unique: Reader) -> list[str]:
    return [f"slice-{number:04d}" for number in range(slice_count(unique.output.facts["documents"]))]


SLICES = Partitions("priority_slices", _slice_keys, found_by=DedupManifest)


class BinQuotas(Inputs):
    """The settings that say when a bin is full."""

    docs_per_bin = Setting(STUDY.sample.docs_per_bin)
    tokens_per_bin = Setting(STUDY.sample.tokens_per_bin)
    proportional_docs = Setting(STUDY.sample.proportional_docs)
    min_tokens = Setting(STUDY.sample.min_tokens)

    def quotas(self, bins: int) -> Quotas:
        return bin_quotas(self.declared_part(STUDY.sample), [0] * bins)


def fill_of(slices: list[Output], bins: int) -> np.ndarray:
    """What these outputs of `label_slices` have put into each bin, in documents or tokens as the quota counts."""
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
    order = Uses(LabellingOrder, through=candidates)
    full = Uses(BinQuotas)

    @stands_for(candidates)
    def _place(self) -> Recipe:
        """The recipe names this slice and the candidates, but not earlier slices, which have the same inputs."""
        candidates = self.candidates.cached("addresses", lambda: fingerprint(self.candidates.outputs))
        return {"candidates": candidates, "cap": self.order.reach.documents, "slice": self.key}

    @classmethod
    def uses_gpu(cls, study: Study) -> bool:
        return LabelModels.enabled(study)

    @classmethod
    def most_rounds(cls, study: Study) -> int:
        """The most rounds that labelling can take. It allows for twice the slices, as each may be only half full."""
        return len(list(rounds(2 * slice_count(study.labels.max_docs or MAX_DOCS))))

    def _rounds(self) -> list[range]:
        return list(rounds(math.ceil(self.order.reach.share * self.order.slices)))

    def _fill(self, keys: list[str]) -> np.ndarray:
        return fill_of([self.sibling(key) for key in keys], self.labelling.taxonomy.size)

    def needed_keys(self, keys: list[str]) -> list[str]:
        """The slices that the study needs so far: up to the first round that is not done, or that filled every bin."""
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
        place = [self.order.seed, self.order.slices, number]
        models = {name: labelling.model_labeller(name, place) for name in labelling.by_model}
        quotas = self.full.quotas(taxonomy.size)
        hunt = Hunt(taxonomy, quotas, self.full.min_tokens, models, labelling.shares_a_model, earlier.copy())
        files = [batch.file(name) for batch in batches for name in batch.names if key_of_file(name) == str(number)]
        before, through = (sum(sum(one.facts["by_slice"][:end]) for one in batches) for end in (number, number + 1))
        with progress(f"Labelling {self.key}", through - before, "documents") as advance:
            facts = hunt.label_slice(files, before, self.order.reach.documents, out / f"{self.name}.parquet", advance)
        save_file({"fill": hunt.fill - earlier}, out / _FILL_FILE)
        return facts | {"open_bins": int((hunt.fill < quotas.amounts).sum())}
