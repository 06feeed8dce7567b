"""The generated texts: ordinary prose for every bin, and the lessons that the four benchmarks test."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import yaml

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
