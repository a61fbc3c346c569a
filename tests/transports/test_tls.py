"""The brokers' clients send no password to a server whose certificate is for another name."""

import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from dirthara_messaging.exceptions import TransportUnavailable
from dirthara_messaging.testing.conformance import make_envelope
from dirthara_messaging.transports.rabbitmq import RabbitMQTransport
from dirthara_messaging.transports.redis import RedisTransport

from ..support.servers import find_program

pytestmark = [pytest.mark.slow, pytest.mark.only_on("sqlite")]


def first_words(listener, context):
    listener.settimeout(30)
    with listener.accept()[0] as client, suppress(OSError), context.wrap_socket(client, server_side=True) as secured:
        return secured.recv(1000)
    return b""


@pytest.mark.parametrize(
    ("scheme", "query", "name", "is_trusted"),
    [
        ("rediss", "", "IP:127.0.0.1", True),
        ("rediss", "", "DNS:other.example", False),
        ("rediss", "?ssl_cert_reqs=required", "DNS:other.example", False),
        ("rediss", "?ssl_cert_reqs=none", "DNS:other.example", True),
        ("rediss", "?ssl_check_hostname=false", "DNS:other.example", True),
        ("amqps", "", "IP:127.0.0.1", True),
        ("amqps", "", "DNS:other.example", False),
        ("amqps", "?ssl_options={'ciphers':'DEFAULT'}", "DNS:other.example", False),
    ],
)
def test_the_certificates_name_is_checked(enter, tmp_path, monkeypatch, scheme, query, name, is_trusted):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    options = f"req -x509 -newkey ed25519 -nodes -days 1 -subj /CN=test -addext subjectAltName={name}".split()
    subprocess.run([find_program("openssl"), *options, "-keyout", key, "-out", certificate], check=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    listener = enter(socket.create_server(("127.0.0.1", 0)))
    heard = enter(ThreadPoolExecutor()).submit(first_words, listener, context)

    url = f"{scheme}://shop:hunter2@127.0.0.1:{listener.getsockname()[1]}/{query}"
    transport = RedisTransport(secret_url=url, stream="s") if scheme == "rediss" else RabbitMQTransport(secret_url=url)
    with closing(transport), pytest.raises(TransportUnavailable) as caught:
        transport.send(make_envelope())
    assert bool(heard.result()) == is_trusted
    assert ("mismatch" in str(caught.value)) != is_trusted
