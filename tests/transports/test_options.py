import subprocess
import sys

import pytest

from dirthara_messaging.conf import DestinationSettings, Policy
from dirthara_messaging.exceptions import ConfigurationError
from dirthara_messaging.text import full_traceback
from dirthara_messaging.transports.loading import build_transport

from .helpers import SIGNING_SECRET

GOOD = {
    "redis": {"url": "redis://127.0.0.1", "stream": "s"},
    "rabbitmq": {"url": "amqp://127.0.0.1"},
    "kafka": {"config": {"bootstrap.servers": "127.0.0.1:1"}, "topic": "t"},
    "webhook": {"url": "https://127.0.0.1/", "secret": SIGNING_SECRET},
}
SERVERS = GOOD["kafka"]["config"]


def build(name, **options):
    return build_transport(DestinationSettings("out", Policy(), name, options=GOOD[name] | options))


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("redis", {"url": None}, 'either "url" or'),
        ("redis", {"secret_url": "redis://:hunter2@127.0.0.1"}, 'either "url" or'),
        ("redis", {"url": "127.0.0.1:6379"}, "must start with redis://"),
        ("redis", {"url": "redis://:hunter2/x@127.0.0.1"}, "Percent-encode"),
        ("redis", {"url": "redis://127.0.0.1?hunter2=1"}, "query"),
        ("redis", {"stream": " "}, '"stream" must be'),
        ("redis", {"max_length": "many"}, '"max_length" must be'),
        ("redis", {"maxlength": 5}, 'Did you mean "max_length"'),
        ("rabbitmq", {"routing_key": "k" * 300}, "at most 255 bytes"),
        ("rabbitmq", {"url": "amqp://127.0.0.1/?heartbeat=hunter2"}, "query"),
        ("rabbitmq", {"timeout": 0}, '"timeout" must be'),
        ("kafka", {"config": {}}, "bootstrap.servers"),
        ("kafka", {"config": SERVERS | {"acks": 1}}, 'cannot change "acks"'),
        ("kafka", {"config": SERVERS | {"enable.idempotence": False}}, "enable.idempotence"),
        ("kafka", {"config": SERVERS | {"message.timeout.ms": 0}}, 'the option "timeout"'),
        ("kafka", {"config": SERVERS | {"retries": 0}}, "`retries` must be"),
        ("kafka", {"config": SERVERS | {"max.in.flight": 10}}, "max.in.flight"),
        ("kafka", {"config": SERVERS | {"linger.ms": 20_000}}, "linger.ms"),
        ("kafka", {"config": SERVERS | {"sasl.pasword": "hunter2"}}, "sasl.pasword"),
        ("webhook", {"secret": "hunter2!"}, "openssl rand"),
        ("webhook", {"secret": []}, "openssl rand"),
        ("webhook", {"secret": None}, "openssl rand"),
        ("webhook", {"url": "ftp://127.0.0.1/hunter2"}, "must start with https://"),
        ("webhook", {"headers": {"Authorization": "hunter2\r\nX: y"}}, '"headers" must be'),
    ],
)
def test_a_bad_option_is_named_and_its_value_is_not(name, options, complaint):
    with pytest.raises(ConfigurationError, match=complaint) as caught:
        build(name, **options)
    assert "hunter2" not in full_traceback(caught.value)


@pytest.mark.parametrize("name", GOOD)
def test_options_may_be_text_from_the_environment(name):
    typed = {"url": f" {GOOD[name]['url'].upper()}\n"} if "url" in GOOD[name] else {}
    assert build(name, timeout=" 2.5", **typed).timeout == 2.5


def test_the_base_imports_no_client_library():
    code = (
        "import sys, dirthara_messaging.transports.loading;"
        "print(sorted({'redis', 'pika', 'confluent_kafka', 'urllib3'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
