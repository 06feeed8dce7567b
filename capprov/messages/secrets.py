"""Keeps the passwords and tokens of URLs out of what people see and share."""

import re

_URL = re.compile(r"://[^\s\"<>]+")
# A secret key may hold a slash. Digits after the colon are a port, and a later @ then starts a revision.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/]*|[^/:]*:(?!\d+/)[^@]*)(?=@)")
_SECRET_NAMES = r"[\w.-]{0,40}(?:token|key|sig|signature|secret|password|passwd|pass|pwd|auth|authorization|credential"
_SECRET_NAMES += r"|credentials|session|sessionid|session_id|sid|jwt|hmac|ticket)|code"
_SECRET_VALUE = re.compile(rf"([?&;#](?:{_SECRET_NAMES})=)([^&;#]*)", re.IGNORECASE)
_QUERY = re.compile(r"[?#].*", re.DOTALL)


def masked(text: str) -> str:
    """In each URL of the text, stars replace the login and the value of any parameter that is named like a secret.

    The length stays the same, so places in the text still hold.
    """

    def of_url(found: re.Match[str]) -> str:
        url = _CREDENTIALS.sub(lambda login: "*" * len(login[0]), found[0], count=1)
        return _SECRET_VALUE.sub(lambda pair: pair[1] + "*" * len(pair[2]), url)

    return _URL.sub(of_url, text)


def masked_url(url: str) -> str:
    """For an address that is only shown. A token may have any name, so the whole query goes."""
    lead = "" if "://" in url else "://"
    return _QUERY.sub("", re.sub(r"://\**@", "://", masked(lead + url), count=1)).removeprefix(lead)


def masked_cell(column: str, text: str) -> str:
    return masked_url(text) if column == "url" or (column == "path" and "://" in text) else masked(text)
