"""Take secrets out of an error's text. A secret can be anywhere in a URL, so only the scheme and host stay."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote


def _any_spelling(char: str) -> str:
    """A pattern for the character, escaped or not for JSON, for another URL or for HTML, even more than once."""
    code = f"{ord(char):x}"
    entity = rf"(?:&(?:amp;){{0,3}}|\\{{1,8}}u0026|%26)(?:[#]|%23)(?:x{code}|{ord(char)})(?:;|%3b)"
    backslashes = r"(?:\\|%5c){1,8}"
    return rf"(?:(?:{backslashes})?(?:{char}|%(?:25){{0,3}}{code}|{entity})|{backslashes}(?:u00|x){code})"


_COLON, _SLASH = _any_spelling(":"), _any_spelling("/")
# Punctuation at the end belongs to the sentence around the URL.
_CLOSERS = ".,;:'\")]}>"
_CLOSING = rf"[{re.escape(_CLOSERS)}]*+(?!\S)"
_PARAMETER = r"[\w.\[\]%$-]{1,100}+="

# Each repeat is bounded or consumes what it read, so that a huge text takes linear time.
_URL = re.compile(
    rf"""
    (?P<start> (?: (?P<quote>["']) [\w+.-]{{1,30}}+ )? {_COLON}{_SLASH}{{2}} )
    (?P<rest>
        (?(quote)
            (?: (?:[^"\\\s]|\\.){{0,2000}}+ (?="[}}\]]*+,"\w++":)   # To the end of a value in compact JSON,
              | .{{0,500}}? (?=(?P=quote){_CLOSING})                # or past any spaces to the closing quote.
              | \S* )
        | \S* )
    )""",
    re.VERBOSE | re.IGNORECASE,
)
_AUTHORITY = re.compile(
    rf"""(?:(?:(?!{_SLASH})[^\s?#"])*@)?((?:\[[\w:.%]+\]|[\w.-]*+)(?::\d+)?+)(?={_SLASH}|[?#;,\s]|%3f|{_CLOSING})""",
    re.IGNORECASE,
)
# A user, and a password that has a space in it. Digits alone are a port.
_SPACED_PASSWORD = re.compile(r"(?<=://)[\w.%-]{0,100}+:(?!\d++\s)[^\s@/]{1,100}+ [^\n@/]{0,100}+@(?=[\w\[])")
# Parts of a URL that come without a scheme. Each pattern's first group is kept, and the rest is blanked.
_PARTS = [
    re.compile(pattern)
    for pattern in (
        # A path, as urllib3 reports it, in a request line, before a query, or after a host's name.
        r"(with url: /)\S+",
        r"([A-Z]{3} /)\S{1,2000}+(?= HTTP/)",
        rf"""(?<![^\s'"(=])(/)[^\s?]{{0,500}}+\?{_PARAMETER}\S*""",
        r"""(?<![^\s'"(=<])((?://)?(?:[a-z0-9-]++\.)++[a-z]{2,}+(?::\d+)?/)[\w~%-]\S*""",
        # A query, or what is left of one after a space.
        rf"(\?|&(?:amp;)?|\\u0026){_PARAMETER}\S*",
        # A user and password.
        r"""(?<![^\s'"(=</])()[\w.%-]*+:[^\s@/"]{1,200}+(?=@[\w\[])""",
        # The repr of a parsed URL.
        r"(\(scheme=b?'\w*', ).*",
    )
]


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
    # The longest first, as one secret may hold another.
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, "***")
    text = _URL.sub(lambda url: url["start"] + _host_only(url["rest"]), _SPACED_PASSWORD.sub("", text))
    for pattern in _PARTS:
        text = pattern.sub(lambda part: f"{part[1]}***{_closers(part[0])}", text)
    return text


def _spellings(secret: str) -> tuple[str, ...]:
    in_json = json.dumps(secret)[1:-1]
    return secret, repr(secret)[1:-1], in_json, in_json.replace("/", "\\/"), quote(secret, safe="", errors="replace")


def _host_only(rest: str) -> str:
    authority = _AUTHORITY.match(rest)
    # With a / ? or # in its password, a part of that password looks like the host.
    if not authority or (":" in authority[0] and "@" in rest[authority.end() :]):
        return f"***{_closers(rest)}"
    tail = rest[authority.end() :]
    return authority[1] + (f"/***{_closers(tail)}" if tail.strip(f"/\\{_CLOSERS}") else tail)


def _closers(text: str) -> str:
    return text[len(text.rstrip(_CLOSERS)) :]
