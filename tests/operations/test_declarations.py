"""What a stage declares decides its dependencies and its recipe, and all else is refused."""

import pytest
from operations_support import SHARDS, TOTAL, ShardScores, Total, Words, toy
from support import write_study

from capprov import CapprovError, Pipeline, open_study
from capprov.attribution.scoring import Metric
from capprov.graph import STUDY, CheckResult, Input, Inputs, Setting, Stage, Uses, check, when_on
from capprov.messages import WiringError
from capprov.planning.costs import plan_study
from capprov.stages import all_stages
from capprov.stages.attribution import method
from capprov.stages.attribution.method import Method


def stage(build=lambda self, out: {}, **attributes):
    return type("Extra", (Stage,), {"name": "extra", "build": build, **attributes})


class Shared(Inputs):
    total = Input(Total)
    draws = Setting(STUDY.analysis.draws)


def test_dependencies_and_the_recipe_follow_from_the_declarations(tmp_path):
    extra = stage(
        shared=Uses(Shared),
        top=Setting(STUDY.analysis.top_bins),
        words=Input(Words, through=Shared.total),
        batch=Setting(STUDY.attribution.batch_tokens, changes_result=False),
        method=Setting(STUDY.attribution.method),  # newer than the first release, and at its default
        after=(ShardScores,),
    )
    pipeline = toy(tmp_path, more=[extra])
    pipeline.run("extra")
    assert set(pipeline.deps("extra")) == {"total", "words", "shard_scores"}
    expected = {"total": pipeline.output("total").fingerprint, "draws": 1000, "top": 20}
    assert pipeline.output("extra").receipt["recipe"]["inputs"] == expected


def test_partitions_that_share_all_inputs_still_have_their_own_addresses(tmp_path):
    pipeline = toy(tmp_path, more=[stage(partitions=SHARDS, total=Input(Total))])
    assert len({built.output.fingerprint for built in pipeline.run("extra") if built.output.stage == "extra"}) == 3


def test_a_stage_is_off_when_an_input_that_it_requires_is(tmp_path):
    off = stage(name="off", tables={"off": TOTAL}, enabled=classmethod(lambda cls, study: False))
    needing = stage(name="needing", source=Input(off))
    coping = stage(lambda self, out: {"rows": self.source.rows("off")}, source=Input(off, optional=True))
    pipeline = toy(tmp_path, more=[off, needing, coping])
    assert not {"off", "needing"} & set(pipeline.stages)
    [built] = pipeline.run("extra")
    assert (built.output.facts, built.output.recipe["inputs"]) == ({"rows": []}, {})


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Setting(STUDY.sample.sed), r"no key sample\.sed\. Did you mean 'seed'"),
        (lambda: Setting(STUDY.samples.seed), r"no key samples\. Did you mean 'sample'"),
        (lambda: Setting(when_on(STUDY.unlearning).trainer.max_step), "Did you mean 'max_steps'"),
        (lambda: Setting(STUDY.sample.seed.value), r"no key sample\.seed\.value"),
        (lambda: Setting("sample.seed"), "expected a key such as STUDY"),
        (lambda: Input("total"), "expected the class of a stage, not 'total'"),
        (lambda: Input(Shared), "expected the class of a stage"),
        (lambda: stage(after=("total",)), "expected the class of a stage"),
        (lambda: stage(deps=("total",)), r"Extra\.deps is neither a declaration nor known"),
        (lambda: stage(tabels={}), "Did you mean 'tables'"),
        (lambda: stage(total=Total), r"Extra\.total is neither"),
        (lambda: stage(seed=STUDY.sample.seed), r"Extra\.seed is neither"),
        (lambda: stage(version=Input(Total)), "choose another name"),
        (lambda: stage(name=""), "Extra has no `name`"),
        (lambda: stage(after=Total), "must be a tuple"),
        (lambda: stage(enable=classmethod(lambda cls, study: False)), "Did you mean 'enabled'"),
        (lambda: check(lambda self: None), "what it tests"),
        (lambda: stage(partitions=SHARDS, sound=check("It is.")(lambda self: None)), "has partitions"),
    ],
)
def test_a_misspelt_declaration_fails_on_import(declare, message):
    with pytest.raises(WiringError, match=message):
        declare()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"source": Input(stage(name="unlisted"))}, "unlisted is an input, but not among the stages"),
        ({"name": "total"}, "two stages are named 'total'"),
        ({"tables": {"total": TOTAL}}, "two tables are named 'total'"),
        ({"total": Shared.total, "draws": Setting(STUDY.analysis.draws, through=Shared.total)}, "not made from draws"),
        ({"words": ShardScores.words, "total": Input(Total, through=ShardScores.words)}, "not made from total"),
    ],
)
def test_a_graph_that_does_not_hold_together_fails_on_opening(tmp_path, attributes, message):
    with pytest.raises(WiringError, match=message):
        toy(tmp_path, more=[stage(**attributes)])


@pytest.mark.parametrize(
    ("read", "error", "message"),
    [
        (lambda self, out: self.words, AttributeError, "words"),
        (lambda self, out: self.study, AttributeError, "study"),
        (lambda self, out: self.declared_part(STUDY.analysis).seed, AttributeError, "seed"),
        (lambda self, out: self.total.rows("totals"), WiringError, "total has no table 'totals'. Did you mean 'total'"),
        (lambda self, out: self.total.rows("scores"), WiringError, "total has no table 'scores'"),
        (lambda self, out: self.total.output.table("scores"), WiringError, "total has no table 'scores'"),
        (lambda self, out: self.total["a"], WiringError, "total has no partitions"),
        (lambda self, out: self.scores["b"], WiringError, r"the partition 'a' cannot read shard_scores\[b\]"),
        (lambda self, out: self.write_tables(out, sums=[]), WiringError, "extra has no table 'sums'"),
        (lambda self, out: self.total.rows("total", ["totl"]), CapprovError, "no column 'totl'. Did you mean 'total'"),
        (lambda self, out: self.total.output.table("total", ["x"]), CapprovError, "no column 'x'"),
        (lambda self, out: STUDY.attribution.keep_index and {}, WiringError, "Declare it as a `Setting`"),
        (lambda self, out: STUDY.attribution.engine == "bergson", WiringError, "Declare it as a `Setting`"),
        (lambda self, out: None, WiringError, "must return a dict of facts"),
    ],
)
def test_a_build_reads_only_what_its_partition_declares(tmp_path, read, error, message):
    inputs = {"total": Input(Total), "scores": Input(ShardScores), "draws": Setting(STUDY.analysis.draws)}
    pipeline = toy(tmp_path, more=[stage(read, partitions=SHARDS, **inputs)])
    pipeline.run("total")
    with pytest.raises(error, match=message):
        pipeline.build("extra", "a")


def test_a_check_follows_its_settings_and_its_crash_is_a_failed_check(tmp_path):
    def small(self):
        return CheckResult(1 / (self.limit - 100) < 0.5, f"The limit is {self.limit}.")

    extra = stage(limit=Setting(STUDY.analysis.draws, changes_result=False), small=check("It is small.")(small))
    toy(tmp_path, more=[extra]).run("extra")
    for draws, message in ((101, "The limit is 101"), (100, "the check itself failed: ZeroDivisionError")):
        with pytest.raises(CapprovError, match=f"failed the check small: {message}"):
            toy(tmp_path, more=[extra], analysis={"draws": draws}).run("extra")


def test_a_second_method_changes_the_scoring_stages_and_nothing_before_them(tmp_path, tiny_model, monkeypatch):
    all_stages()  # which registers the real methods
    monkeypatch.setattr("capprov.stages.attribution.method._METHODS", dict(method._METHODS))

    class Cosine(Method):
        name = "cosine"

        def metric(self, device="cpu"):
            return Metric("global")

        def fits(self, corpus_rows, sketch, widths):
            return iter(())

    def with_method(name, **attribution):
        settings = pipeline.study.attribution.model_copy(update={"method": name, "max_query_tokens": 64, **attribution})
        return Pipeline(pipeline.study.model_copy(update={"attribution": settings}), pipeline.store, all_stages())

    pipeline = open_study(write_study(tmp_path, tiny_model), tmp_path / "store")
    pipeline.run("document_scores")
    cosine, plain = with_method("cosine"), with_method("trackstar", preconditioner=None)
    assert not {"value_curvature", "preconditioner"} & set(cosine.stages)
    rebuilt = {built.output.stage for built in cosine.run("document_scores") if not built.reused}
    assert rebuilt == {"model_shapes", "preflight", "query_vectors", "shard_scores", "document_scores"}
    plain.run("document_scores")
    assert cosine.table("document_scores") == plain.table("document_scores") != pipeline.table("document_scores")
    assert "value_curvature" not in [cost.stage for cost in plan_study(cosine, tflops=1).stages]
