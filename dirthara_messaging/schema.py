"""The stored format's names and limits, for code that must load before the models can."""

import hashlib
from enum import IntEnum

APP_LABEL = "dirthara_messaging"
MESSAGE_TABLE = "dirthara_outbox_message"
DESTINATION_TABLE = "dirthara_outbox_destination"
IDEMPOTENCY_TABLE = "dirthara_idempotency_record"
ACTION_TABLE = "dirthara_outbox_action"
DUE_INDEX = "dirthara_outbox_due"
CORRELATION_INDEX = "dirthara_outbox_correlation"
LANE_INDEX = "dirthara_outbox_lane"
# What a project's migration must depend on, to publish.
PUBLISHING_MIGRATION = "0001_initial"
# The last column that a migration adds to the message table.
NEWEST_COLUMN = "waiting_since"

LOCAL = "local"
PROJECTION_PREFIX = "projection:"
SOURCE_PREFIX = "source:"
NO_RECEIVER = "(no receiver)"
# Ends the name of a row that runs a handler's on_failed.
ON_FAILED_SUFFIX = " (on_failed)"

MAX_DESTINATION_LENGTH = 150
MAX_NAME_LENGTH = 200
MAX_WORKER_LENGTH = 100
MAX_ACTOR_LENGTH = 254
MAX_CORRELATION_LENGTH = 200
MAX_KEY_LENGTH = 1_000
MAX_TENANT_LENGTH = 100
MAX_HEADER_BYTES = 16_384
MAX_ERROR_LENGTH = 10_000
MAX_NESTING = 64
MAX_VERSION = 2**31 - 1
# Ten years: past any real delay, and far inside what every database's timestamps hold.
MAX_SECONDS = 315_360_000


class Phase(IntEnum):
    """Where a row stands in the due index. A READY row with a lease is being processed."""

    READY = 0
    HELD = 1
    FAILED = 2
    DELIVERED = 3


def kind_in(destination: str) -> str:
    """The prefix of a name such as "projection:totals". Empty for a name without one."""
    return next((each[:-1] for each in (PROJECTION_PREFIX, SOURCE_PREFIX) if destination.startswith(each)), "")


# A lane's first bits say what it belongs to, so that one range of the lane index has a key's rows of all tenants.
_TENANT_BITS = (1 << 44) - 1
# The first and last lane of the rows that have a replace_key.
REPLACE_LANES = (0, (1 << 52) - 1)


def lane_of(key: str, tenant: str | None = None) -> int:
    """The key as a bigint, which no collation can fold. Two keys in one lane merely share an order."""
    lane = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), signed=True)
    # No key holds a NUL, so no two pairs of a tenant and a key give the same text.
    return lane if tenant is None else lane & ~_TENANT_BITS | lane_of(f"{tenant}\0{key}") & _TENANT_BITS


def lanes_of_all_tenants(key: str) -> tuple[int, int]:
    """The first and last lane that the key can have. A millionth of all other keys lie there too."""
    return lane_of(key) & ~_TENANT_BITS, lane_of(key) | _TENANT_BITS


def replace_lane_of(name: str, replace_key: str, tenant: str | None = None) -> int:
    """The lane of the messages that replace each other, whatever their `key`."""
    return lane_of(f"{tenant or ''}\0{name}\0{replace_key}") & REPLACE_LANES[1]
