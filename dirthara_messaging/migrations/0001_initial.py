from typing import Any

from django.db import migrations, models

from dirthara_messaging.models import fields


def tune_storage(apps: Any, schema_editor: Any) -> None:
    # With room on the page for a second copy of each row, a claim touches no index.
    # Vacuuming early keeps the due index short when most of the table is delivered rows,
    # and at its default throttle autovacuum falls ever further behind a busy outbox.
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute(
            "ALTER TABLE dirthara_outbox_message"
            " SET (fillfactor = 45, autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_cost_delay = 0)"
        )
        # Settling adds a second entry for each row beside its first. Without room, it would split every page.
        # Deferred, as Django makes the unique index last.
        for index in ("dirthara_outbox_message_pkey", "dirthara_outbox_once"):
            schema_editor.deferred_sql.append(f"ALTER INDEX {index} SET (fillfactor = 45)")


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="OutboxDestination",
            fields=[
                ("name", fields.ExactCharField(max_length=150, primary_key=True, serialize=False)),
                ("down_since", fields.UTCDateTimeField(blank=True, null=True)),
                ("pruned_until", fields.UTCDateTimeField(blank=True, null=True)),
                ("replays", models.BigIntegerField(db_default=0)),
                ("keyed_claims", fields.ExactTextField(blank=True, db_default=fields.EmptyText())),
                ("last_error", fields.ExactTextField(blank=True, db_default=fields.EmptyText())),
            ],
            options={
                "verbose_name": "outbox destination",
                "verbose_name_plural": "outbox overview",
                "db_table": "dirthara_outbox_destination",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="IdempotencyRecord",
            fields=[
                ("digest", fields.ExactCharField(max_length=64, primary_key=True, serialize=False)),
                ("fingerprint", fields.ExactCharField(max_length=64)),
                ("result", fields.ExactTextField(blank=True, null=True)),
                ("expires_at", fields.UTCDateTimeField()),
            ],
            options={
                "db_table": "dirthara_idempotency_record",
                "default_permissions": (),
                "indexes": [models.Index(fields=["expires_at"], name="dirthara_idempotency_expiry")],
            },
        ),
        migrations.CreateModel(
            name="OutboxMessage",
            fields=[
                # Columns of fixed width come first, and then the indexed ones, which PostgreSQL so finds sooner.
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("message_id", fields.MessageIdField(verbose_name="message id")),
                ("created_at", fields.UTCDateTimeField(db_default=fields.UTCNow(), verbose_name="created at")),
                ("due_at", fields.UTCDateTimeField(db_default=fields.UTCNow(), verbose_name="due at")),
                ("version", models.IntegerField(db_default=1, verbose_name="version")),
                ("attempts", models.IntegerField(db_default=0, verbose_name="attempts")),
                ("size", models.IntegerField(verbose_name="payload bytes")),
                ("phase", models.SmallIntegerField(db_default=0)),
                ("claims", models.SmallIntegerField(db_default=0)),
                ("in_order", models.BooleanField(db_default=False)),
                ("deduplicated", models.BooleanField(db_default=False)),
                ("destination", fields.ExactCharField(max_length=150, verbose_name="destination")),
                ("lane", models.BigIntegerField(blank=True, null=True)),
                (
                    "correlation_id",
                    fields.ExactCharField(blank=True, max_length=200, null=True, verbose_name="correlation id"),
                ),
                ("lease_token", models.BigIntegerField(blank=True, null=True)),
                ("lease_until", fields.UTCDateTimeField(blank=True, null=True, verbose_name="lease until")),
                ("delivered_at", fields.UTCDateTimeField(blank=True, null=True, verbose_name="delivered at")),
                ("name", fields.ExactCharField(max_length=200, verbose_name="name")),
                ("key", fields.ExactCharField(blank=True, max_length=1000, null=True, verbose_name="key")),
                ("worker", fields.ExactCharField(blank=True, max_length=100, null=True, verbose_name="worker")),
                ("headers", fields.HeadersField(blank=True, null=True, verbose_name="headers")),
                ("payload", fields.ExactTextField(verbose_name="payload")),
                (
                    "last_error",
                    fields.ExactTextField(blank=True, db_default=fields.EmptyText(), verbose_name="last error"),
                ),
            ],
            options={
                "verbose_name": "outbox message",
                "verbose_name_plural": "outbox messages",
                "db_table": "dirthara_outbox_message",
                "permissions": [
                    ("view_payload", "Can view payloads, headers and error text"),
                    ("retry_outboxmessage", "Can retry failed outbox messages"),
                    ("send_now_outboxmessage", "Can send scheduled outbox messages now"),
                    ("replay_outboxmessage", "Can replay delivered outbox messages"),
                    ("discard_outboxmessage", "Can discard outbox messages"),
                    ("recover_outboxmessage", "Can recover stale claims"),
                ],
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(fields=["phase", "destination", "due_at", "id"], name="dirthara_outbox_due"),
                    fields.SparseIndex(fields=["lane", "destination", "in_order", "id"], name="dirthara_outbox_lane"),
                    fields.SparseIndex(fields=["correlation_id", "id"], name="dirthara_outbox_correlation"),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("message_id", "destination"), name="dirthara_outbox_once")
                ],
            },
        ),
        migrations.RunPython(tune_storage, migrations.RunPython.noop, hints={"model_name": "outboxmessage"}),
    ]
