import os
from itertools import count

import pytest
from django.core.management import call_command
from django.db import connection

from dirthara_messaging import conf
from dirthara_messaging.registry import handlers

from .support.broker import Broker
from .support.processes import Process

SERVICES = {name.strip().lower() for name in os.environ.get("TEST_SERVICES", "").split(",")}
# For a second and third database: the tests of these folders that use none have nothing new to show.
NOT_AGAIN = ("tests/codec/", "tests/transports/") if os.environ.get("TEST_ANOTHER_DATABASE") else ()


def _uses_database(item):
    return item.get_closest_marker("django_db") or {"db", "transactional_db"} & set(item.fixturenames)


def _is_wanted(item):
    if item.nodeid.startswith(NOT_AGAIN) and not _uses_database(item) and not item.get_closest_marker("only_on"):
        return False
    needs = {name for marker in item.iter_markers("service") for name in marker.args}
    if item.get_closest_marker("slow"):
        needs.add("slow")
    vendor_fits = all(connection.vendor in marker.args for marker in item.iter_markers("only_on"))
    return vendor_fits and ("all" in SERVICES or needs <= SERVICES)


def pytest_collection_modifyitems(config, items):
    """Tests are chosen, never skipped: one that is chosen fails when its service is missing."""
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item)])
    items[:] = filter(_is_wanted, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"A test may not be skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _forget_handlers():
    """Handlers that a test registers end with it."""
    before = list(handlers.registrations)
    yield
    if handlers.registrations != before:
        handlers.registrations[:] = before
        conf.reset()


@pytest.fixture
def configure(settings):
    """Replace top-level keys of DIRTHARA_MESSAGING for this test."""

    def configure(**keys):
        settings.DIRTHARA_MESSAGING = settings.DIRTHARA_MESSAGING | keys

    return configure


@pytest.fixture
def broker(tmp_path, configure):
    """Points the destination "remote" at a folder, and polls quickly."""
    broker = Broker(tmp_path / "broker")
    configure(DESTINATIONS={"remote": broker.destination()}, POLL_SECONDS=0.05)
    return broker


@pytest.fixture
def spawn(tmp_path, transactional_db):
    """Start a management command as a process. Keyword arguments override its settings."""
    processes, numbers = [], count()

    def spawn(*arguments, **overrides):
        processes.append(Process(arguments, tmp_path / f"process-{next(numbers)}.log", **overrides))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()
        process.wait()
        print(f"--- {' '.join(process.args[3:])} ---\n{process.output[-5000:]}")


@pytest.fixture
def without_tables(transactional_db):
    """The database as it is before the app's migration."""
    call_command("migrate", "dirthara_messaging", "zero", verbosity=0)
    yield
    call_command("migrate", "dirthara_messaging", verbosity=0)
