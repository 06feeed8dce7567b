"""A document whose tokens are settled. It needs only numpy, since both the tables and the models use it."""

from collections.abc import Sequence
from typing import Self

import numpy as np

NO_LOSS = -100
"""The label of a token that carries no loss, as trainers write it."""


class Tokenized(str):
    """A record of token ids, or a chat. People read the text, and the model reads `ids`.

    Tokenising the text again could give other tokens, or a second BOS. A slice of it is a plain string.
    """

    ids: np.ndarray
    trained: np.ndarray | None
    """Whether each token carries loss. None if all do."""

    def __new__(
        cls, text: str, ids: Sequence[int] | np.ndarray, trained: Sequence[bool] | np.ndarray | None = None
    ) -> Self:
        made = super().__new__(cls, text)
        made.ids = np.asarray(ids, np.uint32)
        made.trained = None if trained is None or np.all(trained[1:]) else np.asarray(trained, bool)
        return made


def own_ids(text: str) -> list[int] | None:
    """What a file stores beside the text, as `input_ids`."""
    return text.ids.tolist() if isinstance(text, Tokenized) else None


def own_labels(text: str) -> list[int] | None:
    """What a file stores beside the text as `labels`, if some tokens carry no loss."""
    if not isinstance(text, Tokenized) or text.trained is None:
        return None
    return np.where(text.trained, text.ids.astype(np.int64), NO_LOSS).tolist()


def with_ids(text: str, ids: Sequence[int] | None, labels: Sequence[int] | None) -> str:
    return text if ids is None else Tokenized(text, ids, None if labels is None else np.not_equal(labels, NO_LOSS))


def as_record(doc_id: str, text: str) -> dict[str, object]:
    """A line of a file of documents."""
    tokens = {"input_ids": own_ids(text), "labels": own_labels(text)}
    return {"id": doc_id, "text": str(text)} | {key: value for key, value in tokens.items() if value is not None}
