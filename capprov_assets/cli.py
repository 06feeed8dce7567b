"""The `capprov` program."""

import io
import signal
import sys
from importlib import import_module

import typer

from capprov.messages import CapprovError, console, quiet_libraries

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _start() -> None:
    """Capability provenance: which regions of a training corpus support a language model's capability?"""
    quiet_libraries()


_STUDYING = ("init", "plan", "query", "run", "status", "sql")
_DECIDING = ("ask", "select", "forecast", "mix", "score", "explain", "compare")
for _name in (*_STUDYING, *_DECIDING, "ui", "export", "pins", "clean", "reference"):
    app.command()(getattr(import_module(f"capprov_assets.commands.{_name}"), _name))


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
