"""An HTTP POST for each message, signed as Standard Webhooks describes."""

import base64
import hmac
import logging
import re
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from ssl import SSLEOFError
from urllib.parse import unquote

from urllib3 import BaseHTTPResponse
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError
from urllib3.util import parse_url

from ..compat import parse_http_date_safe
from ..conf import values
from ..envelope import Envelope
from ..exceptions import MessageRefused, PermanentFailure, TransportUnavailable
from .alarm import Alarm
from .base import Transport
from .options import option, timeout_option, url_option
from .pipelined import SHARE_OF_SEND_TIMEOUT
from .wire import CONTENT_TYPE, to_cloudevent, trace_headers

MAX_REPLY_BYTES = 65_536
MAX_REPLY_BODY_SECONDS = 1
MAX_RETRY_AFTER_SECONDS = 3_600
# These say that the receiver is down, busy or no longer knows us. The message is not the cause.
_OUTAGES = frozenset({401, 403, 408, 429, 502, 503, 504})
_HEADER_NAME, _HEADER_VALUE = re.compile(r"[a-z0-9_-]+"), re.compile(r"[\t -~]*")
_NETWORK_ERRORS = (OSError, HTTPError, HTTPException)

# urllib3 logs the whole URL when a reply's headers are malformed.
_sending = ContextVar("dirthara_messaging_webhook", default=False)
logging.getLogger("urllib3.connection").addFilter(lambda _: not _sending.get())


def _signing_key(value: object) -> bytes:
    with suppress(ValueError):
        text = values.text(value).removeprefix("whsec_").rstrip("=")
        if len(key := base64.b64decode(text + "=" * (-len(text) % 4), validate=True)) >= 16:
            return key
    raise values.Expected('"whsec_" and 16 or more random bytes in base64, as from `openssl rand -base64 32`')


def _signing_keys(value: object) -> list[bytes]:
    """Several, as a list or joined by commas, while one is being replaced."""
    secrets = value if isinstance(value, list | tuple) and value else str(value).split(",")
    return [_signing_key(secret) for secret in secrets]


def _headers(value: object) -> dict[str, str]:
    headers = {str(name).strip().lower(): values.any_line(each) for name, each in values.mapping(value).items()}
    if not all(_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(each) for name, each in headers.items()):
        raise values.Expected("a dict of HTTP header names to one line of ASCII text")
    return headers


class _FinalReply(HTTPResponse):
    """http.client skips only the status 100, and would take any other 1xx reply for the answer."""

    def begin(self) -> None:
        super().begin()
        # After 101 the server no longer speaks HTTP, so no other reply follows.
        while self.status < 200 and self.status != 101:
            self.headers = None  # type: ignore[assignment]
            super().begin()


class WebhookTransport(Transport):
    """It uses a bare connection: urllib3's pools log each URL, and a URL may be the secret."""

    def __init__(
        self,
        *,
        secret: str | Sequence[str],
        url: str | None = None,
        secret_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        ca_file: str | Path | None = None,
        timeout: float = 15,
    ) -> None:
        self.timeout = timeout_option(timeout)
        self._keys = option("secret", secret, _signing_keys)
        address = url_option(url, secret_url, ("https", "http"))
        try:
            parts = parse_url(address)
        except HTTPError:
            raise ValueError("the URL has no valid host and port") from None
        self._target = parts.request_uri
        self._host = parts.host or ""
        self._headers = {"user-agent": "dirthara-messaging", "content-type": CONTENT_TYPE}
        if parts.auth:
            user, _, password = parts.auth.partition(":")
            self._headers["authorization"] = (
                f"Basic {base64.b64encode(unquote(f'{user}:{password}').encode()).decode()}"
            )
        self._headers |= option("headers", headers or {}, _headers)
        # Given no port, http.client would take the end of an IPv6 address for one.
        host = self._host.strip("[]")
        self._connection = (
            HTTPSConnection(
                host, parts.port or 443, cert_reqs="CERT_REQUIRED", ca_certs=str(ca_file) if ca_file else None
            )
            if parts.scheme == "https"
            else HTTPConnection(host, parts.port or 80)
        )
        self._connection.response_class = _FinalReply
        self._socket: socket.socket | None = None
        self._alarm = Alarm(self._cut)

    def send(self, envelope: Envelope) -> None:
        body = to_cloudevent(envelope)
        # The headers get no variable here, because error trackers record the variables of a frame that raises.
        status, retry_after = self._exchange(
            body, self._headers | trace_headers(envelope) | self._signed(envelope.id, body)
        )
        answer = f"{self._host} answered {status}"
        if status in _OUTAGES:
            raise TransportUnavailable(f"{answer}.", retry_after=_seconds(retry_after))
        if status == 410:
            raise PermanentFailure(f"{answer}: the endpoint is gone. Set another URL, then retry.")
        if 300 <= status < 400:
            raise MessageRefused(f"{answer}, and redirects are not followed. Set the final URL.")
        if not 200 <= status < 300:
            raise MessageRefused(f"{answer}.")

    def _signed(self, message_id: str, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))
        content = f"{message_id}.{now}.".encode() + body
        signatures = (f"v1,{base64.b64encode(hmac.digest(key, content, 'sha256')).decode()}" for key in self._keys)
        return {"webhook-id": message_id, "webhook-timestamp": now, "webhook-signature": " ".join(signatures)}

    def _exchange(self, body: bytes, headers: Mapping[str, str]) -> tuple[int, str]:
        timeout = min(self.timeout, self.send_timeout * SHARE_OF_SEND_TIMEOUT)
        deadline = time.monotonic() + timeout
        # A socket's timeout starts again with each byte, so a reply that trickles needs cutting off.
        self._alarm.set(deadline)
        token = _sending.set(True)
        try:
            if self._connection.is_connected:
                # The server may close a kept connection just as we use it, with or without a 408, or may have
                # sent more than its last reply announced. Neither is an answer to this message.
                with suppress(ConnectionError, HTTPException, SSLEOFError):
                    if (answer := self._post(body, headers, deadline))[0] != 408:
                        return answer
            self.close()
            return self._post(body, headers, deadline)
        except _NETWORK_ERRORS as error:
            self.close()
            # Only the system's own errors are quoted: the others may repeat the URL or the reply.
            cause = error.__cause__ or error
            reason = str(cause) if isinstance(cause, OSError) else type(cause).__name__
            late = time.monotonic() >= deadline
            place = f"{self._host}:{self._connection.port}"
            raise TransportUnavailable(f"{place}: {f'no reply in {timeout:g} s' if late else reason}") from None
        finally:
            self._alarm.clear()
            _sending.reset(token)

    def _post(self, body: bytes, headers: Mapping[str, str], deadline: float) -> tuple[int, str]:
        connection = self._connection
        connection.timeout = _left(deadline)
        if connection.is_closed:
            connection.connect()
        self._socket, connection.timeout = connection.sock, _left(deadline)
        # A server may answer, as with 413, and stop reading before the body is through.
        with suppress(BrokenPipeError, ConnectionResetError, SSLEOFError):
            connection.request("POST", self._target, body, headers, preload_content=False, decode_content=False)
        reply = connection.getresponse()
        # Headers that were cut off can look complete, and are no answer.
        if time.monotonic() >= deadline:
            reply.close()
            raise TimeoutError
        # Bytes that are left on a connection would be taken for the next message's reply.
        if not (_is_plain_success(reply) and self._read_to_end(reply, deadline)):
            reply.close()
            self.close()
        return reply.status, reply.headers.get("retry-after", "")

    def _read_to_end(self, reply: BaseHTTPResponse, deadline: float) -> bool:
        """The status is the answer. The body is read only so that the connection can be used again."""
        self._alarm.set(min(deadline, time.monotonic() + MAX_REPLY_BODY_SECONDS))
        try:
            return len(reply.read(MAX_REPLY_BYTES)) < MAX_REPLY_BYTES
        except _NETWORK_ERRORS:
            return False

    def _cut(self) -> None:
        if self._socket is not None:
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()


def _is_plain_success(reply: BaseHTTPResponse) -> bool:
    """Whether it is a 2xx that says in exactly one way where it ends."""
    length, coding = reply.headers.get("content-length"), reply.headers.get("transfer-encoding")
    if reply.status == 204:
        return coding is None and length in (None, "0")
    ends = coding is None and length.isdecimal() if length is not None else coding == "chunked"
    return ends and 200 <= reply.status < 300


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _seconds(retry_after: str) -> float | None:
    """Retry-After holds seconds or a date."""
    text = retry_after.strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        seconds = float(text)
    elif moment := parse_http_date_safe(text):
        seconds = moment - time.time()
    else:
        return None
    return min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS)
