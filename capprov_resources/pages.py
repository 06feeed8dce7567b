"""Serves the store's pages, such as the report, on a port beside the UI's. Dagster's webserver serves no such files."""

import os
import re
import textwrap

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from capprov import CapprovError
from capprov.stages import all_stages
from capprov.store import Output, Store, fingerprint

# A page holds text from the corpus, so its scripts may reach nothing.
_HEADERS = {"Content-Security-Policy": "sandbox allow-scripts allow-downloads allow-popups; connect-src data: blob:"}


def pages_port(store: Store) -> int:
    """Each store has its own by default, so that the links in its history hold whichever port the UI has."""
    return int(os.environ.get("CAPPROV_PAGES_PORT") or 20_000 + int(fingerprint(store.files.url), 16) % 10_000)


def page_url(output: Output, page: str) -> str:
    """By its address, so that each materialization in the history opens its own page."""
    address = "-".join(textwrap.wrap(output.fingerprint, 8))  # a link that cannot wrap cuts off the UI's table
    return f"http://127.0.0.1:{pages_port(output.store)}/pages/{output.stage}/{address}/{page}"


def serve_page(request: Request) -> Response:
    name, address, page = (request.path_params[part] for part in ("stage", "address", "page"))
    address = address.replace("-", "")
    if not (re.fullmatch("[0-9a-f]+", address) and any(one.name == name and page in one.pages for one in all_stages())):
        return PlainTextResponse("capprov has no such page.", 404)
    try:
        store = Store(os.environ["CAPPROV_ROOT"], read_only=True)
        if not (output := Output(store, name, None, None, address)).exists:
            raise CapprovError(f"{store.files.url} does not hold this {name}. `capprov clean` may have removed it.")
        return FileResponse(output.file(page), headers=_HEADERS)
    except CapprovError as error:
        return PlainTextResponse(str(error), 404)


app = Starlette(routes=[Route("/pages/{stage}/{address}/{page}", serve_page)])
