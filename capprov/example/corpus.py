"""Generates the synthetic corpus and benchmarks, and writes the corpus as Dolma3 lays it out."""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import yaml
import zstandard

from capprov.study.taxonomy import WEB_ORGANIZER

NAMES = ("Ada", "Ben", "Cleo", "Dev", "Elsa", "Finn", "Gita", "Hugo", "Iris", "Jon", "Kira", "Leo")
_ADJECTIVES = ("new", "old", "small", "large", "simple", "popular")
_VERBS = ("check", "choose", "compare", "find", "review", "share")
_DAYS = ("Monday", "Tuesday", "Friday", "Sunday")
TEXTS = yaml.safe_load(Path(__file__).with_name("texts.yaml").read_text("utf-8"))


def write_page(topic: str, format: str, rng: Random) -> str:
    """Two or three sentences that teach nothing a benchmark asks."""
    role, place, *things = TEXTS["topics"][topic].split()
    thing, other = rng.sample(things, 2)
    text = f"{TEXTS['formats'][format]} {rng.choice(TEXTS['closings'])}".format(
        role=role,
        place=place,
        thing=thing,
        other=other,
        name=rng.choice(NAMES),
        adjective=rng.choice(_ADJECTIVES),
        verb=rng.choice(_VERBS),
        day=rng.choice(_DAYS),
    )
    return text.replace(" a actor", " an actor").replace("A actor", "An actor")


_ITEMS_PER_CUE_AND_WORDING = 3
_CHOICES = 4


@dataclass(frozen=True)
class Question:
    text: str
    cue: str
    wording: str


@dataclass(frozen=True)
class Lesson:
    """A rule from cues to answers. No other bin of the corpus holds any of its answers."""

    benchmark: str
    topic: str
    format: str
    answers: Mapping[str, str]
    wordings: Mapping[str, str]
    """The benchmark's subtasks. A question also names a person, who never changes the answer.

    The cue comes last. A model this small learns such a rule on every seed, but one that must be fetched by attention
    only on some.
    """

    def split(self, rng: Random) -> tuple[list[Question], list[Question]]:
        """Questions for the benchmark, and different ones for the corpus."""
        tested, taught = [], []
        for cue, (wording, template) in product(self.answers, self.wordings.items()):
            names = rng.sample(NAMES, len(NAMES))
            questions = [Question(template.format(name=name, cue=cue), cue, wording) for name in names]
            tested += questions[:_ITEMS_PER_CUE_AND_WORDING]
            taught += questions[_ITEMS_PER_CUE_AND_WORDING:]
        return tested, taught

    def worked_example(self, question: Question) -> str:
        return f"{question.text} {self.answers[question.cue]}."

    def item(self, question: Question, rng: Random) -> dict[str, Any]:
        gold = self.answers[question.cue]
        choices = [gold, *rng.sample([answer for answer in self.answers.values() if answer != gold], _CHOICES - 1)]
        rng.shuffle(choices)
        return {
            "prompt": question.text,
            "choices": [f" {choice}" for choice in choices],
            "answer": choices.index(gold),
            "subset": question.wording,
        }


LESSONS = tuple(Lesson(**lesson) for lesson in TEXTS["lessons"])


_DOCUMENTS_PER_BIN = (4, 4, 4, 5, 6)
_COPIES = (1, 1, 1, 1, 1, 1, 1, 2)
_PLANTED_DOCUMENTS = 9
_PLANTED_COPIES = 7  # Dolma3 repeats its best documents up to 7 times
_EXAMPLES_PER_DOCUMENT = 8
_DOLMA_SPELLINGS = {"electronics_and_hardware": "electronics_and_hardare"}


@dataclass(frozen=True)
class Document:
    id: str
    text: str
    topic: str
    format: str
    copies: int


def generate(seed: int, topics: int) -> tuple[list[Document], dict[str, list[dict[str, Any]]]]:
    """The corpus's documents, and each benchmark's items."""
    rng = Random(seed)
    planted = {(lesson.topic, lesson.format): lesson for lesson in LESSONS}
    kept = list(dict.fromkeys([*(lesson.topic for lesson in LESSONS), *WEB_ORGANIZER.topics.slugs]))[:topics]
    documents, benchmarks = [], {}
    for topic, format in WEB_ORGANIZER.bins:
        if topic not in kept:
            continue
        if lesson := planted.get((topic, format)):
            tested, taught = lesson.split(rng)
            benchmarks[lesson.benchmark] = [lesson.item(question, rng) for question in tested]
            pages = [(text, _PLANTED_COPIES) for text in _teaching_pages(lesson, taught, rng)]
        else:
            count = rng.choice(_DOCUMENTS_PER_BIN)
            pages = [(write_page(topic, format, rng), rng.choice(_COPIES)) for _ in range(count)]
        for text, copies in pages:
            doc_id = str(uuid.UUID(int=rng.getrandbits(128), version=4))
            documents.append(Document(doc_id, text, topic, format, copies))
    return documents, benchmarks


def _teaching_pages(lesson: Lesson, questions: Sequence[Question], rng: Random) -> list[str]:
    """Worked examples that cover every cue in every wording equally, then a page like any other of the bin."""
    one_each = list(dict.fromkeys((q.cue, q.wording) for q in questions))
    slots = one_each * (_PLANTED_DOCUMENTS * _EXAMPLES_PER_DOCUMENT // len(one_each))
    rng.shuffle(slots)
    examples = [
        lesson.worked_example(rng.choice([q for q in questions if (q.cue, q.wording) == slot])) for slot in slots
    ]
    return [
        "\n".join([*examples[page::_PLANTED_DOCUMENTS], write_page(lesson.topic, lesson.format, rng)])
        for page in range(_PLANTED_DOCUMENTS)
    ]


def write_corpus(documents: Iterable[Document], folder: Path) -> int:
    """Writes every copy and returns how many. As in Dolma3, some copies are adjacent and some in another file."""
    shards: dict[Path, list[str]] = defaultdict(list)
    for position, document in enumerate(documents):
        for copy in range(document.copies):
            shard = (position + copy // 2) % 2
            path = folder / "data" / f"common_crawl-{document.topic}-0019" / f"shard_{shard:08d}.jsonl.zst"
            shards[path].append(json.dumps(_record(document)) + "\n")
    for path, lines in shards.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(zstandard.compress("".join(lines).encode()))
    return sum(map(len, shards.values()))


def _record(document: Document) -> dict[str, Any]:
    metadata = {
        "warc_url": f"https://synthetic.example/{document.topic}/{document.format}/{document.id[:8]}",
        "original_word_count": len(document.text.split()),
        "weborganizer_max": f"__label__{_DOLMA_SPELLINGS.get(document.topic, document.topic)}",
        "weborganizer_format_max": f"__label__{document.format}",
    }
    return {"id": document.id, "text": document.text, "metadata": metadata}
