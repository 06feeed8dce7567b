"""Errors that users can act on."""

from asyncio import CancelledError
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from capprov.messages.secrets import masked


class CapprovError(Exception):
    """A mistake in the input or the setup. The message names the cause and place, and prints with no traceback."""


class WiringError(RuntimeError):
    """A mistake in the code of a stage, such as reading what it does not declare."""


class NotBuilt(CapprovError):
    """An output is needed that is not in the store yet."""

    def __init__(self, stage: str, key: str | None = None) -> None:
        self.stage, self.key = stage, key
        what = stage if key is None else f"{stage}[{key}]"
        super().__init__(f"{what} is not built for this study's current settings. Materialize it first.")

    def __reduce__(self) -> tuple[type, tuple[str, str | None]]:
        return type(self), (self.stage, self.key)


def describe_error(error: BaseException) -> str:
    return masked(str(error) if isinstance(error, CapprovError) else f"{type(error).__name__}: {error}")


def raise_if_interrupted(error: BaseException | None) -> None:
    """Some libraries wrap Ctrl-C, or Dagster's stand-in for it, in an ordinary exception."""
    while error is not None:
        if not isinstance(error, Exception | CancelledError | GeneratorExit | SystemExit):  # a timeout cancels
            raise error
        error = error.__cause__ or error.__context__


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, or else the first few."""
    names = list(known)
    if close := get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Known: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def first_few(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
