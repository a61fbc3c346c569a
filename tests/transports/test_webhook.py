import base64
import logging
import socket
import ssl
import subprocess
import time
from contextlib import closing

import pytest
from django.core.management import CommandError
from django.db import connection
from django.utils.http import http_date
from standardwebhooks import Webhook, WebhookVerificationError

from dirthara_messaging.exceptions import MessageRefused, PermanentFailure, TransportUnavailable
from dirthara_messaging.schema import DESTINATION_TABLE
from dirthara_messaging.testing.conformance import make_envelope
from dirthara_messaging.transports.webhook import WebhookTransport

from ..support.outbox import commit, rows, wait_for_deliveries
from ..support.servers import find_program
from ..support.waiting import wait_until
from ..testapp.messages import Parcel
from .helpers import SIGNING_SECRET, numbers, run
from .servers import Endpoint
from .test_wire import TRACEPARENT

NEW_SECRET = "whsec_" + "B" * 32


@pytest.fixture
def send(enter, endpoint):
    transports = []

    def send(envelope=None, **options):
        if options or not transports:
            options = {"secret_url": f"{endpoint.url}/hook?a=1", "secret": SIGNING_SECRET} | options
            transports.append(enter(closing(WebhookTransport(**options))))
        transports[-1].send(envelope or make_envelope())

    return send


@pytest.fixture
def route_to(configure):
    def route_to(url):
        options = {"secret_url": url, "secret": SIGNING_SECRET}
        destination = {"TRANSPORT": "webhook", "OPTIONS": options, "RETRY_SCHEDULE": [0]}
        configure(DESTINATIONS={"remote": destination}, POLL_SECONDS=0.05)

    return route_to


def test_the_standardwebhooks_library_verifies_the_signature_of_each_secret(send, endpoint):
    send(envelope := make_envelope(payload='{"text":"é"}'.encode()), secret=f"{SIGNING_SECRET}, {NEW_SECRET}")
    (request,) = endpoint.requests
    for secret in (SIGNING_SECRET, NEW_SECRET):
        assert Webhook(secret).verify(request["body"], request["headers"])["data"] == {"text": "é"}
    with pytest.raises(WebhookVerificationError):
        Webhook("whsec_" + "C" * 32).verify(request["body"], request["headers"])
    assert (request["method"], request["path"]) == ("POST", "/hook?a=1")
    assert request["headers"]["webhook-id"] == envelope.id
    assert request["headers"]["content-type"] == "application/cloudevents+json"


def test_userinfo_and_extra_headers_are_sent(send, endpoint):
    send(secret_url=endpoint.url.replace("://", "://shop:p%40ss@"), headers={"X-Api-Key": "k"})
    headers = endpoint.requests[0]["headers"]
    assert (headers["authorization"], headers["x-api-key"]) == (f"Basic {base64.b64encode(b'shop:p@ss').decode()}", "k")


@pytest.mark.parametrize("reply", [b"", b"thanks"])
def test_the_connection_is_kept_alive(send, endpoint, reply):
    endpoint.respond = lambda request: request.answer(200, body=reply)
    for _ in range(3):
        send()
    assert len({request["peer"] for request in endpoint.requests}) == 1


def test_a_kept_connection_that_the_server_drops_is_no_outage(send, endpoint):
    send()
    endpoint.respond = lambda request: (
        setattr(request, "close_connection", True) if len(endpoint.requests) == 2 else request.answer(200)
    )
    send()
    assert len(endpoint.accepted) == 2


@pytest.mark.parametrize(
    ("status", "outcome"),
    [(status, MessageRefused) for status in (301, 302, 307, 400, 404, 413, 500)]
    + [(status, TransportUnavailable) for status in (401, 403, 408, 429, 502, 503, 504)]
    + [(410, PermanentFailure)],
)
def test_only_a_2xx_to_the_post_counts(send, endpoint, status, outcome):
    endpoint.respond = lambda request: request.answer(status, {"Location": f"{endpoint.url}/moved"})
    with pytest.raises(outcome, match=str(status)):
        send()
    assert len(endpoint.requests) == 1


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), (" 1.5", 1.5), ("3600", 3600), ("9" * 400, 3600), (900, 900), (-20, 0), ("soon", None), ("nan", None)],
)
def test_retry_after_is_honoured_and_capped(send, endpoint, header, seconds):
    text = header if isinstance(header, str) else http_date(time.time() + header)
    endpoint.respond = lambda request: request.answer(429, {"Retry-After": text})
    with pytest.raises(TransportUnavailable) as caught:
        send()
    assert caught.value.retry_after == (seconds if isinstance(header, str) else pytest.approx(seconds, abs=4))


OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
REFUSED = b"HTTP/1.1 500 No\r\nContent-Length: 0\r\n\r\n"
HINTS = b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\nContent-Length: 7\r\nConnection: close\r\n\r\n"


def outcomes_of(send, count):
    outcomes = []
    for number in range(count):
        try:
            outcomes.append(send(make_envelope(number)))
        except Exception as error:
            outcomes.append(type(error))
    return outcomes


@pytest.mark.parametrize(
    "interim",
    [[HINTS], [b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 102 Wait\r\n\r\n", HINTS], [b"HTTP/1.1 199\r\n\r\n"]],
    ids=["103", "several", "unknown"],
)
@pytest.mark.parametrize("pause", [0, 0.02], ids=["one packet", "apart"])
def test_each_message_is_judged_by_its_own_final_reply(send, endpoint, interim, pause):
    def respond(request):
        parts = [*interim, REFUSED if numbers([request.body]) == [2] else OK]
        for part in parts if pause else [b"".join(parts)]:
            time.sleep(pause)
            request.wfile.write(part)

    endpoint.respond = respond
    assert outcomes_of(send, 4) == [None, None, MessageRefused, None]
    assert numbers(request["body"] for request in endpoint.requests) == [0, 1, 2, 3]
    assert endpoint.requests[0]["peer"] == endpoint.requests[1]["peer"]


@pytest.mark.parametrize(
    ("reply", "late", "outcome"),
    [
        (b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: other\r\n\r\n", OK, MessageRefused),
        (REFUSED, OK, MessageRefused),
        (b"HTTP/1.1 204 Done\r\nContent-Length: %d\r\n\r\n" % len(OK), OK, None),
        (b"HTTP/1.1 204 Done\r\nTransfer-Encoding: chunked\r\n\r\n", OK, None),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nContent-Length: %d\r\n\r\n" % len(OK), OK, TransportUnavailable),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", OK, None),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nth", b"anks\r\n", None),
        (OK, b"\r\n", None),
        (OK + OK, b"", None),
        (OK, b"HTTP/1.1 408 Idle\r\nConnection: close\r\nContent-Length: 0\r\n\r\n", None),
    ],
    ids=[
        *("101", "two replies", "204 with a length", "204 in chunks", "two lengths", "length and chunks"),
        *("short length", "blank line", "reply twice", "idle 408"),
    ],
)
def test_what_follows_an_odd_reply_is_not_the_next_messages_answer(send, endpoint, reply, late, outcome):
    """The `late` bytes leave only once the next request has arrived on the same connection."""

    def respond(request):
        first, *others = endpoint.requests
        stray = late if request.client_address == first["peer"] else b""
        request.wfile.write(stray + REFUSED if others else reply)

    endpoint.respond = respond
    started = time.monotonic()
    assert outcomes_of(send, 2) == [outcome, MessageRefused]
    assert time.monotonic() - started < 10


def test_interim_replies_without_a_final_one_are_an_outage(send, endpoint):
    def respond(request):
        while True:
            request.wfile.write(HINTS)

    endpoint.respond = respond
    with pytest.raises(TransportUnavailable, match=r"no reply in 0\.3 s"):
        send(timeout=0.3)
    endpoint.respond = lambda request: request.wfile.write(HINTS) and request.connection.shutdown(socket.SHUT_WR)
    with pytest.raises(TransportUnavailable, match="closed"):
        send(timeout=15)


def test_rows_get_the_outcome_of_their_own_final_reply(transactional_db, endpoint, route_to):
    def respond(request):
        request.wfile.write(HINTS)
        request.answer([200, 500, 410, 200][numbers([request.body])[0]])

    endpoint.respond = respond
    route_to(endpoint.url)
    commit(map(Parcel, range(4)))
    run("outbox_dispatch", "--once")
    outcomes = [(row.state, row.attempts) for row in rows.order_by("id")]
    assert outcomes == [("delivered", 1), ("failed", 2), ("failed", 1), ("delivered", 1)]


@pytest.mark.parametrize(
    ("url", "host", "port"),
    [
        ("https://[2001:db8::abcd]/h", "2001:db8::abcd", 443),
        ("http://[2001:db8::1]/h", "2001:db8::1", 80),
        ("https://u:p@[2001:db8::1]:8443", "2001:db8::1", 8443),
        ("https://partner.example:/h", "partner.example", 443),
    ],
)
def test_a_url_gives_its_host_and_port(url, host, port):
    unconnected = WebhookTransport(secret_url=url, secret=SIGNING_SECRET)._connection
    assert (unconnected.host, unconnected.port) == (host, port)


def test_an_ipv6_receiver_gets_its_address_as_the_host(send, enter):
    endpoint = enter(Endpoint(host="::1"))
    send(secret_url=endpoint.url)
    assert endpoint.requests[0]["headers"]["host"] == f"[::1]:{endpoint.server_port}"


@pytest.mark.parametrize("rest", [b"\r\n", b"Content-Length: 9\r\n\r\n"], ids=["no length", "no body"])
def test_a_body_that_never_comes_is_not_waited_for(send, endpoint, rest):
    endpoint.respond = lambda request: request.wfile.write(b"HTTP/1.1 200 OK\r\n" + rest)
    started = time.monotonic()
    send(timeout=60)
    assert time.monotonic() - started < 20


def test_a_chunked_reply_keeps_the_connection(send, endpoint):
    reply = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nX-Trailer: 1\r\n\r\n"
    endpoint.respond = lambda request: request.wfile.write(reply)
    assert outcomes_of(send, 2) == [None, None]
    assert len({request["peer"] for request in endpoint.requests}) == 1


def test_a_header_of_two_lines_is_refused_without_its_value(send):
    with pytest.raises(ValueError, match="one line") as refusal:
        send(headers={"Authorization": "Bearer\nhunter2"})
    assert "hunter2" not in str(refusal.value)


def test_trace_context_is_sent_as_http_headers_too(send, endpoint):
    context = {"traceparent": TRACEPARENT, "tracestate": "vendor=opaque"}
    send(make_envelope(headers=context))
    send()
    traced, plain = (request["headers"] for request in endpoint.requests)
    assert context.items() <= traced.items()
    assert not context.keys() & plain.keys()


def test_an_endless_reply_is_not_read(send, endpoint):
    def flood(request):
        request.answer(200, {"Content-Length": 10**12})
        while True:
            request.wfile.write(b"x" * 65536)

    endpoint.respond = flood
    started = time.monotonic()
    send(timeout=60)
    send()
    assert time.monotonic() - started < 20
    assert len(endpoint.accepted) == 2


def trickle(start):
    def respond(request):
        request.wfile.write(start)
        while True:
            time.sleep(0.02)
            request.wfile.write(b"x")

    return respond


def test_a_status_line_that_trickles_is_an_outage_at_the_deadline(send, endpoint):
    endpoint.respond = trickle(b"HTTP/1.1 ")
    with pytest.raises(TransportUnavailable, match=r"no reply in 0\.3 s"):
        send(timeout=0.3)


@pytest.mark.parametrize(
    ("rest", "error", "text"),
    [(b"X-Slow: ", TransportUnavailable, "no reply in 1 s"), (b"Content-Length: 50000\r\n\r\n", MessageRefused, "400")],
    ids=["headers", "body"],
)
def test_a_reply_that_trickles_is_cut_off_and_counts_once_its_headers_are_whole(send, endpoint, rest, error, text):
    endpoint.respond = trickle(b"HTTP/1.1 400 No\r\n" + rest)
    started = time.monotonic()
    with pytest.raises(error, match=text):
        send(timeout=1)
    assert time.monotonic() - started < 10
    endpoint.respond = lambda request: request.answer(200)
    send()


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_tls_is_verified(send, enter, tmp_path):
    def serve(name):
        key, certificate = tmp_path / f"{name}.key", tmp_path / f"{name}.pem"
        options = f"req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:{name}".split()
        subprocess.run([find_program("openssl"), *options, "-keyout", key, "-out", certificate], check=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        return enter(Endpoint(context)), certificate

    (right, ours), (misnamed, theirs) = serve("127.0.0.1"), serve("127.0.0.2")
    with pytest.raises(TransportUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        send(secret_url=right.url)
    with pytest.raises(TransportUnavailable, match="mismatch"):
        send(secret_url=misnamed.url, ca_file=theirs)
    send(secret_url=right.url, ca_file=ours)
    send()
    assert (len(right.requests), len(misnamed.requests)) == (2, 0)


@pytest.mark.parametrize("reply", ["refusal", "outage", "bad headers", "echo"])
def test_a_secret_in_the_url_reaches_no_log_or_row(transactional_db, endpoint, route_to, caplog, reply):
    caplog.set_level(logging.DEBUG)
    route_to(endpoint.url.replace("://", "://hunter2:hunter2@") + "/hunter2?token=hunter2")
    endpoint.respond = {
        "refusal": lambda request: request.answer(404, body=request.path.encode()),
        "outage": lambda request: request.answer(503),
        "bad headers": lambda request: request.wfile.write(b"HTTP/1.1 500 x\r\nContent-Length: 0\r\nbroken\r\n\r\n"),
        "echo": lambda request: request.wfile.write(request.path.encode() + b"\r\n"),
    }[reply]
    commit([Parcel(1)])
    try:
        output = run("outbox_dispatch", "--once")
    except CommandError as error:
        output = str(error)
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT last_error FROM {DESTINATION_TABLE}")
        stored = f"{list(cursor.fetchall())} {rows.get().last_error}"
    assert "127.0.0.1" in stored
    assert "127.0.0.1" in caplog.text
    assert "hunter2" not in stored + caplog.text + output


@pytest.mark.slow
def test_a_changed_secret_costs_no_attempt(spawn, endpoint, route_to):
    known = [NEW_SECRET]

    def verify(request):
        try:
            Webhook(known[0]).verify(request.body, dict(request.headers))
        except WebhookVerificationError:
            return request.answer(401)
        return request.answer(200)

    endpoint.respond = verify
    route_to(endpoint.url)
    commit(map(Parcel, range(5)), key="k")
    spawn("outbox_dispatch")
    wait_until(lambda: len(endpoint.requests) >= 3)
    known[0] = SIGNING_SECRET
    wait_for_deliveries(5)
    assert numbers(endpoint.accepted) == list(range(5))
    assert set(rows.values_list("attempts", flat=True)) == {1}


@pytest.mark.slow
def test_a_message_that_always_draws_an_outage_is_charged_and_the_rest_flow(spawn, endpoint, route_to):
    endpoint.respond = lambda request: request.answer(502 if numbers([request.body]) == [0] else 200)
    route_to(endpoint.url)
    commit(map(Parcel, range(10)))
    spawn("outbox_dispatch")
    wait_for_deliveries(9)
    assert "502" in wait_until(lambda: rows.filter(attempts__gte=1, delivered_at=None).first()).last_error
    assert sorted(numbers(endpoint.accepted)) == list(range(1, 10))
