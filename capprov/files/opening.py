"""Reaching a user's file, on this machine or through fsspec."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader

import fsspec

from capprov.messages import CapprovError


@contextmanager
def explaining(failure: str, absent: str | None = None) -> Iterator[None]:
    """Says `failure` with its cause, or `absent` if that is given and there is no such file."""
    try:
        yield
    except Exception as error:  # each remote filesystem has errors of its own
        if absent and isinstance(error, FileNotFoundError):
            raise CapprovError(absent) from None
        raise CapprovError(f"{failure}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def open_binary(path: str) -> Iterator[BufferedReader]:
    """Holds the filesystem for the whole block, since that of an archive closes it when dropped."""
    with explaining(f"{path}: cannot open it", absent=f"{path}: no such file"):
        # `fsspec.open` would take a name with brackets for a glob.
        filesystem, inner = fsspec.url_to_fs(path) if "://" in path else (None, path)
        file = filesystem.open(inner, "rb") if filesystem else open(path, "rb")  # noqa: SIM115
    with file:
        yield file
