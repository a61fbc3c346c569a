import pytest
from django.core.management import call_command

from tests.testapp.messages import Job

from .samples import Note, Task


@pytest.fixture
def dispatch(configure, transactional_db, monkeypatch):
    """Routes Task and Note to `local`, with no retries, and runs the real dispatcher until nothing is due."""
    # A busy machine must not end a batch early.
    monkeypatch.setattr("dirthara_messaging.dispatcher.batch_size.WORK_SECONDS", 600)
    configure(ROUTES={Job: "local", Task: "local", Note: "local"}, RETRY_SCHEDULE=[])
    return lambda: call_command("outbox_dispatch", once=True, verbosity=0)
