"""The report of a study whose answer is known, as a reader meets it: by keyboard, on a phone and in a paper."""

import html
import itertools
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import vl_convert
from decisions_support import FORMATS, command, planted_study
from report_support import (
    BLOG,
    PHONE,
    cell_centre,
    colliding_texts,
    in_view,
    open_everything,
    planted,
    report_of,
    report_page,
)
from support import corpus_rows, save_tiny_model, write_jsonl, write_study

from capprov import CapprovError, open_study
from capprov.report.maps import _map_figure, _marginals_figure
from capprov.report.plots import interval_panels
from capprov.report.style import CATEGORIES, OPPOSE, SUPPORT, figure_spec, render_png


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    return planted_study(folder, save_tiny_model(folder / "model", seed=1), name="earlier")


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model, other):
    trainer = {"learning_rate": 0.05, "max_steps": 2, "batch_size": 2, "check_docs": 2}
    pipeline = planted_study(
        tmp_path_factory.mktemp("page"),
        tiny_model,
        other.store.root,
        report={"passages": 2, "compare_with": str(other.file)},
        mixtures={"wet": {"targets": {"alpha": 1}, "tokens": 1000}},
        unlearning={"topics": ["rivers", "gardens", "markets"], "trainer": trainer},
    )
    with pytest.raises(CapprovError, match=r"report\.compare_with: this store has no maps of .*Run that study first"):
        pipeline.run()
    other.run("bin_matrices")
    pipeline.refresh()
    pipeline.run()
    return pipeline


def test_the_first_screen_and_the_command_give_the_same_right_answer(study):
    verdicts = {row["benchmark"]: row for row in study.table("verdicts").to_pylist()}
    assert [{name.split(" × ")[0] for name in row["regions"]} for row in verdicts.values()] == [{"rivers"}, {"gardens"}]
    printed = command("run", study).stdout
    assert printed.splitlines()[-1].startswith("Report: ")
    with report_page(study) as page:
        for card, (name, row) in zip(page.locator(".verdict").all(), verdicts.items(), strict=True):
            assert in_view(card) and card.locator("h3").inner_text() == name
            assert card.locator(".support a").all_inner_texts() == row["regions"]
            for answer in card.locator("dd:has(.grade)").all():
                grade, reason = answer.locator(".grade").inner_text(), answer.inner_text()
                reason = re.sub(" (Noise · Other causes|The runs)$", "", reason)
                assert f"{grade}.{reason.removeprefix(grade)}".replace("−", "-") in printed
        assert page.locator("figure:visible").count() <= 2


def test_the_keyboard_reaches_a_cells_documents(study):
    with report_page(study) as page:
        link = page.locator(".verdict").nth(1).locator(".support a").first
        for _ in range(20):
            page.keyboard.press("Tab")
            if link.evaluate("(link) => link === document.activeElement"):
                break
        page.keyboard.press("Enter")
        figure = page.locator("#map-beta figure.explored")
        figure.locator(".chart:focus").wait_for()
        assert figure.locator(".chosen-cell").inner_text().startswith(link.inner_text())
        for keys, chosen in (("Up Up Left", "rivers × short"), ("Down Down Right Right", "markets × long")):
            for key in keys.split():
                page.keyboard.press(f"Arrow{key}")
            assert figure.locator(".chosen-cell").inner_text().startswith(chosen)
            ids = [text.split(" · ")[1] for text in figure.locator("article .note").all_inner_texts()]
            assert ids and all(one.startswith(chosen.replace(" × ", "-")) for one in ids)
            assert in_view(figure.locator("article").first) and in_view(figure.locator(".chosen"))
        page.keyboard.press("Tab")
        page.keyboard.press("ArrowUp")
        assert figure.locator(".chosen-cell").inner_text().startswith("gardens × long")
        page.locator("#trust > details > summary").press("Enter")
        page.locator("#figure-reliability svg").wait_for()


def test_a_phone_shows_all_of_it_and_a_tap_brings_the_documents_into_view(study):
    with report_page(study, PHONE) as page:
        assert all(in_view(one) for one in page.locator(".verdict").first.locator("dd").all()[:2])
        figure = page.locator("#map-alpha figure.explored")
        page.touchscreen.tap(*cell_centre(figure, "markets", 1, len(FORMATS)))
        figure.locator(".chosen-cell", has_text="markets × long").wait_for()
        assert in_view(figure.locator("article").first)
        open_everything(page)
        assert colliding_texts(page) == []
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
        assert (
            page.evaluate("[...document.querySelectorAll('.chart')].filter((c) => c.scrollWidth > c.clientWidth + 1)")
            == []
        )


def test_passages_add_up_to_the_score_of_each_top_document(study):
    parts = study.table("passages").to_pandas().groupby(["benchmark", "doc_id"]).part.sum()
    scores = study.table("document_scores").to_pandas().set_index(["benchmark", "doc_id"]).score
    top = scores.groupby("benchmark", group_keys=False).nlargest(2)
    assert parts.to_dict() == pytest.approx(top.to_dict(), rel=1e-3)


def test_the_page_has_what_the_study_has(study, other):
    page = study.output("report").file("report.html").read_text(encoding="utf-8")
    for text in ("The mixture wet, for alpha, moves", '<mark class="supports"'):
        assert text in page
    assert '<li><a href="#mixtures">What should I train on?</a></li>' in page
    assert re.search(r"of the tokens, most of all to rivers × \w+.*, and from", page)
    assert "What differs from the study earlier?" in page
    assert study.table("comparison").drop(["other"]).to_pylist() == other.compare(study).regions.to_pylist()
    assert study.table("unlearning_verdicts")["reason"].to_pylist()[1] == "no_accuracy"


def test_passages_are_refused_before_any_work_where_the_engine_cannot_give_them(tmp_path, tiny_model):
    with pytest.raises(CapprovError, match=r"report\.passages: only attribution\.engine: capprov"):
        planted_study(tmp_path, tiny_model, report={"passages": 1}, attribution={"engine": "bergson"})


def test_a_study_that_saw_part_of_the_corpus_says_what_that_does(tmp_path, tiny_model):
    rows = [row for row in corpus_rows(per_bin=80) if row["format"] != "creative_writing" or row["id"][-2] == "-"]
    for at in range(4):
        write_jsonl(tmp_path / f"pages/{at}.jsonl", rows[at::4])
    path = write_study(
        tmp_path,
        tiny_model,
        corpus={"paths": ["pages"], "file_share": 0.5},
        labels={"source": "fields", "topic": "topic", "format": "format", "scope": "sample", "max_docs": 100},
        evaluation={"enabled": False},
        benchmarks={"alpha": {"kind": "jsonl", "path": "alpha.jsonl"}},
        analysis={"draws": 100},
    )
    (pipeline := open_study(path, tmp_path / "store")).run()
    page = html.unescape(pipeline.output("report").file("report.html").read_text(encoding="utf-8"))
    first_screen, _, rest = page.partition('<section id="maps"')
    assert "Only 2 of the corpus's 4 files were read." in first_screen and "bin sizes are estimates" in first_screen
    assert re.search(r"has (1\.[89]|2\.[012]) times their bytes.*counts of copies are too low", rest)
    short = [row["bin_id"] for row in pipeline.table("underfilled_bins").to_pylist()]
    assert rest.count('<td class="short">yes</td></tr>') == len(short)
    assert re.search(r"left these bins short: [^.]*Software × Creative Writing", rest)
    with pytest.raises(CapprovError, match=r"Set labels\.scope: all"):
        pipeline.mix("alpha", 100).export(documents=tmp_path / "chosen")


def drawn(spec):
    """The figure's texts, and the size of the smallest in points when it is printed 84 mm wide."""
    svg = ElementTree.fromstring(vl_convert.vegalite_to_svg(spec))
    texts = list(svg.iterfind(".//{*}text"))
    smallest = min(float(text.get("font-size").removesuffix("px")) for text in texts)
    return ["".join(text.itertext()) for text in texts], smallest * (84 / 25.4 * 72) / float(svg.get("width"))


def test_exported_figures_are_legible_in_a_column_and_cut_no_label(study):
    name = "a_benchmark_with_a_name_that_is_far_longer_than_any_limit_of_the_library_on_labels"
    report = report_of({name: planted(1, {BLOG: 12})})
    specs = {one.name: figure_spec(one) for one in (_map_figure(report, name), *_marginals_figure(report, name))}
    specs |= {one["name"]: one["spec"] for one in json.loads(study.output("report").file("figures.json").read_text())}
    for title, spec in specs.items():
        texts, points = drawn(spec)
        assert points >= 6 and not any("…" in text for text in texts), title
    assert name in "".join(drawn(next(iter(specs.values())))[0])


def test_captions_stand_alone(study):
    figures = json.loads(study.output("report").file("figures.json").read_text())
    captions = {one["name"]: one["caption"] for one in figures}
    assert captions["map-alpha"].startswith("Influence on alpha. ") and "gives each bin's z" in captions["map-alpha"]
    assert "γ is the change in accuracy" in captions["unlearning_matrix"]
    assert not any(re.search(r"\b(map|figure) (above|below)", caption) for caption in captions.values())


def test_panels_have_no_axis_under_a_gap():
    rows = [{"label": "a", "value": 1.0, "panel": name} for name in "xyz"]
    texts, _ = drawn(interval_panels(rows, "the axis").to_dict())
    assert texts.count("the axis") == 3


def test_a_control_character_in_a_name_is_drawn_as_a_question_mark():
    def png(name):
        spec = figure_spec(_map_figure(report_of({name: planted(1)}), name))
        return render_png(spec | {"datasets": dict.fromkeys(spec["datasets"], [])}, 1)  # noqa: RUF024

    assert png("red\x1b[31m") == png("red?[31m")


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
BLINDNESS = {
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


@pytest.mark.parametrize("kind", BLINDNESS)
def test_colours_that_tell_things_apart_do_so_for_the_colour_blind(kind):
    def distance(*pair):
        linear = np.array([[*bytes.fromhex(colour[1:])] for colour in pair]) / 255
        seen = (linear**2.2 @ np.transpose(BLINDNESS[kind])).clip(0, 1) ** (1 / 2.2)
        return 255 * np.linalg.norm(seen[0] - seen[1])

    assert distance(SUPPORT, OPPOSE) > 100
    assert min(itertools.starmap(distance, itertools.combinations(CATEGORIES[:6], 2))) > 30
    assert distance("#d62728", "#2ca02c") < 40 or kind != "deuteranopia"  # the usual red and green do not
