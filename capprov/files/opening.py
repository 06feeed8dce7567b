"""Reaching a user's file, on this machine or through fsspec."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

import fsspec

from capprov.messages.errors import CapprovError


@contextmanager
def explaining(failure: str, absent: str | None = None) -> Iterator[None]:
    """Says `failure` with its cause, or `absent` if that is given and there is no such file."""
    try:
        yield
    except Exception as error:  # each remote filesystem has errors of its own
        if absent and isinstance(error, FileNotFoundError):
            raise CapprovError(absent) from None
        raise CapprovError(f"{failure}: {getattr(error, 'strerror', None) or error}") from None


def open_file(path: str | Path) -> BufferedReader:
    if "://" not in str(path):
        return open(path, "rb")
    filesystem, inner = fsspec.url_to_fs(path)  # `fsspec.open` would take a name with brackets for a glob
    return filesystem.open(inner, "rb")
