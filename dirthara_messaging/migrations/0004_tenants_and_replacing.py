from django.db import migrations, models

from dirthara_messaging.models import fields


class Migration(migrations.Migration):
    dependencies = [
        ("dirthara_messaging", "0003_actionrecord"),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="outboxmessage",
            options={
                "default_permissions": ("view",),
                "permissions": [
                    ("view_payload", "Can view payloads, headers and error text"),
                    ("retry_outboxmessage", "Can retry failed outbox messages"),
                    ("send_now_outboxmessage", "Can send scheduled outbox messages now"),
                    ("replay_outboxmessage", "Can replay delivered outbox messages"),
                    ("discard_outboxmessage", "Can discard outbox messages"),
                    ("erase_outboxmessage", "Can erase the contents of outbox messages"),
                    ("recover_outboxmessage", "Can recover stale claims"),
                ],
                "verbose_name": "outbox message",
                "verbose_name_plural": "outbox messages",
            },
        ),
        migrations.AddField(
            model_name="outboxmessage",
            name="compensations",
            field=models.IntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="outboxmessage",
            name="erased_at",
            field=fields.UTCDateTimeField(blank=True, null=True, verbose_name="erased at"),
        ),
        migrations.AddField(
            model_name="outboxmessage",
            name="replace_key",
            field=fields.ExactCharField(blank=True, max_length=1000, null=True, verbose_name="replace key"),
        ),
        migrations.AddField(
            model_name="outboxmessage",
            name="tenant",
            field=fields.ExactCharField(blank=True, max_length=100, null=True, verbose_name="tenant"),
        ),
        migrations.AddField(
            model_name="outboxmessage",
            name="waiting_since",
            field=fields.UTCDateTimeField(blank=True, null=True),
        ),
    ]
