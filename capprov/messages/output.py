"""Errors that users can act on, progress on stderr, and quiet from the libraries."""

import logging
import os
import sys
import threading
import time
from asyncio import CancelledError
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from difflib import get_close_matches
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from capprov.messages.secrets import masked

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
Advance = Callable[[float], None]
"""Adds an amount to a progress bar."""

_Item = TypeVar("_Item")
_LOG_EVERY_SECONDS = 10
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    TimeElapsedColumn(),
    TextColumn("{task.fields[status]}", markup=False),
    console=console,
    transient=True,
    redirect_stdout=False,
)


def _status(done: float, total: float | None, unit: str, seconds: float) -> str:
    rate = done / max(seconds, 1e-9)
    speed = f"{rate:,.{0 if rate >= 100 else 2}f} {unit}/s"
    if total is None:
        return f"{done:,.0f} {unit}, {speed}"
    left = timedelta(seconds=round(max(total - done, 0) / rate)) if rate else "?"
    return f"{done:,.0f}/{total:,.0f} {unit}, {speed}, {left} left"


def _log_until(over: threading.Event) -> None:
    """Says what the bars would show. It has a thread of its own, so a step that counts nothing speaks too."""
    while not over.wait(_LOG_EVERY_SECONDS) and (tasks := _bars.tasks):
        counted = [f"{task.description}: {task.fields['status']}" for task in tasks if task.fields["status"]]
        console.print("; ".join(counted) or f"{tasks[0].description}: working, {tasks[0].elapsed:.0f} s so far")


@contextmanager
def progress(title: str, total: float | None = None, unit: str = "") -> Iterator[Advance]:
    """Gives `advance(amount)`. Draws a bar on a terminal, and prints a line every few seconds anywhere else."""
    start, done, over = time.monotonic(), 0.0, threading.Event()
    task = _bars.add_task(title, total=total, status="")
    if console.is_terminal:
        _bars.start()
    elif len(_bars.tasks) == 1:
        threading.Thread(target=_log_until, args=[over], daemon=True).start()

    def advance(amount: float) -> None:
        nonlocal done
        done += amount
        _bars.update(task, completed=done, status=_status(done, total, unit, time.monotonic() - start))

    try:
        yield advance
    finally:
        over.set()
        _bars.remove_task(task)
        if console.is_terminal and not _bars.tasks:
            _bars.stop()


def tracked(title: str, items: Collection[_Item], unit: str) -> Iterator[_Item]:
    with progress(title, len(items), unit) as advance:
        for item in items:
            yield item
            advance(1)


def quiet_libraries() -> None:
    """Turns off library notices and telemetry, unless the user's environment asks for them."""
    defaults = {
        "TRANSFORMERS_VERBOSITY": "error",
        "DATASETS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DAGSTER_DISABLE_TELEMETRY": "1",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    for name in ("httpx", "httpx2", "bergson"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if "transformers" in sys.modules:
        sys.modules["transformers"].utils.logging.disable_progress_bar()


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
