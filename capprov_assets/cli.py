"""The `capprov` program."""

import io
import signal
import sys

import typer

from capprov.messages.errors import CapprovError
from capprov.messages.progress import console, quiet_libraries
from capprov_assets.commands.clean import clean
from capprov_assets.commands.compare import compare
from capprov_assets.commands.export import export
from capprov_assets.commands.init import init
from capprov_assets.commands.plan import plan
from capprov_assets.commands.query import query
from capprov_assets.commands.run import run
from capprov_assets.commands.sql import sql
from capprov_assets.commands.status import status
from capprov_assets.commands.ui import ui

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _start() -> None:
    """Capability provenance: which regions of a training corpus support a language model's capability?"""
    quiet_libraries()


app.command()(init)
app.command()(plan)
app.command()(query)
app.command()(compare)
app.command()(run)
app.command()(status)
app.command()(sql)
app.command()(ui)
app.command()(export)
app.command()(clean)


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
