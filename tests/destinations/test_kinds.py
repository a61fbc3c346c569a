"""The dispatcher and the checks know a kind of destination only through its class."""

import pytest
from django.core.management import CommandError, call_command

from dirthara_messaging import destinations
from dirthara_messaging.conf.problems import Mistake
from dirthara_messaging.store.due import Scope
from tests.support.outbox import commit, rows
from tests.testapp.messages import Job, Parcel

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_new_kind_is_one_class(configure, monkeypatch):
    seen, complaints = [], ["is not ready."]

    class Archive(destinations.Destination):
        is_dispatched = True

        def scope(self):
            return Scope.of_names(self.name, {"testapp.Parcel": 1})

        def check(self, problems):
            for complaint in complaints:
                problems.add(Mistake.BAD_VALUE, ("DESTINATIONS", self.name), complaint)

        def deliver(self, batch, store):
            batch.send_each(lambda _, envelope: seen.append(envelope.name))

    monkeypatch.setitem(destinations._KINDS, "none", Archive)
    configure(ROUTES={Parcel: "archive", Job: "archive"}, DESTINATIONS={"archive": {"TRANSPORT": "none"}})
    commit([Parcel(1), Job(2)])
    with pytest.raises(CommandError, match="is not ready"):
        call_command("outbox_dispatch", once=True, verbosity=0)

    complaints.clear()
    call_command("outbox_dispatch", once=True, verbosity=0)

    assert (seen, rows.pending().get().name) == (["testapp.Parcel"], "testapp.Job")
