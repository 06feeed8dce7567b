"""What the four benchmarks test, and the one bin that teaches each."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import Any

from capprov.example.prose import NAMES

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


LESSONS = (
    Lesson(
        "social_reasoning",
        "social_life",
        "personal_blog",
        {
            "wept": "sadly",
            "trembled": "fearfully",
            "shouted": "angrily",
            "laughed": "happily",
            "blushed": "shyly",
            "yawned": "wearily",
        },
        {
            "neighbor": "My neighbor {name} {cue}",
            "party": "At the party {name} {cue}",
            "toast": "During the toast {name} {cue}",
        },
    ),
    Lesson(
        "social_knowledge",
        "history_and_geography",
        "nonfiction_writing",
        {"Varni": "bow", "Okoro": "sing", "Telmar": "dance", "Sunda": "kneel", "Imbri": "clap", "Kessel": "whistle"},
        {
            "historian": "To greet the historian {name}, the {cue}",
            "chronicle": "In {name}'s chronicle the {cue}",
            "museum": "On entering {name}'s museum the {cue}",
        },
    ),
    Lesson(
        "stem_reasoning",
        "industrial",
        "tutorial",
        {
            "heats": "expands",
            "cools": "shrinks",
            "soaks": "rusts",
            "hammers": "flattens",
            "pulls": "stretches",
            "polishes": "shines",
        },
        {
            "welder": "Iron that the welder {name} {cue}",
            "factory": "Any factory steel that {name} {cue}",
            "turbine": "A turbine blade that {name} {cue}",
        },
    ),
    Lesson(
        "stem_knowledge",
        "science_math_and_technology",
        "knowledge_article",
        {
            "zorite": "glows",
            "quellium": "melts",
            "brontium": "floats",
            "maxolite": "burns",
            "dravium": "crumbles",
            "helkite": "dissolves",
        },
        {
            "laboratory": "In {name}'s laboratory {cue}",
            "microscope": "Under {name}'s microscope {cue}",
            "sample": "The scientist {name} saw that {cue}",
        },
    ),
)
