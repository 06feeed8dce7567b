"""`capprov ui`."""

import os
import socket
from pathlib import Path
from typing import Annotated

import typer

from capprov import CapprovError, open_study
from capprov_assets.commands.options import RootOption


def ui(
    study: Annotated[
        Path | None,
        typer.Argument(metavar="[STUDY]", envvar="CAPPROV_STUDY", help="Default: the built-in synthetic example."),
    ] = None,
    root: RootOption = None,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 3000,
) -> None:
    """Serve the Dagster UI and its daemon. It has no login, so it listens on this machine only."""
    pipeline = open_study(study, root)
    _require_free(port)
    from capprov_assets.serving import serve

    serve(pipeline, port)


def _require_free(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise CapprovError(
            f"cannot listen on port {port}: {os.strerror(error.errno or 0)}. Try another --port."
        ) from None
