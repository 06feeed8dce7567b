"""Reads a file on the Hub in as few requests as possible, since each counts against a quota.

The library's own stream cannot seek, resumes once, and trusts the server to honour a range.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import httpx2
from fsspec.spec import AbstractBufferedFile

from capprov.files import hub
from capprov.files.storage import Unreachable, explaining_full_disk
from capprov.messages import CapprovError

_COPY_BYTES = 2**20
_TRAILER_BYTES = 16
"""More than Parquet or Arrow has after its footer."""


class HubStream(AbstractBufferedFile):
    """One request serves the whole file. After a dropped connection or a seek, a new one goes on from that byte."""

    def __init__(self, place: hub.HubPath) -> None:
        self._place, self._response, self._pending, self._position, self.size = place, ExitStack(), bytearray(), 0, 0
        hub.use_patient_client()
        self._connect(0)
        super().__init__(None, str(place), cache_type="none", size=self.size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        if start != self._position:
            self._pending.clear()
            self._connect(start)
        while len(self._pending) < end - start:
            self._pending += self._next_chunk(start + len(self._pending))
        data, self._pending, self._position = bytes(self._pending[: end - start]), self._pending[end - start :], end
        return data

    def _next_chunk(self, position: int) -> bytes:
        for _ in range(hub.RETRIES):
            with suppress(StopIteration, *hub.DROPPED):
                return next(filter(None, self._chunks))
            self._connect(position)
        raise Unreachable(f"{self._place}: the connection keeps dropping at byte {position:,}. Run again later.")

    def _connect(self, start: int) -> None:
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
        from huggingface_hub.errors import HfHubHTTPError
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

        self._response.close()
        path = self._place
        url = hf_hub_url(path.repository, path.inner, repo_type=path.kind, revision=unquote(path.revision or "main"))
        headers = build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        try:
            request = http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
            hf_raise_for_status(response := self._response.enter_context(request))
        except (OSError, httpx2.TransportError) as error:
            self._response.close()
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else 500
            if status == 404 and not self.size:
                raise FileNotFoundError from None
            failure = f"the download of {path} broke off" if self.size else "the Hub did not give it"
            cause = " ".join(str(error).split())
            raise (Unreachable if status >= 500 else CapprovError)(f"{failure}: {cause}") from None
        if not self.size:
            if (size := response.headers.get("Content-Length") or get_hf_file_metadata(url).size) is None:
                raise CapprovError("the server does not give its size")
            self.size = int(size)
        self._chunks = _without_first(0 if response.status_code == 206 else start, response.iter_bytes())

    def close(self) -> None:
        self._response.close()
        super().close()


def _without_first(count: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk[count:]
        count = max(count - len(chunk), 0)


class CopiedAsRead(AbstractBufferedFile):
    """Lets a reader jump between columns, at no request for each jump. Only the footer is fetched out of turn."""

    def __init__(self, stream: IO[bytes], copy: IO[bytes]) -> None:
        self._stream, self._copy = stream, copy
        super().__init__(None, "", cache_type="none", size=stream.seek(0, 2))

    def _fetch_range(self, start: int, end: int) -> bytes:
        end, copied = min(end, self.size), self._copy.seek(0, 2)
        is_footer = end > self.size - _TRAILER_BYTES and start > copied + _COPY_BYTES
        while not is_footer and copied < end:
            self._stream.seek(copied)
            with explaining_full_disk(Path(tempfile.gettempdir())):
                copied += self._copy.write(self._stream.read(_COPY_BYTES))
        source = self._stream if is_footer else self._copy
        source.seek(start)
        return source.read(end - start)
