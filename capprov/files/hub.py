"""Names of repositories and files on the Hugging Face Hub, and the HTTP client through which libraries reach it.

The Hub's library stops after five retries, and some of its calls have none. fsspec, transformers and datasets may then
take the error for an absent file. So here every request goes through that library's own backoff, with more tries.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, Self

import httpx2

from capprov.files.storage import Unreachable
from capprov.messages import CapprovError, console, quiet_libraries

RETRIES = 30
DROPPED = (httpx2.ReadError, httpx2.WriteError, httpx2.ReadTimeout, httpx2.RemoteProtocolError)
"""The errors that are retried. A failure to connect is not, so that a machine with no network soon uses its cache."""
_SILENT_SECONDS = 60
"""How long a read waits for an answer where the library sets no limit, as for a listing."""
_in_backoff = ContextVar("in_backoff", default=False)


@lru_cache(maxsize=8)
def _say_once(message: str, minute: int) -> None:
    console.print(message)


def _say(message: str) -> None:
    _say_once(message, int(time.monotonic() // 60))


def _explain(response: httpx2.Response) -> None:
    """Says why the library waits, and stops it where waiting cannot help."""
    if response.headers.get("X-Error-Code") == "EgressLimitReached":
        raise CapprovError("this account has spent its download allowance on the Hugging Face Hub")
    if response.status_code == 429:
        _say("The Hub is limiting requests (429). Waiting. A token in HF_TOKEN has a larger quota.")
    elif response.status_code >= 500:
        _say(f"{response.request.url.host} answers with the error {response.status_code}.")


@contextmanager
def _sender(method: str, url: Any, once: Callable[..., Any], with_backoff: Callable[..., Any]) -> Iterator[Any]:
    """Gives the function that sends a request. The library's backoff calls the client again, which then sends once."""
    from huggingface_hub.errors import HfHubHTTPError

    if _in_backoff.get() or not _only_reads(method, url):
        yield partial(once, method, url)
        return
    token = _in_backoff.set(True)
    try:
        yield partial(with_backoff, method, url, max_retries=RETRIES, max_wait_time=30, retry_on_exceptions=DROPPED)
    except (HfHubHTTPError, *DROPPED) as error:
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        cause = "is still limiting requests (429)" if status == 429 else f"keeps failing ({status or error})"
        raise Unreachable(f"{httpx2.URL(url).host} {cause} after {RETRIES} retries. Run again later.") from None
    finally:
        _in_backoff.reset(token)


class _PatientClient(httpx2.Client):
    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if _only_reads(request.method, request.url):
            limits = request.extensions.get("timeout", {})
            request.extensions["timeout"] = {phase: limit or _SILENT_SECONDS for phase, limit in limits.items()}
        try:
            return super().send(request, **options)
        except DROPPED:
            _say(f"{request.url.host} gave no answer. Trying again.")
            raise

    def request(self, method: Any, url: Any, **options: Any) -> httpx2.Response:
        from huggingface_hub.utils import http_backoff

        with _sender(method, url, super().request, http_backoff) as send:
            return send(**options)

    @contextmanager
    def stream(self, method: Any, url: Any, **options: Any) -> Iterator[httpx2.Response]:
        from huggingface_hub.utils import http_stream_backoff

        with ExitStack() as stack:
            with _sender(method, url, super().stream, http_stream_backoff) as send:
                response = stack.enter_context(send(**options))
            yield response


def _only_reads(method: str, url: Any) -> bool:
    """A notebook's uploads share the client, and must not be sent twice."""
    return method.upper() in ("GET", "HEAD") or "/paths-info/" in str(url)


@cache
def use_patient_client() -> None:
    """Call it before anything asks the Hub."""
    quiet_libraries()
    from huggingface_hub import get_session, set_client_factory

    usual = get_session()
    hooks = usual.event_hooks | {"response": [*usual.event_hooks["response"], _explain]}
    set_client_factory(partial(_PatientClient, event_hooks=hooks, follow_redirects=True, timeout=usual.timeout))


_PATH = re.compile(
    r"hf://(?!buckets/)(?:(dataset|model|space)s/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?"
)


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


@dataclass(frozen=True)
class HubPath:
    kind: str
    repository: str
    revision: str | None = None
    """As written, where a slash may be `%2F`."""
    inner: str = ""

    @classmethod
    def parse(cls, path: str) -> Self | None:
        """None for a path that is not on the Hub. The Hub's own parser takes a second to import."""
        if not (found := _PATH.fullmatch(path)):
            return None
        return cls(found[1] or "model", found[2], found[3], found[4] or "")

    @property
    def name(self) -> str:
        return self.repository + (f"@{self.revision}" if self.revision else "")

    def __str__(self) -> str:
        return f"hf://{'' if self.kind == 'model' else self.kind + 's/'}{self.name}/{self.inner}".removesuffix("/")


def at_commit(path: str, commits: Mapping[str, str]) -> str:
    """The path with its revision pinned, if `commits` has a commit for its repository."""
    if commits and (place := HubPath.parse(path)) and (commit := commits.get(str(replace(place, inner="")))):
        return str(replace(place, revision=commit))
    return path


def cannot_change(path: str) -> bool:
    return bool((place := HubPath.parse(path)) and is_commit(place.revision))


def gone_commit_advice(path: str) -> str:
    """What to add to `no such file` for a pinned path, since a repository that is squashed loses its commits."""
    return ". If that commit is gone, or predates it, `capprov pins --update` moves the pin." * cannot_change(path)
