"""The other sessions on the test's own database, as the server sees them."""

from contextlib import suppress

from django.db import OperationalError, connection


def other_sessions(condition="TRUE"):
    sql = {
        "postgresql": "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
        " AND backend_type = 'client backend' AND pid <> pg_backend_pid()",
        "mysql": "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND id <> CONNECTION_ID()",
    }
    with connection.cursor() as cursor:
        cursor.execute(f"{sql[connection.vendor]} AND {condition}")
        return [row[0] for row in cursor.fetchall()]


def end_other_sessions(condition="TRUE"):
    sessions = other_sessions(condition)
    for session in sessions:
        # MySQL complains of one that has ended meanwhile.
        with suppress(OperationalError), connection.cursor() as cursor:
            cursor.execute("KILL %s" if connection.vendor == "mysql" else "SELECT pg_terminate_backend(%s)", [session])
    return sessions
