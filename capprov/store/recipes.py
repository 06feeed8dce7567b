"""A recipe says what an output is made from, and its fingerprint is the output's address."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

from pydantic import BaseModel

Recipe = Mapping[str, Any]
"""JSON values, settings sections, dataclasses, and anything with a `fingerprint`, such as an output or a model."""


def _encode(value: Any) -> Any:
    if hasattr(value, "fingerprint"):
        return value.fingerprint
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    raise TypeError(f"a recipe cannot hold a {type(value).__name__}")


def plain(recipe: Any) -> Any:
    """Turns a recipe into plain JSON values."""
    return json.loads(json.dumps(recipe, default=_encode))


def fingerprint(recipe: Any) -> str:
    """A short hash of a recipe. The order of a dict's keys does not count, so put what is ordered in a list."""
    text = json.dumps(recipe, default=_encode, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]
