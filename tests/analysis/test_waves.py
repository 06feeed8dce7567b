"""`sample.until_reliability`: when it stops, what it says, and that stopping changes no result."""

import numpy as np
import pytest
from analysis_support import evidence_of, simulate
from operations_support import capprov
from support import corpus_rows, write_jsonl, write_study

from capprov import CapprovError, open_study
from capprov.analysis.noise import noisy_map
from capprov.analysis.reliability import ceiling, decide, wave_rows
from capprov.operations.cleaning import find_leftovers
from capprov.operations.status import study_status

ATTRIBUTION = {"max_tokens": 16, "projections": 4, "preconditioner": None}


def study(folder, model, docs_per_bin=8, attribution=ATTRIBUTION, **sample):
    """Each bin's documents are nearly one text, so that a few of them give a steady map."""
    rows = corpus_rows(per_bin=8)
    texts = [" ".join(rows[at - at % 8]["text"].split()[:4]) + " " + row["text"] for at, row in enumerate(rows)]
    write_jsonl(folder / "corpus.jsonl", [row | {"text": text} for row, text in zip(rows, texts, strict=True)])
    sample = {"docs_per_bin": docs_per_bin, "wave_size": 2, "min_tokens": 2} | sample
    sections = {"evaluation": {"enabled": False}, "analysis": {"draws": 200}}
    return open_study(write_study(folder, model, sample=sample, attribution=attribution, **sections), folder / "store")


def waves(pipeline):
    return pipeline.table("wave_reliability").to_pandas()


def scored(built):
    return sorted(one.output.key[-1] for one in built if one.output.stage == "shard_scores" and not one.reused)


def test_it_stops_at_the_first_wave_that_is_enough_and_later_goes_on_from_there(tmp_path, tiny_model):
    pipeline = study(tmp_path, tiny_model, until_reliability=0.2)
    assert scored(pipeline.run("bin_matrices")) == list("000")
    assert set(waves(pipeline).decision) == {"reached"} and waves(pipeline).reliability.min() >= 0.2

    pipeline = study(tmp_path, tiny_model, until_reliability=0.999)
    assert scored(pipeline.run()) == list("111")
    assert waves(pipeline).decision.tolist() == ["go_on"] * 2 + ["cannot_help"] * 2
    assert len(pipeline.table("working_set")) == 9 * 4
    assert not any(status.missing or status.failed for status in study_status(pipeline))
    assert not pipeline.output("document_scores").facts["partial"]
    assert any("After wave 2, with 36 documents" in row["finding"] for row in pipeline.table("findings").to_pylist())
    assert all(built.reused for built in study(tmp_path, tiny_model, until_reliability=0.999).run())

    plain = study(tmp_path, tiny_model, docs_per_bin=4)
    assert scored(plain.run("bin_matrices")) == []
    assert plain.table("bin_matrices").equals(pipeline.table("bin_matrices"))

    pipeline = study(tmp_path, tiny_model, until_reliability=0.6)
    assert scored(pipeline.run("bin_matrices")) == list("222333")
    assert waves(pipeline).decision.iloc[-1] == "sample_spent"


def test_the_command_line_says_what_stopped_it_and_its_figures_are_the_reports(tmp_path, tiny_model):
    pipeline = study(tmp_path, tiny_model, docs_per_bin=6, until_reliability=0.6)
    said = capprov("run", pipeline.file, "--root", pipeline.store.root).stdout
    last = waves(pipeline).query("wave == wave.max()")
    assert f"After wave {last.wave.iloc[0] + 1}, with {last.documents.iloc[0]} documents, scoring stopped" in said
    assert last.wave.iloc[0] > 0
    reported = pipeline.table("map_reliability").to_pandas().query("level == 'grid'")
    assert last.reliability.tolist() == pytest.approx(reported.reliability.tolist(), abs=1e-4)


def test_until_shard_scores_takes_every_wave_and_clean_keeps_them_while_they_are_undecided(tmp_path, tiny_model):
    assert scored(study(tmp_path, tiny_model, until_reliability=0.6).run("shard_scores")) == list("000111222333")
    pipeline = study(tmp_path, tiny_model, until_reliability=0.61)
    pipeline.run("working_set")
    assert len(pipeline.keys("shard_scores")) == 3
    assert not [name for name in find_leftovers(pipeline.store, []) if "working_set" in name or "shard_scores" in name]


def test_a_failed_shard_stops_the_growth_and_a_rerun_resumes_it(tmp_path, tiny_model, monkeypatch):
    pipeline = study(tmp_path, tiny_model, docs_per_bin=50, until_reliability=0.6)
    stage = pipeline.stage("shard_scores")
    build = stage.build
    with monkeypatch.context() as broken:
        broken.setattr(stage, "build", lambda self, out: 1 / 0 if self.key.endswith("1") else build(self, out))
        with pytest.raises(CapprovError, match="w001"):
            pipeline.run("bin_matrices")
    assert scored(pipeline.run("bin_matrices")) == list("111222333")
    assert waves(pipeline).decision.iloc[-1] == "corpus_spent"


def test_the_ceiling_is_seldom_below_the_truth_and_falls_to_it():
    rng = np.random.default_rng(0)

    def found(docs, projection):
        scores = simulate(rng, rng.normal(size=200), docs, doc=4, query=0.1, projection=projection, crossed=0.5)
        return noisy_map(evidence_of(scores), 200)

    assert all(ceiling(found(2, 0.8)) > 1 / (1 + 0.8**2 / 4) - 0.03 for _ in range(10))
    assert decide(wave_rows({"a": found(2, 0.5)}, 0.8), 0.8, None) == "go_on"
    assert decide(wave_rows({"a": found(200, 0.5)}, 0.8), 0.8, None) == "reached"
    assert decide(wave_rows({"a": found(200, 0.5), "b": found(60, 4)}, 0.8), 0.8, None) == "cannot_help"
    assert decide(wave_rows({"a": found(2, 0.5), "b": found(60, 4)}, 0.8), 0.8, "sample_spent") == "sample_spent"
    assert decide(wave_rows({"a": found(1, 0.01)}, 0.8), 0.8, None) == "go_on"


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"attribution": {"projections": 1}}, "one projection"),
        ({"attribution": {"allow_partial": True}}, "allow_partial"),
        ({"sample": {"docs_per_bin": 64, "until_reliability": 0.8}}, "Set wave_size"),
        ({"sample": {"wave_size": 2, "until_reliability": 80}}, "less than 1"),
    ],
)
def test_a_study_that_could_not_stop_is_refused(tmp_path, tiny_model, sections, cause):
    path = write_study(tmp_path, tiny_model, **{"sample": {"wave_size": 2, "until_reliability": 0.8}} | sections)
    with pytest.raises(CapprovError, match=f"until_reliability.*{cause}"):
        open_study(path, tmp_path / "store")
