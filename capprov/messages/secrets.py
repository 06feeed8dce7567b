"""Keeps the passwords and tokens of URLs out of what people see and share."""

import re

URL_START = r":\\?/\\?/"
"""JSON may put a backslash before each slash."""
_URL = re.compile(rf"({URL_START})([^\s\"<>]+)")
_LOGIN = re.compile(
    r"""^ (?: [^/]* | [^/:]*:(?!\d+/)[^@]* ) (?=@)  # A key may hold a slash. Digits are a port.
    | (?<=%2F%2F) [^/&]* (?=%40)                      # That of a URL in the query.""",
    re.VERBOSE | re.IGNORECASE,
)
_VALUE = r"(?:(?!%26)[^&;#,)'\\])"
_SECRET_VALUE = re.compile(
    rf"""(?: [?&;\#] | %3F | %26 ) [\w.-]{{0,40}}
    (?: (?:token|secret|password|passwd|pwd|signature|credentials?|authorization|api_?key|jwt|hmac) (?:=|%3D)
      | (?:key|sig|pass|auth|code|ticket|sid|session|session_?id) (?:=|%3D) (?={_VALUE}{{8}}) (?!\d+\b)
    ) ({_VALUE}*)""",
    re.VERBOSE | re.IGNORECASE,
)
"""The names of the second line also have ordinary values, which are short or are numbers."""
_QUERY = re.compile(r"[?#].*", re.DOTALL)


def masked(text: str) -> str:
    """In each URL of the text, stars replace the login and the value of any parameter that looks like a secret.

    The length stays the same, so places in the text still hold.
    """

    def of_url(found: re.Match[str]) -> str:
        rest = _LOGIN.sub(lambda login: "*" * len(login[0]), found[2])
        return found[1] + _SECRET_VALUE.sub(lambda pair: pair[0].removesuffix(pair[1]) + "*" * len(pair[1]), rest)

    return _URL.sub(of_url, text)


def masked_url(url: str) -> str:
    """For an address that is only shown. A token may have any name, so the whole query goes."""
    lead = "" if "://" in url else "://"
    return _QUERY.sub("", re.sub(r"://\**@", "://", masked(lead + url), count=1)).removeprefix(lead)


def masked_cell(column: str, text: str) -> str:
    return masked_url(text) if column == "url" or (column == "path" and "://" in text) else masked(text)
