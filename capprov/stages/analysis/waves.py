"""The stage that decides, after each wave of documents, whether the study needs another."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from capprov.analysis.maps import Array
from capprov.analysis.noise import BLOCKS, Blocks, Evidence, noisy_map
from capprov.analysis.reliability import decide, wave_rows
from capprov.graph import STUDY, Facts, Input, Partitions, Reader, Recipe, Setting, Stage, Uses, stands_for, when_on
from capprov.messages import CapprovError, tracked
from capprov.schemas.analysis import WAVE_RELIABILITY, wave_verdict
from capprov.stages.analysis.matrices import repeats_array
from capprov.stages.attribution.documents import ScoredShards
from capprov.stages.attribution.gradients import BenchmarkGradients, QueryVectors
from capprov.stages.attribution.method import Method
from capprov.stages.attribution.probes import bin_arrays
from capprov.stages.corpus.sampling import SHARDS, WorkingSetManifest, most_waves, wave_of
from capprov.stages.evaluation.items import query_set_key
from capprov.study import Study

_MOST_ROUNDS = 32
"""The most waves that one Dagster run can score, since its steps are laid out before it starts."""
_TOTALS = "totals.safetensors"
"""This file holds the sums over a wave and all before it, so that each wave's shards are read only once."""


def _wave_keys(manifest: Reader) -> list[str]:
    return [f"w{wave:03d}" for wave in range(manifest.output.facts["waves"])]


WAVES = Partitions("waves", _wave_keys, WorkingSetManifest)


class WaveReliability(Stage):
    """Whether enough documents are scored yet.

    One row for each benchmark after each wave of documents: how reliable its map is, and whether scoring goes on.
    """

    name = "wave_reliability"
    asset = "shard_scores"
    tables = {name: WAVE_RELIABILITY}
    partitions = WAVES
    limits = (SHARDS, WAVES)
    only_if = STUDY.sample.until_reliability
    announces = True

    scored = Uses(ScoredShards)
    manifest = Input(WorkingSetManifest)
    vectors = Input(QueryVectors)
    queries = Uses(BenchmarkGradients)
    method = Uses(Method, through=vectors)
    taxonomy = Setting(STUDY.taxonomy)
    target = Setting(when_on(STUDY.sample.until_reliability))
    draws = Setting(STUDY.analysis.draws)
    seed = Setting(STUDY.analysis.seed)

    @stands_for(scored, manifest, vectors, queries, taxonomy)
    def _so_far(self) -> Recipe:
        """The recipe holds this wave and the one before it. Later waves are left out, since they depend on this one."""
        wave, facts = wave_of(self.key), self.manifest.output.facts
        ran_out = facts["underfilled_bins"] >= self.taxonomy.size
        return {
            "earlier": self.sibling(_wave_keys(self.manifest)[wave - 1]) if wave else None,
            "shards": {key: self.scored.shards[key] for key in SHARDS.keys(self.manifest) if wave_of(key) == wave},
            "vectors": [(name, self.vectors[query_set_key(name)]) for name in self.queries.names],
            "bins": self.taxonomy.bins,
            "end": None if wave + 1 < facts["waves"] else "corpus_spent" if ran_out else "sample_spent",
        }

    @classmethod
    def most_rounds(cls, study: Study) -> int:
        return min(most_waves(study.sample), _MOST_ROUNDS)

    def needed_keys(self, keys: list[str]) -> list[str]:
        """Keeps the keys up to the first wave whose reliability is not yet measured, or after which scoring stops."""
        for key in _wave_keys(self.manifest):
            try:
                if self.sibling(key).facts["decision"] != "go_on":
                    break
            except CapprovError:
                break
        return [one for one in keys if wave_of(one) <= wave_of(key)]

    def build(self, out: Path) -> Facts:
        totals = load_file(earlier.file(_TOTALS)) if (earlier := self._so_far["earlier"]) else {}
        so_far = [key for key in SHARDS.keys(self.manifest) if wave_of(key) <= wave_of(self.key)]
        maps, repeats = {}, repeats_array(self.scored.repeats(so_far), self.taxonomy.size)
        for column, name in enumerate(tracked(f"Judging {self.key}", self.queries.names, "maps")):
            own = {part: totals.get(f"{column}.{part}", 0) + new for part, new in self._sums(column, name).items()}
            totals |= {f"{column}.{part}": np.ascontiguousarray(total) for part, total in own.items()}
            whole, halves = own["counts"].sum(0).clip(1), own["counts"].clip(1)
            means = own["queries"] / whole, own["projections"] / whole, own["cells"] / halves
            maps[name] = noisy_map(
                Evidence(Blocks(own["blocks"][0], own["blocks"][1], repeats), *means), self.draws, self.seed, name
            )
        save_file(totals, out / _TOTALS)
        rows = wave_rows(dict(sorted(maps.items())), self.target)
        decision = decide(rows, self.target, self._so_far["end"])
        facts = {"wave": wave_of(self.key), "documents": int(own["counts"].sum()), "decision": decision}
        self.write_tables(out, wave_reliability=[row | facts for row in rows])
        (out / "summary.md").write_text(wave_verdict(facts, self.target))
        return facts | {"least_reliability": min(row["reliability"] or 0 for row in rows)}

    def _sums(self, column: int, name: str) -> dict[str, Array]:
        """One benchmark's scores summed over this wave's documents. `column` is its place in the stored scores."""
        shards, key, size = self._so_far["shards"], query_set_key(name), self.taxonomy.size
        found = bin_arrays(list(shards.values()), self.vectors[key], self.queries.gradients[key], self.method, size)
        counts, blocks = found["counts"], np.zeros((2, BLOCKS, size))
        for shard, output in shards.items():
            documents = self.scored.documents(shard)
            read = documents["scored_tokens"].to_numpy() > 0
            cells = documents["rank"].to_numpy()[read] % BLOCKS, documents["bin_id"].to_numpy()[read] - 1
            np.add.at(blocks[0], cells, 1)
            np.add.at(blocks[1], cells, load_file(output.file("scores.safetensors"))["scores"][read, column].mean(1))
        sums = {part: found[part] * counts.sum(0) for part in ("queries", "projections")}
        return sums | {"cells": found["cells"] * counts, "counts": counts, "blocks": blocks}
