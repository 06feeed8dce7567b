"""A file on the Hub, read in one request.

The library's own stream cannot seek, resumes once, and trusts the server to honour a range.
"""

import io
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from urllib.parse import unquote

import httpx2

from capprov.files.hub import DROPPED, RETRIES, HubPath, use_patient_client
from capprov.files.storage import Unreachable
from capprov.messages import CapprovError


class HubStream(io.RawIOBase):
    """After a dropped connection or a seek, a new request goes on from that byte."""

    def __init__(self, path: HubPath) -> None:
        self._path, self._open = path, ExitStack()
        self._position = self._sought = self._size = 0
        self._chunks: Iterator[bytes] | None = None
        self._pending = memoryview(b"")
        use_patient_client()
        self._connect()

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._sought, self._size)[whence]) < 0:
            raise OSError("the file is too short")
        self._sought = position
        return position

    def readinto(self, buffer: Any) -> int:
        filled, wanted = 0, min(len(buffer), self._size - self._sought)
        if wanted > 0 and self._sought != self._position:
            self._disconnect()
            self._position = self._sought
        while filled < wanted:
            self._pending = self._pending or memoryview(self._next_chunk())
            count = min(len(self._pending), wanted - filled)
            buffer[filled : filled + count] = self._pending[:count]
            self._pending, self._position, filled = self._pending[count:], self._position + count, filled + count
        self._sought += filled
        return filled

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _next_chunk(self) -> bytes:
        for _ in range(RETRIES):
            try:
                if chunk := next(self._chunks or self._connect(), b""):
                    return chunk
            except DROPPED:
                pass
            self._disconnect()
        raise Unreachable(f"{self._path}: the connection keeps dropping at byte {self._position:,}. Run again later.")

    def _connect(self) -> Iterator[bytes]:
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.errors import HfHubHTTPError
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

        path, start = self._path, self._position
        url = hf_hub_url(path.repository, path.inner, repo_type=path.kind, revision=unquote(path.revision or "main"))
        headers = build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        try:
            request = http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
            hf_raise_for_status(response := self._open.enter_context(request))
        except (OSError, httpx2.TransportError) as error:
            self._disconnect()
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else 500
            cause = " ".join(str(error).split())
            if status == 404 and not self._size:
                raise FileNotFoundError from None
            failure = f"the download of {path} broke off" if self._size else "the Hub did not give it"
            raise (Unreachable if status >= 500 else CapprovError)(f"{failure}: {cause}") from None
        if not start:
            length = response.headers.get("Content-Length")
            self._size = int(length) if length else self._ask_size(url)
        self._chunks = _without_first(0 if response.status_code == 206 else start, response.iter_bytes())
        return self._chunks

    def _ask_size(self, url: str) -> int:
        from huggingface_hub import get_hf_file_metadata

        if (size := get_hf_file_metadata(url, retry_on_errors=True).size) is None:
            raise CapprovError(f"{self._path}: the server does not give its size")
        return size

    def _disconnect(self) -> None:
        self._chunks, self._pending = None, memoryview(b"")
        self._open.close()


def _without_first(count: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if len(chunk) > count:
            yield chunk[count:]
        count = max(count - len(chunk), 0)
