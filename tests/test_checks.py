import sys
from dataclasses import dataclass

import pytest
from django.core import checks
from django.core.management import call_command

from dirthara_messaging.transports import Transport
from tests.testapp.models import Effect

JOB, PARCEL = "tests.testapp.messages.Job", "tests.testapp.messages.Parcel"
LOG = {"out": {"TRANSPORT": "log"}}


@dataclass
class WithModel:
    effect: Effect


class Unfinished(Transport):
    pass


class NoMigrations:
    def allow_migrate(self, db, app_label, **hints):
        return False


def findings():
    return [(message.id.rpartition(".")[2], message.msg) for message in checks.run_checks(tags=["dirthara_messaging"])]


@pytest.mark.parametrize(
    ("setting", "check_id", "text"),
    [
        ({"ROUTS": {}}, "E001", 'Did you mean "ROUTES"?'),
        ({"batch_size": 1}, "E001", 'Did you mean "BATCH_SIZE"?'),
        ({"ROUTES": {JOB: {"TO": "local", "VERSON": 2}}}, "E001", 'Did you mean "VERSION"?'),
        ([], "E002", "must be a dict"),
        ({"CONCURRENCY": 0}, "E002", "a whole number from 1"),
        ({"ROUTES": {JOB: ["local", "out"]}, "DESTINATIONS": LOG}, "E002", 'list it in "EVENTS"'),
        ({"ROUTES": {JOB: {"NAME": "x"}}}, "E002", "one destination"),
        ({"DESTINATIONS": {"out": {}}}, "E002", '"TRANSPORT" or "PUBLISHER"'),
        ({"DESTINATIONS": {"out": "log"}}, "E002", "must be a dict"),
        ({"DESTINATIONS": {"my out": {"TRANSPORT": "log"}}}, "E002", "needs a name"),
        ({"DESTINATIONS": {"local": {"TRANSPORT": "log"}}}, "E002", "always runs handlers"),
        ({"CODECS": {"fractions.Fraction": {"ENCODE": "builtins.str"}}}, "E002", '"DECODE"'),
        ({"CODECS": {JOB: {"ENCODE": str, "DECODE": str}}}, "E002", "without a codec"),
        ({"ROUTES": {"tests.testapp.messages.Jbo": "local"}}, "E003", "Jbo"),
        ({"ROUTES": {"Job": "local"}}, "E003", "cannot be imported"),
        ({"ROUTES": {"os.getcwd": "local"}}, "E003", "concrete class"),
        ({"ROUTES": {JOB: {"TO": "local", "UPCAST": "nowhere.upcast"}}}, "E003", "UPCAST"),
        ({"ROUTES": {JOB: {"TO": "local", "UPCAST": "os.sep"}}}, "E003", "UPCAST"),
        ({"DESTINATIONS": {"out": {"TRANSPORT": "rabitmq"}}}, "E003", 'Did you mean "rabbitmq"?'),
        ({"ROUTES": {JOB: "Local"}}, "E004", 'Did you mean "local"?'),
        (
            {
                "EVENTS": {JOB: ["a"]},
                "DESTINATIONS": {"a": {"PUBLISHER": "dirthara_messaging.RoutingMessagePublisher"}},
            },
            "E004",
            "takes no events",
        ),
        ({"DESTINATIONS": {"projection:absent": {"CONCURRENCY": 2}}}, "E004", "no @projection_handler"),
        (
            {"ROUTES": {JOB: "local", PARCEL: {"TO": "out", "ALIASES": ["testapp.Job"]}}, "DESTINATIONS": LOG},
            "E005",
            'one name, "testapp.Job"',
        ),
        ({"ROUTES": {JOB: "local"}, "EVENTS": {JOB: []}}, "E005", "listed twice"),
        ({"ROUTES": {JOB: {"TO": "local", "KEY": "numbr"}}}, "E006", 'Did you mean "number"?'),
        ({"ROUTES": {WithModel: "out"}, "DESTINATIONS": LOG}, "E007", "Use the primary key"),
        ({"ROUTES": {PARCEL: "local"}}, "E009", "@message_handler"),
        (
            {"DESTINATIONS": {"out": {"TRANSPORT": "none", "OPTIONS": {"url": "amqp://u:hunter2@mq"}}}},
            "E010",
            '"secret_url"',
        ),
        ({"DESTINATIONS": {"out": {"TRANSPORT": JOB}}}, "E011", "subclass of"),
        ({"DESTINATIONS": {"out": {"TRANSPORT": Unfinished}}}, "E011", "send"),
        ({"DESTINATIONS": {"out": {"TRANSPORT": "log", "OPTIONS": {"url": "x"}}}}, "E011", "cannot build"),
        ({"DESTINATIONS": {"out": {"PUBLISHER": "builtins.dict"}}}, "E011", "publish(message)"),
        ({"DATABASES": ["defualt"]}, "E012", 'Did you mean "default"?'),
    ],
)
def test_each_mistake_is_named_once_under_its_id(settings, setting, check_id, text):
    settings.DIRTHARA_MESSAGING = setting
    ((found_id, message),) = findings()
    assert found_id == check_id
    assert text in message
    assert "hunter2" not in message


def test_a_mistyped_name_of_the_setting_is_named(settings):
    del settings.DIRTHARA_MESSAGING
    settings.DIRTHARA_MESAGING = {}
    assert findings() == [("E001", "DIRTHARA_MESSAGING is not set, but DIRTHARA_MESAGING is. Rename that setting.")]


def test_a_missing_extra_is_named(settings, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    for name in [name for name in sys.modules if name.startswith("dirthara_messaging.transports.redis")]:
        monkeypatch.delitem(sys.modules, name)
    settings.DIRTHARA_MESSAGING = {"DESTINATIONS": {"out": {"TRANSPORT": "redis"}}}
    ((found_id, message),) = findings()
    assert found_id == "E008"
    assert 'its extra "redis"' in message


def test_a_router_that_withholds_the_table_is_named(settings):
    settings.DATABASE_ROUTERS = [NoMigrations()]
    assert [found_id for found_id, _ in findings()] == ["E012"]


def test_one_run_names_several_mistakes(settings):
    settings.DIRTHARA_MESSAGING = {"ROUTS": {}, "BATCH_SIZE": 0, "ROUTES": {"no.Such": "local"}}
    assert sorted(found_id for found_id, _ in findings()) == ["E001", "E002", "E003"]


@pytest.mark.django_db(databases="__all__")
def test_the_database_checks_are_silent_and_the_migration_is_current():
    assert checks.run_checks(databases=["default"]) == []
    call_command("makemigrations", "dirthara_messaging", check=True, dry_run=True, verbosity=0)
