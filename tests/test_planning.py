"""`capprov plan`, `capprov init` and the shipped studies."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import corpus_rows, paper_settings, question_rows, write_jsonl, write_study
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from capprov import CapprovError, open_study
from capprov.planning.costs import plan_study
from capprov.study import load_study
from capprov_assets.cli import app

STUDIES = Path(__file__).parent.parent / "studies"


def capprov(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_plan_foretells_what_the_run_spends(tmp_path, tiny_model):
    settings = {"max_tokens": 16, "projections": 2, "preconditioner": {"docs": 20}, "keep_index": True}
    pipeline = open_study(write_study(tmp_path, tiny_model, attribution=settings), tmp_path / "store")
    rough = {cost.stage: cost for cost in plan_study(pipeline, tflops=1).stages}
    assert not (tmp_path / "store/outputs/shard_scores").exists()
    assert (rough["shard_scores"].documents, rough["shard_scores"].partitions) == (36, 3)  # it has read all labels
    pipeline.run("working_set_manifest")
    plan = {cost.stage: cost for cost in plan_study(pipeline, tokens_per_second=100).stages}
    pipeline.run("shard_scores")
    for stage, unit in (
        ("shard_scores", "documents"),
        ("query_gradients", "queries"),
        ("value_curvature", "documents"),
    ):
        outputs = pipeline.outputs(stage)
        assert plan[stage].partitions == len(outputs)
        assert plan[stage].documents == sum(output.facts[unit] for output in outputs)
        assert plan[stage].tokens == pytest.approx(sum(output.facts["tokens"] for output in outputs), rel=0.05)
        stored = sum(file["bytes"] for output in outputs for file in output.receipt["files"].values())
        assert plan[stage].disk_bytes == pytest.approx(stored, rel=0.05)
    assert plan["shard_scores"].seconds == pytest.approx(plan["shard_scores"].tokens / 100)
    assert "finished shards" in plan_study(pipeline).notes[0]


def test_the_plan_has_a_row_for_every_stage_that_runs_a_model(tmp_path, tiny_model):
    study = write_study(tmp_path, tiny_model, {}, unlearning={"experiments": ["global_top"]})
    pipeline = open_study(study, tmp_path / "store")
    timed = {cost.stage for cost in plan_study(pipeline, tflops=1).stages if cost.seconds}
    on_gpu = {name for name, stage in pipeline.stages.items() if stage.uses_gpu(pipeline.study)}
    assert on_gpu - timed <= {"followup_runs"} and "other stages" in timed  # this study has no follow-up


def test_a_larger_sample_is_planned_from_the_labels_that_a_run_has_stored(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("capprov.planning.workload._PEEK_DOCUMENTS", 1)
    rows = corpus_rows(topics=2, formats=1, per_bin=30)[25:]  # bins of 5 and 30
    for number in range(5):
        write_jsonl(tmp_path / f"parts/{number}.jsonl", rows[7 * number :][:7])

    def sample_of(quota):
        sections = {"corpus": {"paths": "parts"}, "sample": {"docs_per_bin": quota, "min_tokens": 2}}
        return open_study(write_study(tmp_path, tiny_model, **sections), tmp_path / "store")

    assert any("followed from the files that were read" in note for note in plan_study(sample_of(4), tflops=1).notes)
    sample_of(4).run("corpus_manifest")
    planned = {cost.stage: cost.documents for cost in plan_study(sample_of(20), tflops=1).stages}
    assert planned["shard_scores"] == 5 + 20


@pytest.mark.parametrize("labels", ["field", "folder"])
def test_the_sample_of_files_that_were_not_read_is_foretold(tmp_path, tiny_model, monkeypatch, labels):
    monkeypatch.setattr("capprov.planning.workload._PEEK_DOCUMENTS", 1)
    for number, folder in enumerate(["a"] * 6 + ["b", "c"]):
        count = 100 if folder == "a" or labels == "field" else 5
        rows = [
            {"id": f"{number}-{i:02}", "text": f"we {i:02}", "topic": (None, None, "a", "b")[i % 4]}
            for i in range(count)
        ]
        write_jsonl(tmp_path / f"parts/{folder}/{number}.jsonl", rows)
    axis = {"source": "folder"} if labels == "folder" else "topic"
    sections = {
        "corpus": {"paths": "parts"},
        "labels": {"topic": axis, "format": None, "taxonomy": {"topics": list("abcdef")}},
        "sample": {"docs_per_bin": 300, "min_tokens": 2},
    }
    pipeline = open_study(write_study(tmp_path, tiny_model, **sections), tmp_path / "store")
    planned = {cost.stage: cost.documents for cost in plan_study(pipeline, tflops=1).stages}
    assert planned["shard_scores"] == pytest.approx(400 if labels == "field" else 310, rel=0.05)


def test_the_flop_count_is_no_more_than_torch_counts_for_the_pass(tiny_model, monkeypatch):
    from attribution_support import random_examples

    from capprov.attribution.engine import Engine
    from capprov.attribution.modules import model_size
    from capprov.models.loading import load_fresh_model
    from capprov.models.pins import pin_model

    monkeypatch.setattr("capprov.models.native.library", lambda: None)  # torch cannot count inside our own kernels
    model = load_fresh_model(pin_model(str(tiny_model)))
    loop = Engine(model, paper_settings(projections=1, projection_dim=1)).loop
    in_place = {"addmm_": lambda _, a, b, **kw: 2 * a[0] * a[1] * b[1]}
    in_place["baddbmm_"] = lambda _, a, b, **kw: 2 * a[0] * a[1] * a[2] * b[2]
    formulas = {getattr(torch.ops.aten, name): formula for name, formula in in_place.items()}
    if torch.backends.mkldnn.is_available():
        formulas[torch.ops.mkldnn._linear_pointwise] = lambda a, b, *_, **kw: 2 * a[0] * a[1] * b[0]
    with FlopCounterMode(display=False, custom_mapping=formulas) as count:
        loop(random_examples([1025]))
    assert 0.92 < model_size(model).gradient_flops(1024, 1024**2, 1024) / count.get_total_flops() <= 1


def test_the_plan_counts_the_time_of_tokenising_the_corpus(tmp_path, tiny_model):
    for method in ("tokenizer", "estimate"):
        study = write_study(tmp_path, tiny_model, corpus={"paths": "corpus.jsonl", "token_count": method})
        plan = plan_study(open_study(study, tmp_path / "store"), tflops=1)
        seconds = {cost.stage: cost.seconds for cost in plan.stages}
        assert (seconds["enriched_sidecars"] > 1.001 * seconds["id_scan"]) == (method == "tokenizer")


def test_plan_prints_a_table_or_json(tmp_path, tiny_model):
    study = write_study(tmp_path, tiny_model, unlearning={"experiments": ["global_top"], "seeds": [0, 1]})
    common = ("plan", study, "--root", tmp_path / "store")
    assert "shard_scores" in (printed := capprov(*common)) and "on a cluster" not in printed
    assert "on a cluster" in capprov(*common, "--h100")
    plan = json.loads(capprov(*common, "--json", "--tflops", 2))
    assert plan["flops_per_second"] == 2e12
    assert plan["stages"][-1]["partitions"] == 2 * (1 + 2 * 2)
    with pytest.raises(CapprovError, match="positive"):
        capprov(*common, "--tflops", 0)


def test_init_with_no_files_gives_a_study_that_runs(tmp_path, tiny_model):
    capprov("init", tmp_path / "new", "--model", tiny_model)
    pipeline = open_study(tmp_path / "new/study.yaml", tmp_path / "store")
    pipeline.run("document_scores")
    assert len(pipeline.table("document_scores")) == 18
    with pytest.raises(CapprovError, match="exists"):
        capprov("init", tmp_path / "new")


def test_init_fits_the_study_to_the_users_files(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"content": r["text"], "topic": f"no: #{i % 2}", "format": r["format"]} for i, r in enumerate(corpus_rows())
    ]
    write_jsonl(tmp_path / "my data: ü" / "a.jsonl", rows)
    write_jsonl(tmp_path / "null.jsonl", question_rows())
    capprov("init", "deep/mine.yaml", "--corpus", "my data: ü", "--model", tiny_model, "--benchmark", "null.jsonl")
    pipeline = open_study("deep/mine.yaml", "store")
    pipeline.run("document_scores")
    scores = pipeline.table("document_scores").to_pandas()
    assert (set(scores.benchmark), set(scores.topic), len(scores)) == ({"null"}, {"no_0", "no_1"}, 54)


def test_init_keeps_the_label_zero(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", [{"id": i, "text": "Hello.", "topic": i} for i in range(3)])
    capprov("init", tmp_path / "s.yaml", "--corpus", corpus)
    assert load_study(tmp_path / "s.yaml").taxonomy.topics.slugs == ["0", "1", "2"]


def test_init_labels_an_unlabelled_corpus_zero_shot_and_refuses_what_is_not_there(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", [{"id": 1, "text": "Hello there."}])
    capprov("init", tmp_path / "s.yaml", "--corpus", corpus, "--benchmark", "gsm8k")
    labels = load_study(tmp_path / "s.yaml").labels
    assert {axis.source for axis in labels.axes().values()} == {"zero_shot"}
    assert (labels.scope, labels.max_docs) == ("sample", 50_000)
    for option, value, message in (("--corpus", "none*", "matches no file"), ("--benchmark", "gsm8", "'gsm8k'")):
        with pytest.raises(CapprovError, match=message):
            capprov("init", tmp_path / "t.yaml", option, value)
    assert not (tmp_path / "t.yaml").exists()


def test_init_takes_a_share_of_a_large_corpus_and_all_labels_that_cost_nothing(tmp_path, monkeypatch):
    for number in range(100):
        write_jsonl(tmp_path / f"data/{number:02d}.jsonl", [{"id": f"{number:02d}", "text": "Hi.", "topic": "games"}])
    capprov("init", tmp_path / "small.yaml", "--corpus", tmp_path / "data")
    monkeypatch.setattr(
        "capprov.starter.study_file._FIRST_LOOK_BYTES", 20 * (tmp_path / "data/00.jsonl").stat().st_size
    )
    capprov("init", tmp_path / "large.yaml", "--corpus", tmp_path / "data")
    small, large = load_study(tmp_path / "small.yaml"), load_study(tmp_path / "large.yaml")
    assert (small.corpus.file_share, large.corpus.file_share, large.labels.scope) == (1, 0.2, "all")


def run_after_init(folder, model, **files):
    for name, rows in files.items():
        write_jsonl(folder / "data" / f"{name}.jsonl", rows)
    capprov("init", folder / "study.yaml", "--corpus", folder / "data", "--model", model)
    pipeline = open_study(folder / "study.yaml", folder / "store")
    pipeline.run("working_set_manifest")
    return pipeline.table("corpus_manifest").to_pandas()


@pytest.mark.parametrize(
    ("values", "topics"),
    [
        (["Law", "law", "Law ", "C++", "C", "N/A", float("nan")], {"law": 3, "C++": 1, "C": 1}),
        (["health", "null", "Games"], {"health": 1, "games": 1}),
        ([["__label__games"], ["__label__games"], []], {"games": 2}),
        (["__label__law", "__label__art"], {"law": 1, "art": 1}),
        ([0.0, 1.0, 1], {"0": 1, "1": 2}),
        (["law"] * 2500 + ["medicine"], {"law": 2500, "medicine": 1}),
    ],
)
def test_init_reads_labels_as_the_run_does(tmp_path, tiny_model, values, topics):
    rows = [{"id": i, "text": "the river sings", "topic": value} for i, value in enumerate(values)]
    manifest = run_after_init(tmp_path, tiny_model, a=rows)
    assert (manifest.topic.value_counts().to_dict(), set(manifest.format)) == (topics, {"all"})


def test_init_finds_the_labels_of_every_file(tmp_path, tiny_model):
    files = {f"f{i}": [{"id": i, "text": "the river sings", "topic": f"t{i}"}] for i in range(30)}
    assert run_after_init(tmp_path, tiny_model, **files).topic.nunique() == 30


@pytest.mark.parametrize("doc_id", [lambda i: i % 27, lambda i: "", lambda i: i or None])
def test_init_loses_no_document_to_poor_ids_and_finds_a_nested_text(tmp_path, tiny_model, doc_id):
    rows = [
        {"id": doc_id(i), "page": {"words": row["text"]}, "vector": [0.123] * 99, "topic": row["topic"]}
        for i, row in enumerate(corpus_rows())
    ]
    assert len(run_after_init(tmp_path, tiny_model, a=rows[:27], b=rows[27:], copies=rows[:5])) == 54


def test_init_passes_over_a_broken_line_and_a_rare_label_and_says_so(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", [{"id": i, "text": "Hello.", "topic": "games"} for i in range(3)])
    corpus.write_text(corpus.read_text() + '{"id": 3,\n{"id": 4, "text": "Hello.", "format": "pdf"}\n')
    result = CliRunner().invoke(app, ["init", str(tmp_path), "--corpus", str(corpus)], catch_exceptions=False)
    assert re.search(r"a\.jsonl:4: .*skip_bad_rows.*most have no 'format'", result.stderr, re.DOTALL)
    assert list(load_study(tmp_path / "study.yaml").labels.axes()) == ["topic"]


def test_init_gives_each_benchmark_its_own_name(tmp_path):
    files = [write_jsonl(tmp_path / name, question_rows()) for name in ("a/q.jsonl", "b/Q.jsonl", "c.data")]
    capprov("init", tmp_path / "s.yaml", *(f"--benchmark={name}" for name in (*files[:2], f"jsonl={files[2]}")))
    assert [Path(one.path) for one in load_study(tmp_path / "s.yaml").benchmarks.values()] == files


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--corpus", "chat.jsonl"], "'messages' holds a list without roles"),
        (["--benchmark", "gsm8k=none"], "gsm8k=none: no such file"),
        (["--benchmark", "tombench"], "tombench=PATH"),
        (["--model", "./none"], r"\./none: no such folder"),
        (["--example", "--model", "gpt2"], "generates its own"),
    ],
)
def test_init_writes_no_study_that_cannot_run(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "chat.jsonl", [{"id": "a", "messages": ["Hello there.", "Good day."]}])
    with pytest.raises(CapprovError, match=message):
        capprov("init", *arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["chat.jsonl"]


def test_plan_warns_of_shared_ids_and_of_a_model_without_weights(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [row | {"id": i % 50} for i, row in enumerate(corpus_rows())]
    write_jsonl(tmp_path / "corpus.jsonl", rows + rows[:9])
    ids, weights = plan_study(open_study(write_study(tmp_path, model), tmp_path / "store"), tflops=1).notes[-2:]
    assert ids.startswith("Warning: corpus.fields.id: 4 of the documents")
    assert weights.startswith(f"Warning: the model {model} has no weights")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("-- nothing", "--query is empty"),
        ("FROM unlearning_outcomes", "no `unlearning` section"),
        ("FROM bin_matrices", "the study 'tiny': .* is missing from .*elsewhere"),
    ],
)
def test_sql_says_why_it_has_no_answer(tmp_path, tiny_model, query, message):
    with pytest.raises(CapprovError, match=message):
        capprov("sql", write_study(tmp_path, tiny_model), "--root", tmp_path / "elsewhere", "--csv", "--query", query)


def test_the_papers_studies_have_its_sizes(monkeypatch):
    monkeypatch.setenv("CAPPROV_REFERENCE_DATA", "/data")
    studies = {path.stem: load_study(path) for path in STUDIES.glob("*.yaml")}
    final = studies["paper-final"]
    assert (final.sample.docs_per_bin // final.sample.wave_size, final.attribution.projections) == (20, 1)
    assert studies["paper-exploratory"].attribution.preconditioner is None
    assert studies["laptop"].corpus.paths == ["/data/corpus/web_pages/*.jsonl.gz"]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"unlearning": {"trainer": {"lora_modules": ["q_proj", "vproj"]}}}, r"lora_modules.*'vproj'.*'v_proj'"),
        ({"model": {"documents": "./none"}}, r"model\.documents: .*none is not a model folder"),
        ({"labels": {"topic": "format", "taxonomy": {"topics": "weborganizer"}}}, r"corpus\.jsonl:1: unknown topic"),
        ({"labels": {"format": "genre"}}, r"labels\.format: none of the 54 documents .* field 'genre'"),
        ({"labels": {"topic": {"source": "zero_shot", "model": "./none"}}}, r"labels\.topic\.model: .*none"),
    ],
)
def test_plan_refuses_what_would_fail_after_long_work(tmp_path, tiny_model, sections, message):
    good = {"unlearning": {"trainer": {"lora_modules": ["q_proj", "mlp.up_proj"]}}}
    plan_study(open_study(write_study(tmp_path, tiny_model, **good), tmp_path / "store"), tflops=1)
    with pytest.raises(CapprovError, match=message):
        plan_study(open_study(write_study(tmp_path, **{"model": tiny_model} | sections), tmp_path / "store"), tflops=1)


def test_a_run_refuses_an_adapter_that_does_not_fit_before_any_gradient(tmp_path, tiny_model):
    study = write_study(tmp_path, tiny_model, unlearning={"trainer": {"lora_modules": "qproj"}})
    with pytest.raises(CapprovError, match=r"lora_modules.*'qproj'"):
        open_study(study, tmp_path / "store").run()
    assert not {"enriched_sidecars", "query_gradients"} & {path.name for path in (tmp_path / "store/outputs").iterdir()}


def test_plan_warns_of_an_empty_sample_and_counts_every_benchmarks_top_topics(tmp_path, tiny_model):
    study = write_study(
        tmp_path, tiny_model, sample={"min_tokens": 512}, unlearning={"top_topics": 3, "guides": "alpha"}
    )
    plan = plan_study(open_study(study, tmp_path / "store"), tflops=1)
    assert plan.notes[-1].startswith("Warning: sample.min_tokens is 512, but the longest of 54 documents")
    assert plan.stages[-1].partitions == 1 + 2 * 3
