from typing import Any

from django.db import migrations
from django.db.models import F

READY, HELD, DELIVERED = 0, 1, 3


def finish(apps: Any, schema_editor: Any) -> None:
    """In format 1 a handler's commit only set delivered_at. A crash could leave the rest undone."""
    rows = apps.get_model("dirthara_messaging", "OutboxMessage").objects.using(schema_editor.connection.alias)
    # By id, so that no other row is locked.
    ids = list(rows.filter(phase__in=[READY, HELD], delivered_at__isnull=False).values_list("id", flat=True))
    for start in range(0, len(ids), 500):
        rows.filter(id__in=ids[start : start + 500], phase__in=[READY, HELD]).update(
            phase=DELIVERED, in_order=False, claims=0, attempts=F("attempts") + 1, due_at=F("delivered_at")
        )


class Migration(migrations.Migration):
    dependencies = [("dirthara_messaging", "0001_initial")]

    operations = [migrations.RunPython(finish, migrations.RunPython.noop, hints={"model_name": "outboxmessage"})]
