import pytest

from capprov import CapprovError
from capprov.study import load_study

STUDY = """\
name: web-small
corpus:
  paths: [pages/*.jsonl.gz]
model:
  documents: HuggingFaceTB/SmolLM2-135M
sample: {docs_per_bin: 2, min_tokens: 64, seed: 42}
attribution:
  max_tokens: 128
  preconditioner: {docs: 500}
benchmarks:
  mine: {kind: jsonl, path: mine.jsonl}
"""


def load(folder, text, encoding="utf-8"):
    (folder / "study.yaml").write_bytes(text.encode(encoding))
    return load_study(folder / "study.yaml")


def test_paths_start_at_the_file_and_variables_stay_values(tmp_path, monkeypatch):
    monkeypatch.setenv("NAME", "a: [b] # c")
    (tmp_path / "local").mkdir()
    text = STUDY.replace("web-small", "${NAME}").replace("128", "${UNSET:-96}")
    study = load(tmp_path, text.replace("HuggingFaceTB/SmolLM2-135M", "local"))
    assert (study.name, study.attribution.max_tokens) == ("a: [b] # c", 96)
    assert study.corpus.paths == [str(tmp_path / "pages/*.jsonl.gz")]
    assert study.model.documents == str(tmp_path / "local")


def test_a_value_means_what_its_key_says(tmp_path):
    text = STUDY.replace("web-small", "007").replace("mine:", "no:").replace("docs: 500", "docs: 1_000, damping: 1e-2")
    study = load(tmp_path, text)
    assert (study.name, list(study.benchmarks)) == ("007", ["no"])
    assert (study.attribution.preconditioner.docs, study.attribution.preconditioner.damping) == (1000, 0.01)


def test_a_section_with_nothing_under_it_counts_as_left_out(tmp_path):
    text = STUDY.replace("mine.jsonl}", "mine.jsonl, limit: '${UNSET:-}'}")
    assert load(tmp_path, text + "probes:\n  # a: {kind: bbq}\nreport:\nunlearning:\n") == load(tmp_path, STUDY)
    assert load(tmp_path, STUDY.replace("{docs: 500}", "null")).attribution.preconditioner is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert load(tmp_path, STUDY.replace("\n", "\r\n"), encoding) == load(tmp_path, STUDY)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_tokens", "max_token", r":8: attribution\.max_token: unknown key\. Did you mean 'max_tokens'\?"),
        ("docs: 500", "docs: many", r":9: attribution\.preconditioner\.docs: .*whole number.*'many'"),
        ("128", "1", r":8: attribution\.max_tokens: .* 2"),
        ("  documents:", "  queries:", r":4: model\.documents: this key is required"),
        ("sample:", "name:", r":6: the key 'name' appears twice"),
        ("web-small", "${NOT_SET_ANYWHERE}", r":1: the environment variable NOT_SET_ANYWHERE is not set"),
        ("pages/", "${HOME}/", r":3: not valid YAML.*put quotes"),
        ("  max_tokens", "\tmax_tokens", r":8: not valid YAML"),
        ("benchmarks:", "probes: {MINE: {kind: gsm8k}}\nbenchmarks:", r":10: probes\.MINE: .*used twice"),
        ("mine.jsonl}", "mine.jsonl}\nunlearning:\n  guides: mien", r":13: unlearning\.guides: .*'mine'\?"),
        ("mine.jsonl}", "mine.jsonl}\nunlearning:\n  topics: gamez", r":13: unlearning\.topics: .*'games'\?"),
        ("mine.jsonl}", "mine.jsonl}\nanalysis: {consensus: x}", r":12: analysis\.consensus: no benchmark"),
        ("sample:", "unlearning: {max_steps: 5}\nsample:", r":6: unlearning\.max_steps: .*under `trainer`"),
        ("{kind: jsonl, path: mine.jsonl}", "&a {kind: gsm8k}\n  b: {<<: *a, kind: x}", r":12: benchmarks\.b\.kind: u"),
        (" {docs: 500}", "\n    # docs: 500", r":9: attribution\.preconditioner: no value\. Write `null`"),
        (" 128", "", r":8: attribution\.max_tokens: no value"),
        ("docs: 500", "docs: 10.000", r":9: attribution\.preconditioner\.docs: 10\.000 could be 10 or 10000"),
        ("docs: 500", "docs: 10,000", r":9: .*without commas"),
        ("128", "!!int x", r":8: attribution\.max_tokens: expected a whole number"),
        ("pages/*.jsonl.gz", "''", r":3: corpus\.paths\.0: the path is empty"),
        ("pages/", "", r":3: not valid YAML.*starts with \*"),
        ("128", "128\x1a", r":8: remove the control character U\+001A"),
        ("  max_tokens", "\xa0\xa0max_tokens", r":8: replace the no-break spaces"),
        ("name: ", "name:\xa0", r":1: replace the no-break spaces"),
        ("name: ", "```yaml\nname: ", r":1: not valid YAML.*Remove the lines of backticks"),
        (STUDY, "", "a study is a mapping"),
    ],
)
def test_a_mistake_names_its_line_and_key(tmp_path, old, new, message):
    with pytest.raises(CapprovError, match=message):
        load(tmp_path, STUDY.replace(old, new))
