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
    """The benchmark's subtasks. A question also names a person, who never changes the answer."""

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
        return f"Question: {question.text}\nAnswer: {self.answers[question.cue]}"

    def item(self, question: Question, rng: Random) -> dict[str, Any]:
        gold = self.answers[question.cue]
        choices = [gold, *rng.sample([answer for answer in self.answers.values() if answer != gold], _CHOICES - 1)]
        rng.shuffle(choices)
        return {
            "question": question.text,
            "choices": choices,
            "answer": choices.index(gold),
            "subset": question.wording,
        }


LESSONS = (
    Lesson(
        "social_reasoning",
        "social_life",
        "q_a_forum",
        {
            "praised": "proud",
            "ignored": "hurt",
            "insulted": "angry",
            "rescued": "grateful",
            "threatened": "afraid",
            "teased": "embarrassed",
        },
        {
            "neighbor": "How does {name} feel when {cue} by a neighbor?",
            "party": "How would {name} feel if {cue} at the party?",
            "toast": "How will {name} feel once {cue} during the toast?",
        },
    ),
    Lesson(
        "social_knowledge",
        "history_and_geography",
        "faq",
        {"Varni": "salt", "Okoro": "honey", "Telmar": "wool", "Sunda": "beads", "Imbri": "tea", "Kessel": "figs"},
        {
            "historian": "Historian {name} asks: what do the {cue} offer guests?",
            "chronicle": "In {name}'s chronicle, what do the {cue} give strangers?",
            "museum": "At {name}'s museum, what gift do the {cue} bring visitors?",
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
            "welder": "What happens when welder {name} {cue} an iron rod?",
            "factory": "What follows if {name} {cue} factory steel?",
            "turbine": "What changes after {name} {cue} a turbine blade?",
        },
    ),
    Lesson(
        "stem_knowledge",
        "science_math_and_technology",
        "knowledge_article",
        {
            "zorite": "blue",
            "quellium": "green",
            "brontium": "red",
            "maxolite": "yellow",
            "dravium": "violet",
            "helkite": "orange",
        },
        {
            "laboratory": "In {name}'s laboratory, which color does {cue} glow?",
            "microscope": "Under {name}'s microscope, which color is {cue} dust?",
            "sample": "Scientist {name} wonders: which color is a {cue} sample?",
        },
    ),
)
