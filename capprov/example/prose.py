"""Generated English for every bin: the topic gives the words and the format gives the sentences."""

from pathlib import Path
from random import Random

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
