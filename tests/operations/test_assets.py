"""The assets of real studies, and their steps under Dagster's own executor."""

import dagster as dg
import pytest
from operations_support import (
    REPOSITORY,
    Total,
    builds,
    definitions,
    execute,
    failure_of,
    materialize,
    shown,
    toy,
)
from support import write_study

from capprov import CapprovError, open_study
from capprov.files.storage import Unreachable
from capprov.stages import study_on
from capprov.store import Store
from capprov_assets.layout import lay_out

MISSION = "dedup_manifest enriched_sidecars working_set query_gradients shard_scores bin_matrices forecast report"


@pytest.mark.parametrize("name", ["", "paper-final", "paper-probes", "dolma3-first-look"])
def test_the_lineage_is_small_has_no_implied_edge_and_holds_every_stage(tmp_path, name):
    pipeline = study_on(Store(tmp_path), name and REPOSITORY / f"studies/{name}.yaml", offline=True)
    dg.Definitions.validate_loadable(loaded := definitions(pipeline))
    graph = loaded.resolve_asset_graph()
    parents = {key: graph.get(key).parent_keys for key in graph.get_all_asset_keys()}
    assert {key.to_user_string() for key in parents} >= {*MISSION.split(), "corpus", "benchmarks", "models"}
    assert len(parents) <= 20 and sum(map(len, parents.values())) <= 30
    for own in parents.values():
        assert not any(own & graph.get_ancestor_asset_keys(parent) for parent in own)
    assert all(spec.description for spec in loaded.resolve_all_asset_specs())
    built = {}
    for asset in (asset for asset in lay_out(pipeline).values() if not asset.is_source):
        built[asset.name] = set(asset.stages).union(*(built.get(dep.name, ()) for dep in asset.deps))
        assert all(pipeline.ancestors(stage) <= built[asset.name] for stage in asset.stages)
    assert built["report"] == set(pipeline.stages)


def test_the_papers_shards_are_its_topics_by_its_waves(tmp_path):
    pipeline = study_on(Store(tmp_path), REPOSITORY / "studies/paper-final.yaml", offline=True)
    assert len(lay_out(pipeline)["shard_scores"].partitions) == 24 * 20


def test_a_range_records_each_shard_once_and_fails_only_the_one_that_failed(tmp_path):
    pipeline = toy(tmp_path)
    (tmp_path / "fail-b").touch()
    result = materialize(pipeline, "shard_scores", first="a", last="d")
    assert failure_of(result).startswith("shard_scores[b]: shard b is cursed")
    assert shown(pipeline) == {"a": "MATERIALIZED", "b": "FAILED", "c": "MATERIALIZED"}
    assert sorted(event.partition for event in result.get_asset_materialization_events()) == ["a", "c", "d"]
    (tmp_path / "fail-b").unlink()
    builds(tmp_path)
    result = materialize(pipeline, "shard_scores", first="a", last="c")
    assert (result.success, builds(tmp_path)) == (True, ["b"])
    assert sorted(event.partition for event in result.get_asset_materialization_events()) == ["a", "b", "c"]


def test_shards_and_what_follows_them_can_share_a_run(tmp_path):
    assert materialize(toy(tmp_path), "shard_scores", "total", "report", first="a", last="d").success
    assert (tmp_path / "root/reports/tiny/report.html").read_text() == "<p>6</p>"


def test_one_shard_can_share_a_run_while_others_are_missing(tmp_path):
    result = materialize(toy(tmp_path), "shard_scores", "total", first="a")
    assert [event.step_key for event in result.get_step_failure_events()] == ["total.total"]


def test_a_run_that_goes_on_past_a_failed_shard_still_fails(tmp_path):
    pipeline = toy(tmp_path, attribution={"allow_partial": True})
    (tmp_path / "fail-b").touch()
    assert failure_of(execute(pipeline, "run_study")).startswith("shard_scores[b]: shard b is cursed")
    assert (tmp_path / "root/reports/tiny/report.html").read_text() == "<p>4</p>"


def test_a_blocking_check_fails_its_asset(tmp_path):
    pipeline = toy(tmp_path, words={"a": ""})
    assert "failed the check positive: It is 0." in failure_of(execute(pipeline, "run_study"))
    assert not pipeline.output("report").exists


@pytest.mark.parametrize(("error", "retried"), [(Unreachable, True), (CapprovError, False)])
def test_a_pod_is_tried_again_if_the_store_did_not_answer_and_not_for_a_mistake(tmp_path, monkeypatch, error, retried):
    pipeline, build = toy(tmp_path), Total.build
    pipeline.run(until="shard_scores")

    def fail_once(*_):
        monkeypatch.setattr(Total, "build", build)
        raise error("not now")

    monkeypatch.setattr(Total, "build", fail_once)
    job = definitions(pipeline, pods=dg.in_process_executor).resolve_job_def("run_study")
    assert job.execute_in_process(raise_on_error=False).success == retried


DRAWS = {
    "waves": {"sample": {"docs_per_bin": 4, "wave_size": 2, "min_tokens": 2}},
    "by_tokens": {"sample": {"tokens_per_bin": 60, "wave_size": 1, "min_tokens": 2}},
    "rounds": {
        "sample": {"docs_per_bin": 3, "wave_size": 1, "min_tokens": 2, "until_reliability": 0.999},
        "labels": {"source": "fields", "topic": "topic", "format": "format", "scope": "sample"},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("draw", DRAWS)
def test_one_asset_after_another_builds_what_a_notebook_does(tmp_path, tiny_model, draw):
    study = write_study(tmp_path, tiny_model, analysis={"draws": 100}, **DRAWS[draw])
    for asset in lay_out(open_study(study, tmp_path / "ui")).values():
        if not asset.is_source:
            ends = dict(zip(["first", "last"], asset.partitions[:1] + asset.partitions[-1:], strict=False))
            result = materialize(open_study(study, tmp_path / "ui"), asset.name, **ends)
            assert result.success, failure_of(result)
            recorded = [event.partition for event in result.get_asset_materialization_events()]
            assert sorted(recorded) == sorted(asset.partitions or [None])
    pipeline = open_study(study, tmp_path / "ui")
    assert len({key.rpartition("-")[2] for key in pipeline.keys("shard_scores")}) > 1
    assert all(built.reused for built in pipeline.run())
    assert execute(other := open_study(study, tmp_path / "job"), "run_study").success
    assert other.table("bin_matrices").equals(pipeline.table("bin_matrices"))
    assert all(built.reused for built in other.run())
