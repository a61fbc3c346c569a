import threading
from datetime import timedelta

import pytest
from django.core.checks import run_checks

from dirthara_messaging.conf import Policy, from_settings, get_settings, values
from dirthara_messaging.exceptions import ConfigurationError
from dirthara_messaging.testing.stores import at_once
from tests.transports.helpers import SIGNING_SECRET


def test_every_key_is_optional(settings):
    del settings.DIRTHARA_MESSAGING
    settings.DEBUG = False
    parsed = get_settings()
    assert (parsed.service, parsed.environment, list(parsed.destinations)) == ("tests", "prod", ["local"])
    assert parsed.policy == Policy()
    assert 20 * 3600 < sum(parsed.policy.retry_schedule) < 28 * 3600
    settings.DEBUG = True
    assert get_settings().environment == "dev"


def test_threads_that_build_at_once_get_one_object():
    all_inside = threading.Barrier(4, timeout=20)

    @from_settings
    def build():
        return [all_inside.wait()]

    assert len({id(each) for each in at_once(4, lambda _: build())}) == 1


def test_it_is_parsed_once_and_again_when_overridden(configure):
    assert get_settings() is get_settings()
    configure(BATCH_SIZE=7)
    assert get_settings().policy.batch_size == 7


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        ("BATCH_SIZE", " 100 ", 100),
        ("BATCH_SIZE", "100.0", 100),
        ("MAX_PAYLOAD_BYTES", "900_000", 900_000),
        ("POLL_SECONDS", "0.5", 0.5),
        ("LEASE_SECONDS", timedelta(minutes=1), 60),
        ("RETRY_SCHEDULE", "1, 60", (1, 60)),
        ("RETRY_SCHEDULE", "[1,60]", (1, 60)),
        ("RETRY_SCHEDULE", ["1", timedelta(minutes=1)], (1, 60)),
        ("RETRY_SCHEDULE", [], ()),
        ("RETRY_SCHEDULE", "[]", ()),
        ("RETRY_SCHEDULE", "60,300,900", (60, 300, 900)),
        ("RETRY_SCHEDULE", '["1", "60"]', (1, 60)),
        ("POLL_SECONDS", "0.250", 0.25),
        ("POLL_SECONDS", "1.125", 1.125),
        ("RETENTION_SECONDS", "None", None),
        ("RETENTION_SECONDS", "0", 0),
    ],
)
def test_values_may_be_typed_as_in_the_environment(configure, key, typed, expected):
    configure(**{key: typed})
    assert getattr(get_settings().policy, key.lower()) == expected


@pytest.mark.parametrize(("typed", "expected"), [("False", False), (" off", False), (0, False), ("YES", True)])
def test_booleans_may_be_text(configure, typed, expected):
    configure(ENABLED=typed)
    assert get_settings().enabled is expected


def test_built_in_names_and_the_environment_ignore_case(configure):
    configure(ENVIRONMENT=" Dev", DESTINATIONS={"remote": {"TRANSPORT": "LOG "}})
    assert (get_settings().environment, get_settings().destinations["remote"].transport) == ("dev", "log")


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        ("BATCH_SIZE", "1,000"),
        ("BATCH_SIZE", True),
        ("BATCH_SIZE", 10_001),
        ("BATCH_SIZE", 1.5),
        ("LEASE_SECONDS", "30s"),
        ("LEASE_SECONDS", "nan"),
        ("RETENTION_SECONDS", ""),
        ("RETRY_SCHEDULE", [1, -1]),
        ("ENABLED", "maybe"),
        ("ROUTES", []),
    ],
)
def test_an_unusable_value_is_refused_by_key(configure, key, typed):
    configure(**{key: typed})
    with pytest.raises(ConfigurationError, match=rf'\["{key}"\] must be'):
        get_settings()


@pytest.mark.parametrize(
    ("key", "typed", "cause"),
    [
        ("SERVICE", "shop  # checked", "comment"),
        ("ENVIRONMENT", "dev # not on the server", "comment"),
        ("DATABASES", "default,other  # both", "comment"),
        ("RETENTION_SECONDS", "None # for ever", "comment"),
        ("ENABLED", "True\t# for now", "comment"),
        ("SERVICE", '"shop"', "quotes"),
        ("BATCH_SIZE", "'100'", "quotes"),
        ("BATCH_SIZE", "1.000", "thousands"),
        ("RETENTION_SECONDS", "604.800", "thousands"),
        ("RETRY_SCHEDULE", "60, 3,600", "thousands"),
        ("RETRY_SCHEDULE", "1,000", "thousands"),
        ("RETRY_SCHEDULE", " ", r"\[\]"),
        ("EVENTS", {"*": ""}, r"\[\]"),
    ],
)
def test_text_that_could_be_misread_is_refused_with_the_cause(configure, key, typed, cause):
    configure(**{key: typed})
    with pytest.raises(ConfigurationError, match=rf'\["{key}"\].* must be .*{cause}'):
        get_settings()


@pytest.mark.parametrize("name", ["url", "stream"])
def test_a_comment_left_in_a_transports_option_is_refused(configure, name):
    options = {"url": "redis://localhost/0", "stream": "orders"}
    options[name] += "  # checked"
    configure(DESTINATIONS={"remote": {"TRANSPORT": "redis", "OPTIONS": options}})
    (error,) = run_checks(tags=["dirthara_messaging"])
    assert f'"{name}" must be written without a # comment' in error.msg


def test_a_webhooks_header_may_hold_quotes_and_a_hash(configure):
    headers = {"If-Match": '"v1"', "X-Team": "shop #1"}
    options = {"url": "https://localhost/hook", "secret": SIGNING_SECRET, "headers": headers}
    configure(DESTINATIONS={"remote": {"TRANSPORT": "webhook", "OPTIONS": options}})
    assert run_checks(tags=["dirthara_messaging"]) == []


def test_a_list_in_text_may_quote_its_names_and_hold_a_wildcard():
    assert values.several(values.text)("['default', \"a.#\", #]") == ("default", "a.#", "#")


def test_a_destination_overrides_the_policy_for_itself_alone(configure):
    configure(BATCH_SIZE=9, DESTINATIONS={"remote": {"TRANSPORT": "log", "CONCURRENCY": 8}})
    destinations = get_settings().destinations
    assert (destinations["remote"].policy.batch_size, destinations["remote"].policy.concurrency) == (9, 8)
    assert destinations["local"].policy.concurrency == 1


def test_a_destination_knows_its_secrets_and_does_not_show_them(configure):
    options = {"secret_url": "amqp://u:p%40ssword@mq", "config": {"sasl.password": "hunter2"}, "stream": "orders"}
    configure(DESTINATIONS={"remote": {"TRANSPORT": "none", "OPTIONS": options}})
    assert set(get_settings().destinations["remote"].secrets) == {"p%40ssword", "p@ssword", "hunter2"}
    assert "hunter2" not in repr(get_settings())
