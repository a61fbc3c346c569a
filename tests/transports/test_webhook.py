import base64
import logging
import ssl
import subprocess
import time
from contextlib import closing

import pytest
from django.core.management import CommandError
from django.db import connection
from django.utils.http import http_date
from standardwebhooks import Webhook, WebhookVerificationError

from dirthara_messaging.exceptions import MessageRefused, TransportUnavailable
from dirthara_messaging.schema import DESTINATION_TABLE
from dirthara_messaging.testing.conformance import make_envelope
from dirthara_messaging.transports.webhook import WebhookTransport

from ..support.outbox import commit, rows, wait_for_deliveries
from ..support.servers import find_program
from ..support.waiting import wait_until
from ..testapp.messages import Parcel
from .helpers import SIGNING_SECRET, numbers, run
from .servers import Endpoint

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
    [(status, MessageRefused) for status in (301, 302, 307, 400, 404, 410, 413, 500)]
    + [(status, TransportUnavailable) for status in (401, 403, 429, 502, 503, 504)],
)
def test_only_a_2xx_to_the_post_counts(send, endpoint, status, outcome):
    endpoint.respond = lambda request: request.answer(status, {"Location": f"{endpoint.url}/moved"})
    with pytest.raises(outcome, match=str(status)):
        send()
    assert len(endpoint.requests) == 1


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), (" 1.5", 1.5), ("86400", 25), ("9" * 400, 25), (20, 20), (-20, 0), ("soon", None), ("nan", None)],
)
def test_retry_after_is_honoured_and_capped(send, endpoint, header, seconds):
    text = header if isinstance(header, str) else http_date(time.time() + header)
    endpoint.respond = lambda request: request.answer(429, {"Retry-After": text})
    with pytest.raises(TransportUnavailable) as caught:
        send()
    assert caught.value.retry_after == (seconds if isinstance(header, str) else pytest.approx(seconds, abs=4))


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
