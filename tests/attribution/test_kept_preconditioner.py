"""A study that keeps its preconditioner while its corpus grows."""

import re

import pytest
from support import corpus_rows, write_jsonl, write_study

from capprov import CapprovError, open_study
from capprov_assets.commands.upkeep import pins


@pytest.mark.parametrize("method", ["trackstar", "kronecker"])
def test_new_files_score_only_their_own_shards(tmp_path, tiny_model, method, capsys):
    def run(max_tokens=64, **fit):
        attribution = {"method": method, "max_tokens": max_tokens, "projections": 2, "projection_dim": 4}
        attribution["preconditioner"] = {"docs": 20, **fit}
        path = write_study(tmp_path, tiny_model, corpus={"paths": ["data"]}, attribution=attribution)
        pipeline = open_study(path, tmp_path / "store")
        made = [built.output for built in pipeline.run("shard_scores") if not built.reused]
        return [output for output in made if pipeline.stage(output.stage).uses_gpu(pipeline.study)]

    rows = corpus_rows(topics=4, formats=2)
    write_jsonl(tmp_path / "data/a.jsonl", rows[:36])
    assert sum(output.stage == "shard_scores" for output in run()) == 3
    pins(tmp_path / "study.yaml", str(tmp_path / "store"))
    keep = re.search(r"preconditioner\.keep: (\w+)", capsys.readouterr().out)[1]
    assert run(keep=keep) == []

    write_jsonl(tmp_path / "data/b.jsonl", rows[36:])
    [new] = run(keep=keep)
    assert new.stage == "shard_scores" and new.key.startswith(rows[36]["topic"])
    with pytest.raises(CapprovError, match=rf"preconditioner\.keep: the store has none .* {keep} with the present"):
        run(max_tokens=32, keep=keep)
    assert sum(output.stage == "shard_scores" for output in run()) == 4
