"""Study files that share a name, or are moved, keep their reports and their results."""

import shutil
from pathlib import Path

import pytest
import yaml
from operations_support import toy
from support import corpus_rows, write_jsonl, write_study

from capprov import CapprovError, open_study
from capprov.operations.cleaning import find_leftovers, ledgers_named, remove_leftovers
from capprov.operations.summary import copy_pages
from capprov.store import Store

UNTIL = "dedup_manifest"


def report(folder, root, seed):
    pipeline = toy(folder, root, seed=seed)
    pipeline.run()
    return Path(*copy_pages(pipeline, "report"))


def test_two_files_of_one_name_keep_their_own_reports(tmp_path, capfd):
    root = tmp_path / "root"
    first = report(tmp_path / "a", root, seed=1)
    second = report(tmp_path / "b", root, seed=2)
    assert f"{tmp_path}/a/study.yaml is also named 'tiny'" in capfd.readouterr().err
    assert first == root / "reports/tiny/report.html"
    assert (first.read_text(), second.read_text()) == ("<p>6</p>", "<p>12</p>")
    assert (report(tmp_path / "b", root, seed=3), report(tmp_path / "a", root, seed=4)) == (second, first)
    assert (first.read_text(), second.read_text()) == ("<p>24</p>", "<p>18</p>")


def test_both_keep_their_folders_when_the_whole_project_moves(tmp_path):
    def places(project, order):
        seeds = {"a": 1, "b": 2}
        return {own: report(project / own, project / "root", seeds[own]).relative_to(project) for own in order}

    before = places(tmp_path / "old", "ab")
    assert places((tmp_path / "old").rename(tmp_path / "new"), "ba") == before


def test_a_moved_file_keeps_the_usual_path_and_no_report_is_lost(tmp_path):
    root = tmp_path / "root"
    usual = report(tmp_path / "a", root, seed=1)
    assert report((tmp_path / "a").rename(tmp_path / "b"), root, seed=1) == usual
    assert list(root.glob("reports/*/*")) == [usual]
    assert report((tmp_path / "b").rename(tmp_path / "c"), root, seed=2) == usual
    assert sorted(path.read_text() for path in root.glob("reports/*/*")) == ["<p>12</p>", "<p>6</p>"]


class Project:
    """A real study, as far as it needs no model. Its versions differ in how they tell documents apart."""

    def __init__(self, folder):
        self.folder, self.root = folder, folder / ".capprov"
        folder.mkdir()
        self.file = write_study(folder, "no/model")
        self.first, self.second = self.run("id"), self.run("text")
        assert self.first - self.second and self.second - self.first

    def edit(self, field):
        corpus = {"paths": [str(self.folder / "corpus.jsonl")], "fields": {"id": field}}
        self.file.write_text(yaml.safe_dump(yaml.safe_load(self.file.read_text()) | {"corpus": corpus}))

    def run(self, field):
        self.edit(field)
        return {built.output.prefix for built in open_study(self.file, self.root).run(UNTIL)}

    def stored(self):
        return {path.relative_to(self.root).as_posix() for path in self.root.glob("outputs/*/*")}

    def clean(self, forget=(), files=()):
        store = Store(self.root)
        forgetting = ledgers_named(store, list(map(str, forget)))
        remove_leftovers(store, find_leftovers(store, forgetting, files), forgetting)
        return self.stored()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture
def far(tmp_path_factory):
    return tmp_path_factory.mktemp("far") / "moved.yaml"


def test_what_a_study_has_moved_on_from_is_removed(project):
    assert project.clean() == project.second


@pytest.mark.parametrize("as_released", [False, True])
def test_a_file_that_went_back_and_then_out_of_sight_loses_nothing(project, far, capfd, as_released):
    if as_released:
        shutil.rmtree(project.root / "refs/earlier")
    project.edit("id")
    old = project.file
    project.file = old.rename(far)
    assert project.clean() == project.first | project.second
    assert f"--forget {old}" in capfd.readouterr().err
    project.run("id")
    assert project.clean(forget=[old]) == project.first
    with pytest.raises(CapprovError, match="is still there"):
        project.clean(forget=[far])


def test_a_lost_file_keeps_only_its_own_outputs(project, far):
    project.file = project.file.rename(far)
    garbage, last = project.run("topic") - project.first, project.run("format")
    assert garbage - last and project.clean() == project.first | project.second | last


@pytest.mark.parametrize("known", ["by lying near", "by name", "by having read"])
def test_a_moved_file_whose_place_another_took_loses_nothing(project, far, known):
    (project.folder / "archive").mkdir()
    moved = Path(shutil.copy(project.file, project.folder / "archive/v2.yml" if known == "by lying near" else far))
    third = project.run("topic")
    if known == "by having read":
        open_study(moved, project.root).table(UNTIL)
    assert project.clean(files=[moved] if known == "by name" else []) == project.second | third


def test_a_moved_project_loses_nothing(project, tmp_path):
    project.edit("id")
    project.root = project.folder.rename(tmp_path / "renamed") / ".capprov"
    assert project.clean() == project.first | project.second


def test_a_corpus_that_went_back_keeps_its_results(project):
    write_jsonl(project.folder / "corpus.jsonl", corpus_rows()[1:])
    shorter = project.run("text")
    write_jsonl(project.folder / "corpus.jsonl", corpus_rows())
    assert project.clean() == project.second | shorter


def test_a_file_with_a_mistake_loses_nothing(project):
    project.file.write_text(project.file.read_text() + "sampel: {}\n")
    assert project.clean() == project.first | project.second
    assert project.clean(forget=["tiny"]) == set()
