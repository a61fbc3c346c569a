"""Check the OPTIONS of the built-in transports. No error quotes a value, which may be a secret."""

from collections.abc import Collection
from typing import TypeVar
from urllib.parse import urlsplit

from ..conf import values

_T = TypeVar("_T")


def option(name: str, value: object, read: values.Reader[_T]) -> _T:
    try:
        return read(value)
    except values.Expected as expected:
        unset = ", but it is unset or empty" if value is None or value == "" else ""
        raise ValueError(f'"{name}" must be {expected}{unset}') from None


def timeout_option(value: object) -> float:
    return option("timeout", value, values.seconds(0.05))


def url_option(url: object, secret_url: object, schemes: Collection[str]) -> str:
    """Whichever of the two was given, with its scheme in lower case."""
    if bool(url) == bool(secret_url):
        raise ValueError('it needs either "url" or, if the URL holds a secret, "secret_url"')
    name = "url" if url else "secret_url"
    scheme, _, rest = option(name, url or secret_url, values.text).partition("://")
    if scheme.lower() not in schemes:
        raise ValueError(f'"{name}" must start with {" or ".join(f"{each}://" for each in schemes)}')
    whole = f"{scheme.lower()}://{rest}"
    try:
        parts = urlsplit(whole)
        usable = parts.port != 0 and (parts.hostname or parts.scheme == "unix")
    except ValueError:
        usable = False
    if not usable:
        raise ValueError(f'"{name}" has no valid host and port. Percent-encode any / ? # [ ] in its password')
    return whole
