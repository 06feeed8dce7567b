"""The `capprov` program."""

import io
import signal
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import typer

from capprov.messages import CapprovError, console, quiet_libraries
from capprov.messages.advice import on_this_study
from capprov_assets.commands.decide import ask, forecast, mix, score, select
from capprov_assets.commands.options import is_study_file
from capprov_assets.commands.prepare import init, plan, query
from capprov_assets.commands.reference import reference
from capprov_assets.commands.results import compare, explain, export, sql
from capprov_assets.commands.run import run, status, ui
from capprov_assets.commands.upkeep import clean, pins

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _start() -> None:
    """Capability provenance: which regions of a training corpus support a language model's capability?"""
    quiet_libraries()


def _add(command: Callable[..., None]) -> None:
    """Adds a command. Where its error advises another command, that one gets the same study and root."""

    @app.command()
    @wraps(command)
    def call(**given: Any) -> None:
        try:
            command(**given)
        except CapprovError as error:
            study = given.get("study") or next(filter(is_study_file, given.get("arguments") or ()), None)
            error.args = (on_this_study(str(error), study, given.get("root")),)
            raise


_STUDYING = init, plan, query, run, status, sql
_DECIDING = ask, select, forecast, mix, score, explain, compare
for _command in (*_STUDYING, *_DECIDING, ui, export, pins, clean, reference):
    _add(_command)


def main() -> None:
    # A script's `capprov ... &` starts with SIGINT ignored. Dagster copies that to SIGTERM, so `kill` would do nothing.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may hold letters that the locale lacks
    try:
        app()
    except CapprovError as error:
        console.print(f"error: {error}")
        sys.exit(1)
    except OSError as error:
        console.print(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(1)
