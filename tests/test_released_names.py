"""Every name in the docs of version 0.1 still imports from where they show it. Add to this list; never take from it."""

from importlib import import_module

import pytest

RELEASED = {
    "": "MessagePublisher MessageRouter RoutingMessagePublisher get_publisher message_handler outbox publish",
    ".admin": "OutboxMessageAdmin register",
    ".cqrs": """
        AggregateRoot IdempotencyKey command_bus command_handler event_bus projection_handler query_bus query_handler
    """,
    ".cqrs.stores": "Claim IdempotencyStore Record get_store",
    ".exceptions": """
        ConfigurationError DispatchError DuplicateCommand DuplicateHandler DuplicateRoute HandlerNotFound
        IdempotencyConflict InvalidHandler InvalidIdempotencyKey InvalidMessageType InvalidOption MessageAbandoned
        MessageRefused MessageTooLarge MessagingError OutboxDisabled OutboxNotMigrated PermanentFailure
        ResultUnavailable RetryLater RouteNotFound SendTimeout TransactionRequired TransportUnavailable
        UnreadableMessage UnsavedEvents UnserializableMessage UnserializableResult
    """,
    ".models": "OutboxDestination OutboxMessage",
    ".outbox": "OutboxPublisher publish publish_many",
    ".prometheus": "BacklogCollector TrafficCollector register_metrics",
    ".signals": "message_delivered message_failed message_published message_retried",
    ".testing": "FakeMessagePublisher drain_outbox fake_messages",
    ".testing.conformance": "ReaderConformance TransportConformance",
    ".testing.factories": "OutboxMessageFactory",
    ".testing.fixtures": "drain_outbox fake_messages fake_publisher",
    ".testing.stores": "IdempotencyStoreConformance",
    ".transports": """
        CloudEvent Envelope MessageRefused PermanentFailure Reader Received RetryLater Transport TransportUnavailable
        from_cloudevent to_cloudevent
    """,
    ".transports.rabbitmq": "RabbitMQReader RabbitMQTransport",
    ".transports.redis": "RedisTransport",
    ".urls": "urlpatterns",
}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_name_still_imports(path):
    module = import_module(f"dirthara_messaging{path}")
    assert [name for name in RELEASED[path].split() if not hasattr(module, name)] == []
