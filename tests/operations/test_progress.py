"""What a run says while the user waits."""

import time

from support import corpus_rows, question_rows, write_jsonl, write_study

from capprov import open_study
from capprov.graph.pipeline import Walk
from capprov.messages import output, progress
from capprov.operations.summary import print_stage


def test_a_step_speaks_whether_or_not_it_counts_its_work(monkeypatch, capsys):
    monkeypatch.setattr(output, "_LOG_EVERY_SECONDS", 0.01)

    def wait_for(words):
        said, deadline = "", time.monotonic() + 30
        while words not in said and time.monotonic() < deadline:
            said += capsys.readouterr().err
            time.sleep(0.01)
        assert words in said

    with progress("Loading"):
        wait_for("Loading: working")
        with progress("Scoring", 4, "documents") as advance:
            advance(1)
            with progress("Tokenising", 9, "texts"):
                wait_for("Scoring: 1/4 documents")


def test_words_rank_before_any_gradient_and_the_maps_before_the_exact_scores(tmp_path, tiny_model, capsys):
    rows = corpus_rows(formats=1)
    for row in rows[-6:]:
        row["text"] += " zebra quartz" * 9
    write_jsonl(tmp_path / "corpus.jsonl", rows)
    write_jsonl(
        tmp_path / "alpha.jsonl", [row | {"question": f"{n} zebra, quartz?"} for n, row in enumerate(question_rows())]
    )
    pipeline = open_study(write_study(tmp_path, tiny_model, {}), tmp_path / "store")
    result = Walk(pipeline, listener=print_stage).build()
    said = capsys.readouterr().err
    order = ["By word counts", "preflight: built", "shard_scores: 3 built", "By gradients", "report: built"]
    assert sorted(order, key=said.index) == order and "id_buckets" not in said
    assert list(result.outputs).index("bin_matrices") < list(result.outputs).index("controls")
    assert list(result.outputs).index("bin_matrices") < list(result.outputs).index("exact_scores")
    by_words, by_gradients = (line.split(maxsplit=1)[1] for line in said.splitlines() if line.startswith("  alpha "))
    taxonomy, maps = pipeline.study.taxonomy, pipeline.table("bin_matrices").to_pandas().query("benchmark == 'alpha'")
    assert by_words.startswith(taxonomy.topics.labels[2].name)
    assert by_gradients.startswith(
        taxonomy.topics.labels[taxonomy.topics.index(maps.topic[maps.pooled_score.idxmax()])].name
    )
