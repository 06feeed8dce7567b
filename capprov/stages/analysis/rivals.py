"""The stage that gives each map a scale, and the maps that shared words or the prompt's form alone would give."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from scipy import sparse

from capprov.analysis.maps import Array, standardize
from capprov.graph import Facts, Input, Stage, Uses
from capprov.messages import tracked
from capprov.schemas.analysis import RIVAL_MAPS
from capprov.stages.analysis.matrices import MapEvidence
from capprov.stages.attribution.controls import TEMPLATES_FILE, Controls
from capprov.stages.attribution.documents import ScoredShards
from capprov.stages.attribution.gradients import QueryGradients, QueryVectors, stored_gradients
from capprov.stages.attribution.method import Method
from capprov.stages.corpus.words import StoredCounts, WordCounts
from capprov.stages.evaluation.items import query_set_key


class RivalMaps(Stage):
    """The maps that simpler explanations would give.

    One row for each benchmark or probe and each scored bin: its z if only the words that it shares with the questions
    counted, and its z for the prompt's template without any content. The table `item_scores` gives scores a scale:
    what one of a benchmark's own items scores for the others.
    """

    name = "rival_maps"
    tables = RIVAL_MAPS

    maps = Uses(MapEvidence)
    scored = Uses(ScoredShards)
    vectors = Input(QueryVectors)
    gradients = Input(QueryGradients, through=vectors)
    method = Uses(Method, through=vectors)
    controls = Input(Controls, optional=True)
    word_counts = Input(WordCounts)

    def build(self, out: Path) -> Facts:
        counts, bins, templates = StoredCounts(self.word_counts.output), self.maps.bins, self._template_maps()
        each_bin, unknown = sparse.csr_array(sparse.diags_array(counts.words, dtype=float)), np.full(len(bins), np.nan)
        rows, scales = [], []
        for name, scores in self.maps.column("mean_score").items():
            by_words, filled = unknown, np.isfinite(scores)
            if counts.words.any() and name in counts.names and counts.occurrences[name].any():
                by_words = -counts.model(name, each_bin).losses_alone()
            rivals = {"words_z": by_words, "template_z": templates.get(query_set_key(name), unknown)}
            rows += bins[filled].rows({key: standardize(own[filled]) for key, own in rivals.items()}, benchmark=name)
            scales.append({"benchmark": name, "item_score": self._item_score(name)})
        self.write_tables(out, rival_maps=rows, item_scores=scales)
        return {"maps": len(scales), "templates": len(templates)}

    def _template_maps(self) -> dict[str, Array]:
        if not (templates := load_file(self.controls.output.file(TEMPLATES_FILE)) if self.controls.on else {}):
            return {}
        vectors = np.array([vector.ravel() for vector in templates.values()])
        totals, documents = np.zeros((len(self.maps.bins), len(vectors))), np.zeros((len(self.maps.bins), 1))
        for shard in tracked("Bin sums for the templates", self.scored.shards.outputs, "shards"):
            own = load_file(shard.file("bin_sums.safetensors"))
            totals[own["bin_ids"] - 1] += own["sums"].sum(1).reshape(-1, vectors.shape[1]) @ vectors.T
            documents[own["bin_ids"] - 1, 0] += own["counts"].sum(1)
        return dict(zip(templates, (totals / documents.clip(1)).T, strict=True))

    def _item_score(self, name: str) -> float | None:
        """The mean score of a benchmark's items when they are read as documents. None is scored against itself."""
        from capprov.attribution.scoring import query_groups

        asked = load_file(self.vectors[query_set_key(name)].file("vectors.safetensors"))["groups"].astype(float)
        gradients, (count, projections, _) = self.gradients[query_set_key(name)], asked.shape
        read = query_groups(stored_gradients(gradients), self.method.metric(), gradients.facts["queries"])[1].numpy()
        pairs = (asked.sum(0) * read.sum(0, dtype=float)).sum() - (asked * read).sum()
        return float(pairs / (count * (count - 1) * projections)) if count > 1 else None
