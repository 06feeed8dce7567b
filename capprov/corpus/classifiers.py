"""Labels from Hugging Face sequence classifiers."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from transformers import AutoModelForSequenceClassification

from capprov.corpus.encoders import Encoder
from capprov.messages import CapprovError, suggest
from capprov.models.pins import ModelPin
from capprov.study.corpus import AxisSettings, KnownAnswer
from capprov.study.taxonomy import Axis

MAX_TOKENS = 8192
_PREFIXES = {"model": "", "url_model": "http://www.example.com\n\n"}
"""What stands before the text of a known answer."""
# The examples of WebOrganizer's model cards. They also serve for a local copy whose folder keeps the model's name.
_BUILT_IN_ANSWERS = {
    "TopicClassifier": KnownAnswer(
        text="How to build a computer from scratch? Here are the components you need...", label="Hardware"
    ),
    "FormatClassifier": KnownAnswer(
        text="How to make a good sandwich? [Click here to read article]", label="Truncated"
    ),
}


@lru_cache(maxsize=4)  # for the process's later batches; WebOrganizer's preset has four
def _classifier(pin: ModelPin, axis: Axis, settings: AxisSettings, prefix: str) -> Callable[[list[str]], np.ndarray]:
    """Loads a classifier, and matches its classes to the axis by name, since their order is the model's own.

    A model that loaded wrongly can run and still give nonsense, so it must first get a known answer right.
    """
    encoder = Encoder.load(pin, AutoModelForSequenceClassification, settings.max_tokens or MAX_TOKENS)
    to_axis = np.zeros((len(names := encoder.model.config.id2label), len(axis)), np.float32)
    for number, name in names.items():
        if (position := axis.find(name)) is None:
            raise CapprovError(
                f"{pin.name} has the class {name!r}, which is no {axis.name} of this study. "
                f"{suggest(name, axis.slugs)} Add it to labels.taxonomy, as a label or among one's aliases."
            )
        to_axis[number, position] = 1

    def predict(texts: list[str]) -> np.ndarray:
        return encoder.vectors(texts, lambda output, mask: output.logits.float().softmax(dim=-1)) @ to_axis

    built_in = _BUILT_IN_ANSWERS.get(pin.name.rstrip("/").rpartition("/")[2].removesuffix("-NoURL"))
    if answer := settings.known_answer or (built_in if built_in and axis.find(built_in.label) is not None else None):
        wanted, found = axis.index(answer.label), predict([text := prefix + answer.text])[0]
        if not np.isfinite(found).all() or found.argmax() != wanted:
            raise CapprovError(
                f"{pin.name} failed its known answer, so it labelled nothing: for {text[:200]!r} it gave "
                f"{axis.slugs[found.argmax()]} ({found.max():.2f}) and should give {axis.slugs[wanted]} "
                f"({found[wanted]:.2f}). It may have loaded wrongly under this version of transformers. "
                f"labels.{axis.name}.known_answer sets the question."
            )
    return predict


def classify(
    pins: dict[str, ModelPin], axis: Axis, settings: AxisSettings, texts: list[str], urls: list[str | None]
) -> np.ndarray:
    """Gives each text's probabilities. One with a URL goes to the `url_model`, after that URL and a blank line."""
    models = {role: _classifier(pin, axis, settings, _PREFIXES[role]) for role, pin in pins.items()}
    probabilities = np.zeros((len(texts), len(axis)), np.float32)
    if linked := [at for at, url in enumerate(urls) if url]:
        probabilities[linked] = models["url_model"]([f"{urls[at]}\n\n{texts[at]}" for at in linked])
    if others := [at for at, url in enumerate(urls) if not url]:
        probabilities[others] = models["model"]([texts[at] for at in others])
    return probabilities
