from django.db import migrations, models

from dirthara_messaging.models import fields


class Migration(migrations.Migration):
    dependencies = [("dirthara_messaging", "0002_finish_acknowledged_rows")]

    operations = [
        migrations.CreateModel(
            name="ActionRecord",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("created_at", fields.UTCDateTimeField(db_default=fields.UTCNow())),
                ("actor", fields.ExactCharField(max_length=254)),
                ("via", fields.ExactCharField(max_length=20)),
                ("action", fields.ExactCharField(max_length=20)),
                ("destination", fields.ExactCharField(max_length=150)),
                ("rows", fields.ExactTextField()),
                ("first_id", models.BigIntegerField()),
                ("last_id", models.BigIntegerField()),
                ("form_digest", fields.ExactCharField(blank=True, max_length=64, null=True, unique=True)),
            ],
            options={
                "db_table": "dirthara_outbox_action",
                "default_permissions": (),
                "indexes": [models.Index(fields=["created_at"], name="dirthara_outbox_action_time")],
            },
        ),
    ]
