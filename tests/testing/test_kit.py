from datetime import timedelta

import pytest
from django.db import IntegrityError, transaction
from django.test import TestCase

from dirthara_messaging import exceptions, get_publisher, message_handler, outbox, publish, testing
from dirthara_messaging.events import event_bus
from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.testapp.messages import Job, Parcel
from tests.testapp.models import Effect


class UrgentJob(Job):
    pass


class Echo:
    pass


def test_the_fake_matches_by_exact_class_in_order(fake_publisher):
    for message in (Job(1), UrgentJob(2), Job(3)):
        fake_publisher.publish(message)
    assert fake_publisher.published_of(Job) == [Job(1), Job(3)]
    assert (fake_publisher.has_published(UrgentJob), fake_publisher.has_published(Parcel)) == (True, False)


def test_fake_messages_records_every_way_of_publishing_and_stores_nothing(db, configure):
    configure(
        ROUTES={Job: "local", int: "direct"}, DESTINATIONS={"direct": {"PUBLISHER": testing.FakeMessagePublisher}}
    )
    injected = get_publisher()
    with testing.fake_messages() as fake, transaction.atomic():
        publish(Job(1))
        injected.publish(Job(2))
        outbox.publish(Job(3), delay=5, dedup_key="a")
        outbox.publish_many([Job(4), Job(5)])
        outbox.OutboxPublisher("local").publish(Job(6))
        event_bus.dispatch(Parcel(7))
        publish(8)
    assert fake.published == [*map(Job, range(1, 7)), Parcel(7), 8]
    assert OutboxMessage.objects.count() == 0


def test_fake_messages_fails_where_production_would(db, fake_messages):
    with pytest.raises(exceptions.TransactionRequired):
        publish(Job(1))
    with transaction.atomic():
        with pytest.raises(exceptions.RouteNotFound):
            publish(UrgentJob(1))
        with pytest.raises(exceptions.UnserializableMessage):
            outbox.publish_many([Job(1), Job("2")])
    assert fake_messages.published == []


def test_a_handlers_error_is_recorded_and_raised_and_time_can_pass(drain_outbox):
    with transaction.atomic():
        publish(Job(1, "fail 1"))
    with pytest.raises(RuntimeError, match="scripted failure"):
        drain_outbox()
    assert (OutboxMessage.objects.pending().get().attempts, Effect.objects.count()) == (1, 0)
    drain_outbox(advance=timedelta(seconds=1))
    assert (OutboxMessage.objects.delivered().get().attempts, Effect.objects.count()) == (2, 1)


def test_draining_runs_what_a_commit_would_run(drain_outbox):
    committed = []

    @message_handler
    def hook(message: Echo):
        transaction.on_commit(lambda: committed.append(True))

    with transaction.atomic():
        outbox.OutboxPublisher("local").publish(Echo())
    drain_outbox()
    assert committed == [True]


def test_draining_checks_deferred_constraints(drain_outbox):
    @message_handler
    def dangle(message: Echo):
        Effect.objects.create(number=1, parent_id=10**7)

    with transaction.atomic():
        outbox.OutboxPublisher("local").publish(Echo())
    with pytest.raises(IntegrityError), transaction.atomic():
        drain_outbox()


def test_handlers_that_publish_for_ever_are_reported(drain_outbox, monkeypatch):
    monkeypatch.setattr("dirthara_messaging.testing.drain.MAX_ROUNDS", 5)

    @message_handler
    def again(message: Echo):
        outbox.OutboxPublisher("local").publish(message)

    with transaction.atomic():
        again(Echo())
    with pytest.raises(exceptions.DispatchError, match="cycle"):
        drain_outbox()


class InAPlainTestCase(TestCase):
    def test_handlers_run_and_remote_envelopes_are_returned(self):
        with transaction.atomic():
            publish(Job(1))
            outbox.publish(Parcel(2, "crash"), key="k")

        (envelope,) = testing.drain_outbox()

        assert (envelope.name, envelope.key, envelope.destination) == ("testapp.Parcel", "k", "remote")
        assert (Effect.objects.get().number, OutboxMessage.objects.delivered().count()) == (1, 2)
        assert testing.drain_outbox() == []

    def test_the_factory_makes_each_state_and_the_states_partition_the_table(self):
        rows = {state: OutboxMessageFactory(**{state: True}) for state in ("processing", "delivered", "failed")}
        rows["pending"] = OutboxMessageFactory()
        for state, row in rows.items():
            assert (row.state, list(getattr(OutboxMessage.objects, state)())) == (state, [row])

    def test_a_factory_row_with_a_message_can_be_delivered(self):
        OutboxMessageFactory(message=Job(4), key="k", stale=True)
        testing.drain_outbox()
        assert Effect.objects.get().number == 4


@pytest.mark.parametrize("method", ["has_published", "published_of", "calls_of"])
@pytest.mark.parametrize("no_class", [Job(1), "tests.testapp.messages.Job"])
def test_the_fake_refuses_a_question_whose_answer_would_always_be_no(fake_publisher, method, no_class):
    with pytest.raises(exceptions.InvalidMessageType, match="is a class, not an instance"):
        getattr(fake_publisher, method)(no_class)
