"""A file in any encoding is read right, or refused with its name and the key that says how to read it."""

import gzip
import json
import os
import pickle
import subprocess
import sys

import pytest
import yaml
from corpus_support import build, open_corpus, stored_documents
from evaluation_support import read
from typer.testing import CliRunner

from capprov import CapprovError
from capprov.files.records import BadRow, ReadPolicy, read_records
from capprov_assets.cli import app

RUSSIAN = ["Утром над рекой поднялся густой туман", "Библиотека закрывается в восемь часов вечера"]
POLISH = ["Wczoraj wieczorem śnieg zasypał całą drogę", "Książka leży na półce obok żółtej lampy"]
JAPANESE = ["図書館は夜の八時に閉まります", "予定表を机の上に置いてください"]  # the last byte of 表 is a backslash
FOREIGN = {
    "cp1251": RUSSIAN,
    "koi8-r": RUSSIAN,
    "cp1250": POLISH,
    "iso-8859-2": POLISH,
    "gbk": ["图书馆每天晚上八点关门", "今天早上河面上起了很大的雾"],
    "big5": ["圖書館每天晚上八點關門", "今天早上河面上起了很大的霧"],
    "shift_jis": JAPANESE,
    "euc-kr": ["도서관은 저녁 여덟 시에 문을 닫습니다", "오늘 아침 강 위에 안개가 짙게 끼었습니다"],
    "cp1253": ["Η βιβλιοθήκη κλείνει στις οκτώ το βράδυ", "Το πρωί είχε πυκνή ομίχλη στο ποτάμι"],
    "iso-2022-jp": JAPANESE,
}
WESTERN = [
    "It’s raining again",
    "We met at the café",
    "She said “no” — and left…",
    "A ticket costs £5 or €6",
    "Bake at 180°C for ½ hour",
    "A naïve résumé © 2020",
    "Die Bücherei schließt um fünf, und der Saal ist „groß“",
    "L’élève a reçu un gâteau à Noël, près du cœur de la forêt",
    "¿Dónde está la estación? Mañana lloverá en León",
    "A manhã em São Paulo começou com névoa",
    "Perché la città è così lontana dal mare?",
    "På söndag åker vi över sjön",
]
ENGLISH = [f"The ferry leaves at {hour} and returns before dark" for hour in range(500)]


def csv_of(texts):
    return "id,text,topic,format\r\n" + "".join(f'{i},"{text}",games,faq\r\n' for i, text in enumerate(texts))


def jsonl_of(texts):
    rows = [{"id": i, "text": text, "topic": "games", "format": "faq"} for i, text in enumerate(texts)]
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def texts_in(path, data, encoding=None):
    path.write_bytes(data)
    return [record["text"] for _, record in read_records(str(path), ReadPolicy(encoding=encoding))]


@pytest.mark.parametrize("encoding", FOREIGN)
@pytest.mark.parametrize(("english", "repeats"), [(0, 1), (0, 2000), (500, 1)], ids=["short", "long", "late"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, english, repeats):
    texts = ENGLISH[:english] + FOREIGN[encoding] * repeats
    for name, text, line in (("f.csv", csv_of(texts), english + 2), ("f.jsonl", jsonl_of(texts), english + 1)):
        with pytest.raises(CapprovError, match=rf"{name}:{line}: .*`encoding: "):
            texts_in(tmp_path / name, text.encode(encoding))
        assert texts_in(tmp_path / name, gzip.compress(text.encode(encoding)), encoding) == texts


def test_curly_quotes_at_the_start_do_not_hide_russian_at_the_end(tmp_path):
    texts = [f"{text}, doesn’t it?" for text in ENGLISH] + RUSSIAN * 100
    with pytest.raises(CapprovError, match="perhaps windows-1251"):
        texts_in(tmp_path / "f.csv", csv_of(texts).encode("cp1251"))


@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_needs_no_key(tmp_path, text):
    for texts in ([text], [*ENGLISH, text], [text] * 300, [f"{line}. {text}" for line in ENGLISH], [text, *WESTERN]):
        assert texts_in(tmp_path / "f.csv", csv_of(texts).encode("cp1252")) == texts


def test_real_pages_in_windows_1252_need_no_key(tmp_path, reference_data):
    files = sorted((reference_data / "corpus/web_pages").glob("*.jsonl*"))
    pages = [record["text"] for file in files for _, record in read_records(str(file))]
    texts = [" ".join(page.encode("cp1252", "ignore").decode("cp1252").replace('"', "").split()) for page in pages]
    for start, count in ((0, 3), (100, 30), (200, 300)):
        chosen = texts[start : start + count]
        assert len(chosen) == count
        assert texts_in(tmp_path / "f.csv", csv_of(chosen).encode("cp1252")) == chosen


@pytest.mark.parametrize("unicode", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("key", [None, "cp1251"])
def test_unicode_is_read_whatever_the_key_says(tmp_path, unicode, key):
    assert texts_in(tmp_path / "f.csv", csv_of(RUSSIAN).encode(unicode), key) == RUSSIAN


@pytest.mark.parametrize(("encoding", "damage"), [("gbk", b"\xff\xff"), ("gbk", b"\xb5"), ("utf-16", b"x")])
def test_characters_span_reads_and_damage_keeps_its_line(tmp_path, encoding, damage):
    texts = FOREIGN["gbk"] * 30_000
    data = csv_of(texts).encode(encoding)
    assert texts_in(tmp_path / "f.csv", data, encoding) == texts
    with pytest.raises(CapprovError, match=rf"f\.csv:60002: not {encoding.upper()} text"):
        texts_in(tmp_path / "f.csv", data + damage, encoding)


def test_a_bad_row_survives_pickling(tmp_path):
    with pytest.raises(BadRow) as caught:
        texts_in(tmp_path / "f.jsonl", jsonl_of(RUSSIAN).encode("cp1251"))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.txt"])
def test_a_corpus_is_read_with_its_key_and_again_when_that_changes(tmp_path, name):
    array = json.dumps([{"id": 1, "text": RUSSIAN[0], "topic": "games", "format": "faq"}], ensure_ascii=False)
    text = {"a.csv": csv_of(RUSSIAN[:1]), "a.jsonl": jsonl_of(RUSSIAN[:1]), "a.json": array, "a.txt": RUSSIAN[0]}[name]
    (tmp_path / "data/games").mkdir(parents=True)
    (tmp_path / "data/games" / name).write_bytes(text.encode("koi8-r"))
    labels = {"topic": "folders.0" if name == "a.txt" else "topic", "format": None}
    with pytest.raises(CapprovError, match=rf"{name}:\d: .*`encoding: "):
        build(open_corpus(tmp_path, labels=labels))
    for key, right in (("cp1251", False), ("koi8-r", True)):
        build(pipeline := open_corpus(tmp_path, {"encoding": key}, labels=labels))
        assert ([row["text"] for row in stored_documents(pipeline)] == RUSSIAN[:1]) == right
    assert build(open_corpus(tmp_path, {"encoding": "KOI8_R"}, labels=labels)) == []


def test_documents_in_another_encoding_are_not_taken_for_notes(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_text(jsonl_of(ENGLISH[:1]))
    (tmp_path / "data/b.json").write_bytes(jsonl_of(RUSSIAN).encode("cp1251"))
    with pytest.raises(CapprovError, match=r"b\.json:1: not UTF-8"):
        build(open_corpus(tmp_path))


@pytest.mark.parametrize("name", ["cp-russian", "base64"])
def test_an_unknown_encoding_is_named_with_its_key(tmp_path, name):
    with pytest.raises(CapprovError, match=rf"study\.yaml:\d+: corpus\.encoding: unknown encoding '{name}'"):
        open_corpus(tmp_path, {"encoding": name})


def test_a_benchmark_and_its_solved_examples_are_read_with_its_key(tmp_path):
    items, shots = tmp_path / "quiz.csv", tmp_path / "shots.csv"
    text = f"question,A,B,answer\n{POLISH[0]},tak,nie,A\n{POLISH[1]},tak,nie,B\n"
    items.write_bytes(text.encode("cp1250"))
    with pytest.raises(CapprovError, match=r"quiz\.csv:2: .*`encoding: "):
        read("csv", items)
    for encoding in ("cp1250", "utf-8"):
        shots.write_bytes(text.encode(encoding))
        found = read("csv", items, encoding="cp1250", shots_path=str(shots))
        assert [item.question for item in found.items + found.shots] == POLISH * 2
    with pytest.raises(ValueError, match="`encoding` is for the files"):
        read("gsm8k", encoding="cp1250")


def test_init_and_compare_take_the_encoding(tmp_path):
    def capprov(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    corpus, study, scores = tmp_path / "pages.csv", tmp_path / "study.yaml", tmp_path / "scores.csv"
    corpus.write_bytes(csv_of(RUSSIAN).encode("cp1251"))
    with pytest.raises(CapprovError, match=r"pages\.csv:2: .*--encoding"):
        capprov("init", study, "--corpus", corpus)
    assert capprov("init", study, "--corpus", corpus, "--encoding", "cp-russian").exit_code == 2
    capprov("init", study, "--corpus", corpus, "--encoding", "Windows-1251")
    assert yaml.safe_load(study.read_text())["corpus"]["encoding"] == "cp1251"

    scores.write_bytes("topic,mean_score\nздоровье,9\nполитика,1\nнаука,2\nспорт,1\nигры,2\n".encode("cp1251"))
    with pytest.raises(CapprovError, match=r"scores\.csv:2: .*--encoding"):
        capprov("compare", scores)
    result = json.loads(capprov("compare", scores, "--encoding", "cp1251", "--json").stdout)
    assert result["leverage"]["scores"]["topic"] == "здоровье"


def test_a_label_that_the_locale_lacks_is_printed_with_an_escape(tmp_path):
    (tmp_path / "scores.csv").write_bytes("topic,mean_score\ncafé,9\nb,1\nc,2\nd,1\n".encode())
    command = [sys.executable, "-c", "from capprov_assets.cli import main; main()", "compare", tmp_path / "scores.csv"]
    assert rb"caf\xe9" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_utf8_is_known_behind_any_amount_of_ascii(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "plain"}\n' * 70_000 + '{"text": "Москва"}\n', encoding="utf-8")
    assert list(read_records(path, ReadPolicy(encoding="cp1251")))[-1] == (70_001, {"text": "Москва"})
    path.write_bytes(path.read_text("utf-8").encode("cp1251") + b'{"text": "\x98"}\n')
    with pytest.raises(CapprovError, match=r"a\.jsonl:70002: not CP1251"):
        list(read_records(path, ReadPolicy(encoding="cp1251")))


def test_the_choice_is_printed_with_words_that_show_whether_it_is_right(tmp_path, capfd):
    texts = [*ENGLISH, "We met at the café in León"]
    assert texts_in(tmp_path / "a.csv", csv_of(texts).encode("cp1252")) == texts
    assert "a.csv:502: read as Windows-1252, which gives 'café León" in " ".join(capfd.readouterr().err.split())
