import django
import environ
from django.conf import settings

LEASE_SECONDS = 1
# Of the handlers, in a run with hangs.
SEND_TIMEOUT = 4


def set_up(url, folder, isolation, has_hangs):
    database = environ.Env.db_url_config(url)
    if "sqlite" in url:
        database["OPTIONS"] = {"init_command": "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF"}
    elif "mysql" in url:
        database["OPTIONS"] = {"isolation_level": isolation}
    else:
        level = isolation.replace(" ", r"\ ")
        database["OPTIONS"] = {"options": f"-c default_transaction_isolation={level}"}

    def remote(transport, **keys):
        return {"TRANSPORT": f"{__package__}.transports.{transport}", "OPTIONS": {"folder": str(folder)}, **keys}

    handled = {"SEND_TIMEOUT": SEND_TIMEOUT} if has_hangs else {}
    settings.configure(
        CHAOS_FOLDER=folder,
        DATABASES={"default": database},
        DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
        INSTALLED_APPS=["dirthara_messaging", __package__],
        DIRTHARA_MESSAGING={
            "SERVICE": "chaos",
            "TENANT": f"{__package__}.tenancy.tenant",
            "MIDDLEWARE": [f"{__package__}.tenancy.Carrier"],
            "ROUTES": {
                **{f"{__package__}.messages.{name}": "local" for name in ("Job", "Chore", "Errand", "Reminder")},
                f"{__package__}.messages.Letter": "single",
                f"{__package__}.messages.Parcel": "pipelined",
            },
            "DESTINATIONS": {
                "local": handled,
                "projection:tally": handled,
                "single": remote("Single"),
                "pipelined": remote("Pipelined", RETENTION_SECONDS=0, CONCURRENCY=1),
            },
            "LEASE_SECONDS": LEASE_SECONDS,
            "RETRY_SCHEDULE": [0, 0.05, 0.2, 0.5],
            "BATCH_SIZE": 100,
            "CONCURRENCY": 2,
            "POLL_SECONDS": 0.05,
            "RETENTION_SECONDS": 2,
        },
    )
    django.setup()
