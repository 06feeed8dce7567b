"""The analysis stages and the report, through the real pipeline on a tiny model."""

import json
import random
import re
import shutil

import pytest
import yaml
from PIL import Image
from report_support import cell_centre, open_everything, report_page
from support import question_rows, sentence, write_jsonl, write_study

from capprov import Pipeline, open_study
from capprov.analysis.compare import compare_files
from capprov.analysis.lexical import source_name
from capprov.exports import export
from capprov.messages import WiringError
from capprov.operations.previews import preview, study_report_inputs
from capprov.report import documents
from capprov.report.recipe import public_location, settings_text
from capprov.report.sections import ReportInputs
from capprov.stages import all_stages
from capprov.stages.analysis.matrices import Captions
from capprov_assets.commands.run import run_locally

MARKUP = """</script><script>window.hacked = 1</script><img src=x onerror="window.hacked = 1"><!-- {{ 7 * 7 }} & """
BENCHMARK = "<b>a'b\"</b> ![x](y)"
TOPICS, FORMATS = ["=cats", "<i>dogs</i>", 'it\'s "fish" \\'], ["long", "short", "rare", "none"]
SECTIONS = {
    "labels": {
        "source": "fields",
        "topic": "topic",
        "format": "format",
        "taxonomy": {"topics": TOPICS, "formats": FORMATS},
    },
    "benchmarks": {
        BENCHMARK: {"kind": "jsonl", "path": "alpha.jsonl", "domain": "social", "capability": "reasoning"},
        "beta": {"kind": "jsonl", "path": "beta.jsonl", "domain": "stem", "capability": "reasoning"},
    },
    "probes": {"gamma": {"kind": "jsonl", "path": "gamma.jsonl"}},
    "analysis": {"draws": 100, "consensus": ["beta", "gamma"]},
    "report": {"passages": 1},
}


def write_inputs(folder):
    rng, questions = random.Random(0), question_rows(16, 1)
    rows = [
        {"id": f"secret-{t}-{f}-{i}", "text": MARKUP + sentence(rng, 12), "topic": topic, "format": format}
        | {"url": f"https://hidden.example/{t}/{f}/{i}"}
        for t, topic in enumerate(TOPICS)
        for f, format in enumerate(FORMATS[:3])
        for i in range(1 if format == "rare" else 3)
    ]
    (copy,) = [row for row in rows if row["id"] == "secret-1-0-0"]
    copy["text"] += f" {questions[0]['question']} {questions[0]['choices'][questions[0]['answer']]}"
    for name, own in {"corpus": rows, "alpha": questions, "gamma": question_rows(6, 3)}.items():
        write_jsonl(folder / f"{name}.jsonl", own)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write_inputs(folder)
    return folder


@pytest.fixture(scope="module")
def study(folder, tiny_model):
    def opened(**sections):
        attribution = {"max_tokens": 160, "projections": 2, "preconditioner": None}
        return open_study(
            write_study(folder, tiny_model, **(SECTIONS | {"attribution": attribution} | sections)), folder / "store"
        )

    return opened


@pytest.fixture(scope="module")
def pipeline(study):
    pipeline = study()
    pipeline.run(until="report")
    return pipeline


def page_of(pipeline):
    pipeline.run(until="report")
    return pipeline.output("report").file("report.html").read_text(encoding="utf-8")


def figures_of(pipeline):
    return {
        figure["name"]: figure["spec"]
        for figure in json.loads(pipeline.output("report").file("figures.json").read_text())
    }


def test_every_bin_has_a_row_and_bin_sums_agree_with_document_scores(pipeline):
    table = pipeline.table("bin_matrices").to_pandas().set_index(["benchmark", "bin_id"])
    assert len(table) == 3 * 12
    assert table[table.doc_count == 0][["mean_score", "zscore", "signed_mass"]].isna().all(axis=None)
    assert (table.doc_count == 0).sum() == 3 * 3
    sums = pipeline.table("bin_sum_scores").to_pandas().set_index(["benchmark", "bin_id"]).mean_score
    assert table.mean_score.tolist() == pytest.approx(sums[table.index].tolist(), abs=1e-6, nan_ok=True)
    assert table.absolute_mass["gamma"].isna().all()
    assert table.absolute_mass["beta"].notna().sum() == 9
    assert [png[:4] for png in preview(pipeline, "bin_matrices").pictures.values()] == [b"\x89PNG"] * 3


def test_a_browser_with_no_network_shows_a_cells_documents_as_text(pipeline):
    with report_page(pipeline) as page:
        open_everything(page)
        assert page.locator(".chart svg").count() == page.locator("figure").count() > 5
        assert {one.get_attribute("data-figure") for one in page.locator(".chart").all()} == {*figures_of(pipeline)}
        figure = page.locator("#maps figure.explored").first

        def click(topic, format):
            page.mouse.click(*cell_centre(figure, TOPICS[topic], format, len(FORMATS)))
            return figure.locator(".documents")

        assert click(0, 3).locator("article").count() == 0
        panel = click(1, 0)
        scores = pipeline.table("document_scores").to_pandas()
        own = scores[(scores.benchmark == BENCHMARK) & scores.doc_id.str.startswith("secret-1-0")].sort_values("score")
        expected = [*own[own.score > 0].doc_id[::-1], *own[own.score < 0].doc_id]
        assert [text.split(" · ")[1] for text in panel.locator("article .note").all_inner_texts()] == expected
        assert all(text.startswith(MARKUP) for text in panel.locator(".excerpt").all_text_contents())
        assert panel.locator(".chosen-cell").inner_text().startswith("<i>dogs</i> × long: z = ")
        assert "secret-1-0-0" in panel.locator("article:has(.copy)").inner_text()
        assert page.locator(".marked .excerpt").first.text_content().startswith(MARKUP)
        assert BENCHMARK in page.locator("#answer").inner_text()
        assert page.locator("img, b, i").count() == 0
        assert page.evaluate("window.hacked") is None


def test_a_flagged_benchmark_is_flagged_on_its_figures_and_in_the_findings(pipeline):
    warning = Captions(pipeline).warnings["beta"]
    for name in ("map-beta", "correlations"):
        assert warning in " ".join(figures_of(pipeline)[name]["title"]["subtitle"])
    assert any(warning in finding for finding in pipeline.table("findings")["finding"].to_pylist())
    assert pipeline.output("bin_matrices").recipe["inputs"]["warnings"]["beta"] == warning


def test_a_chart_that_cannot_be_drawn_fails_no_data(study, monkeypatch, capfd):
    def broken(*_, **__):
        raise ValueError("no fonts")

    monkeypatch.setattr("vl_convert.vegalite_to_png", broken)
    pipeline = study(analysis={"draws": 101})
    assert "stability" in run_locally(pipeline).complete
    assert "The pictures of stability could not be drawn: ValueError: no fonts" in capfd.readouterr().err


def test_the_report_refuses_a_table_that_no_stage_has(pipeline):
    inputs = study_report_inputs(pipeline)
    assert inputs.rows("unlearning_outcomes") == []
    with pytest.raises(WiringError, match="Did you mean 'bin_matrices'"):
        inputs.rows("bin_matrix")


def test_names_stay_text_in_markdown(pipeline):
    summary = pipeline.output("report").file("summary.md").read_text(encoding="utf-8")
    assert BENCHMARK in re.sub(r"\\(.)", r"\1", summary)
    assert not re.search(r"(?<!\\)[<\[!]", summary)


def test_the_published_report_has_no_document_and_no_local_path(pipeline, study, folder):
    private = ["secret-", "hidden.example", "window.hacked"]
    assert all(text in page_of(pipeline) for text in private)
    public = study(report={"include_documents": False, "passages": 1})
    page = page_of(public) + json.dumps(figures_of(public))
    assert not any(text in page for text in [*private, str(folder)])
    assert public.output("stability").fingerprint == pipeline.output("stability").fingerprint


def test_exports(pipeline, tmp_path):
    files = export(pipeline, "bins", tmp_path)
    assert files[1].read_text().splitlines()[0] == "topic_label,format_label,mean_score,zscore,doc_count"
    (r,) = [
        row["pearson"]
        for row in pipeline.table("correlations").to_pylist()
        if (row["benchmark"], row["other"]) == ("beta", "gamma")
    ]
    assert compare_files(files, 100)["pearson"]["beta"]["gamma"] == pytest.approx(r)
    assert export(pipeline, "report", tmp_path)[0].read_text(encoding="utf-8") == page_of(pipeline)
    export(pipeline, "figures", tmp_path)
    for name in figures_of(pipeline):
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Image.open(tmp_path / f"{name}.png").convert("L").getextrema() == (0, 255)


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        ({"analysis": {"seed": 1}}, {"stability", "contrasts", "correctness", "report"}),
        ({"analysis": {"top_bins": 1}}, {"stability", "lexical_profiles", "report"}),
        ({"analysis": {"consensus": None}}, {"consensus", "report"}),
        ({"report": {"excerpt_chars": 50}}, {"bin_documents", "report"}),
        ({"attribution": {"batch_tokens": 500}}, set()),
    ],
)
def test_a_setting_redoes_only_what_it_changes(pipeline, change, redone):
    ((section, values),) = change.items()
    study = pipeline.study.model_copy(update={section: getattr(pipeline.study, section).model_copy(update=values)})
    changed = Pipeline(study, pipeline.store, all_stages())
    addresses = [
        {name: [own.fingerprint for own in one.outputs(name)] for name in one.order("report")}
        for one in (pipeline, changed)
    ]
    assert {name for name in addresses[0] if addresses[0][name] != addresses[1][name]} == redone


def test_the_barest_study_says_what_it_could_not_estimate(study):
    pipeline = study(
        labels={"source": "fields", "topic": "topic", "format": None, "taxonomy": {"topics": TOPICS}},
        sample={"docs_per_bin": 1, "min_tokens": 2},
        attribution={"max_tokens": 160, "projections": 1, "preconditioner": None},
        benchmarks={"beta": {"kind": "jsonl", "path": "beta.jsonl"}},
        evaluation={"enabled": False},
        probes={},
        analysis={"draws": 100},
    )
    page = page_of(pipeline)
    assert (
        "Noise from documents and projections cannot be estimated with one document a topic and one projection" in page
    )
    assert "the queries were not evaluated" in page
    assert 'id="contrasts"' not in page
    assert not re.search(r"\b(None|nan)\b", " ".join(pipeline.table("findings")["finding"].to_pylist()))


def test_an_index_gives_probes_documents_and_variants_are_compared(study):
    pipeline = study(
        attribution={"max_tokens": 160, "projections": 2, "preconditioner": None, "keep_index": True},
        benchmarks={"beta": {"kind": "jsonl", "path": "beta.jsonl"}},
        queries={"compare_variants": ["base"]},
    )
    assert 'data-benchmark="gamma"' in page_of(pipeline)
    assert pipeline.table("bin_matrices")["absolute_mass"].null_count == 3 * 3
    # With one model, both variants are the same query.
    assert "correlates with its own at r = +1.00." in " ".join(pipeline.table("findings")["finding"].to_pylist())


def test_a_partial_map_says_so_wherever_it_is_shown(study, tmp_path):
    sections = {
        "sample": {"docs_per_bin": 3, "min_tokens": 2, "wave_size": 2},
        "attribution": {"max_tokens": 32, "projections": 2, "preconditioner": None, "allow_partial": True},
        "benchmarks": {"beta": {"kind": "jsonl", "path": "beta.jsonl"}},
        "probes": {},
        "analysis": {"draws": 100},
    }
    pipeline = study(**sections)
    pipeline.run(until="shard_scores")
    lost = next(row["shard"] for row in pipeline.table("shards").to_pylist() if row["wave"] == 1)
    shutil.rmtree(pipeline.output("shard_scores", lost).location)
    pipeline = study(**sections)
    for name in pipeline.order("report"):
        for key in pipeline.keys(name) if name != "shard_scores" else ():
            pipeline.build(name, key)

    notice = "Partial map: only 1 of 2 waves of documents are scored."
    assert f'<p class="notice">{notice}</p>' in pipeline.output("report").file("report.html").read_text(
        encoding="utf-8"
    )
    assert {spec["title"]["subtitle"][0] for spec in figures_of(pipeline).values()} == {notice}
    for summary in (preview(pipeline, "stability").summary, pipeline.output("report").file("summary.md").read_text()):
        assert notice in summary.replace("\\", "")
    assert [path.name for path in export(pipeline, "bins", tmp_path)] == ["zscored_beta_partial.csv"]
    assert max(pipeline.table("bin_matrices")["doc_count"].to_pylist()) == 2

    assert "Partial map" not in page_of(study(**sections))


def test_the_drill_down_is_bounded_at_the_papers_scale(pipeline):
    rows = [
        {"benchmark": "beta", "bin_id": cell, "side": "top", "place": place, "doc_id": f"{cell}-{place}", "score": 1.0}
        | {"url": "u" * 3000, "excerpt": "x" * 10_000}
        for cell in range(4 * 576 * 2)
        for place in range(1, 21)
    ]
    found = documents.cell_documents(
        ReportInputs(pipeline.study, pipeline.study.taxonomy, lambda table: rows if table == "bin_documents" else [])
    )
    assert len(found["cells"]) == 3 * 4 * 576 * 2
    assert found["shortened"]
    assert len(json.dumps(found)) < 9e6


def test_the_recipe_holds_the_settings_but_no_password(pipeline):
    settings = yaml.safe_load(pipeline.output("report").recipe["inputs"]["settings"])
    assert (settings["attribution"]["projection_dim"], settings["corpus"]["paths"]) == (16, ["…/corpus.jsonl"])
    assert public_location("https://me:pw@host.example/a.jsonl?signature=1") == "https://host.example/a.jsonl"
    assert public_location("s3://key:se/cret@bucket/a.jsonl") == "s3://bucket/a.jsonl"
    assert public_location("file:///home/me/a.jsonl") == "…/a.jsonl"
    for kept in ("hf://datasets/owner/name@v1/a.jsonl", "https://host.example:8080/name@v1/a.jsonl"):
        assert public_location(kept) == kept


def test_the_published_recipe_has_no_bucket_and_no_known_answer(study):
    topic = {"source": "classifier", "model": "owner/model", "known_answer": {"text": "A page.", "label": "=cats"}}
    sections = {
        "corpus": {"paths": ["s3://our-bucket/our-folder/*.jsonl"]},
        "labels": SECTIONS["labels"] | {"topic": topic},
    }
    for included in (True, False):
        text = settings_text(study(**sections, report={"include_documents": included}).study)
        assert [private in text for private in ("our-bucket", "our-folder", "A page.")] == [included] * 3


def test_a_dolma3_source_is_its_collection():
    files = ["data/common_crawl-games-0019/a.jsonl.zst", "olmocr_science_pdfs-health-part1/a.jsonl.zst"]
    assert [source_name(file, dolma3=True) for file in files] == ["common_crawl", "olmocr_science_pdfs"]
    assert source_name("web-2024/a.jsonl") == "web-2024"
