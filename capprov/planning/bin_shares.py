"""Each bin's share of a corpus's documents, from the labels of some of them."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from capprov.corpus.documents import Documents
from capprov.corpus.labels import FolderLabeller
from capprov.corpus.sources import SourceFile
from capprov.corpus.statistics import count_bins
from capprov.graph.pipeline import Pipeline
from capprov.messages import NotBuilt
from capprov.stages.corpus.labelling import Labelling

_MOST_COUNTED = 10**8


class LabelTally:
    """Counts the labels that need no model."""

    def __init__(self, labelling: Labelling) -> None:
        self.labellers = [] if labelling.by_model else [labelling.labeller("topic"), labelling.labeller("format")]
        sizes = len(labelling.taxonomy.topics), len(labelling.taxonomy.formats)
        self.counts = np.zeros(np.add(sizes, 1))
        """Topics by formats. Documents without a label are at `NO_LABEL`, -1: the last row or column."""
        self.is_mixed = [False, False]
        """For each axis, whether one file has held several of its labels."""

    def add(self, documents: Documents) -> None:
        if positions := [one.label(documents).positions for one in self.labellers]:
            np.add.at(self.counts, tuple(positions), 1)
            self.is_mixed = [mixed or len(set(own)) > 1 for mixed, own in zip(self.is_mixed, positions, strict=True)]

    def shares(self, read_share: float, unread: Sequence[SourceFile]) -> np.ndarray:
        """Documents without a label are in no bin, so these may sum to less than 1."""
        rest = np.outer(self._unread_shares(0, unread), self._unread_shares(1, unread))
        return (read_share * self.counts[:-1, :-1] / max(self.counts.sum(), 1) + (1 - read_share) * rest).ravel()

    def _unread_shares(self, axis: int, unread: Sequence[SourceFile]) -> np.ndarray:
        """Folders tell by their files' sizes. Files of one label each tell nothing of the others."""
        seen = self.counts.sum(1 - axis)
        if self.labellers and unread and isinstance(folders := self.labellers[axis], FolderLabeller):
            seen = np.zeros(len(seen))
            np.add.at(seen, [max(folders.position_of(file), -1) for file in unread], [one.size + 1 for one in unread])
        elif not self.is_mixed[axis]:
            seen = np.append(np.ones(len(seen) - 1), 0)
        return seen[:-1] / seen.sum()


def stored_shares(pipeline: Pipeline, corpus_bytes: int) -> np.ndarray | None:
    """From the labels that a run has stored for these files, unless they are too many to count quickly."""
    with suppress(NotBuilt):
        manifest, study = pipeline.output("corpus_manifest"), pipeline.study
        documents = manifest.facts["documents"]
        if pipeline.output("source_shards").facts["bytes"] == corpus_bytes and documents <= _MOST_COUNTED:
            counts = count_bins(manifest.table_files("corpus_manifest"), study.taxonomy.size, 0).documents
            return counts / (counts.sum() if study.labels.only_sample else documents) if counts.any() else None
    return None
