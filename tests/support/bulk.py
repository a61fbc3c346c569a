"""Fill the outbox with very many rows in seconds, by INSERT … SELECT."""

import json
import secrets

from dirthara_messaging.schema import MESSAGE_TABLE, Phase, lane_of
from dirthara_messaging.store import Store

# Shape -> its phase, and the seconds from now at which its rows' times end.
SHAPES = {
    "delivered": (Phase.DELIVERED, 0),
    "due": (Phase.READY, 0),
    "scheduled": (Phase.READY, 30 * 86_400),
    "failed": (Phase.FAILED, 0),
    "held": (Phase.HELD, 0),
}
_CHUNK = 100_000


def fill(
    count,
    shape="delivered",
    *,
    destination="remote",
    name="testapp.Parcel",
    keys=0,
    spread=3_600,
    age=0,
    payload_bytes=100,
    error="RuntimeError: scripted failure",
    using="default",
    more=None,
):
    """Add `count` rows whose times rise evenly over `spread` seconds, and are moved back by `age` seconds.

    Their payloads decode as a Job or Parcel.
    With `keys` (at most 10,000), row n has the key f"key-{n % keys}". For "held" to be a state that can
    occur, first add one "failed" row for each key. The planner's statistics are left as they were.
    `more` maps other columns to SQL, in which n is the row's number.
    """
    store = Store.using(using)
    phase, end = SHAPES[shape]
    payload = json.dumps({"number": 0, "script": ""}).ljust(payload_bytes)
    # Ids rise as real ones do, under a prefix that keeps the calls apart.
    prefix = f"{secrets.token_hex(4)}-0000-7000-8000-"
    sql = _Sql(store.connection.vendor, store.dialect.now)
    due_at = sql.shifted(f"({end - spread - age} + n * {spread / max(count, 1):.9f})")
    columns = {
        "message_id": sql.message_id(prefix),
        "destination": "%s",
        "name": "%s",
        "payload": "%s",
        "last_error": "%s",
        "size": len(payload),
        "phase": phase.value,
        "due_at": due_at,
        "created_at": store.dialect.now if shape == "scheduled" else due_at,
        "attempts": int(phase >= Phase.FAILED),
        "delivered_at": due_at if phase is Phase.DELIVERED else "NULL",
        **(more or {}),
    }
    join = ""
    if keys:
        in_order = phase is not Phase.DELIVERED and shape != "scheduled"
        columns |= {store.dialect.key: "bulk_keys.text", "lane": "bulk_keys.lane", "in_order": str(in_order).upper()}
        join = f" JOIN bulk_keys ON bulk_keys.slot = n %% {keys}"
        store.run("CREATE TEMPORARY TABLE bulk_keys (slot integer PRIMARY KEY, text varchar(20), lane bigint)")
        values = ",".join(f"({slot}, 'key-{slot}', {lane_of(f'key-{slot}')})" for slot in range(keys))
        store.run(f"INSERT INTO bulk_keys VALUES {values}")
    for start in range(0, count, _CHUNK):
        store.run(
            f"INSERT INTO {MESSAGE_TABLE} ({', '.join(columns)}) SELECT {', '.join(map(str, columns.values()))}"
            f" FROM {sql.numbers(start, min(start + _CHUNK, count))}{join} ORDER BY n",
            [destination, name, payload, error if phase is Phase.FAILED else ""],
        )
    if keys:
        # Without the word TEMPORARY, MySQL would commit the test's transaction.
        store.run(f"DROP {'TEMPORARY ' if sql.vendor == 'mysql' else ''}TABLE bulk_keys")


def analyze(using="default"):
    """Bring the planner's statistics up to date. On MySQL and MariaDB this commits."""
    store = Store.using(using)
    if store.connection.vendor == "mysql":
        store.rows(f"ANALYZE TABLE {MESSAGE_TABLE}")
    else:
        store.run(f"ANALYZE {MESSAGE_TABLE}")


class _Sql:
    def __init__(self, vendor, now):
        self.vendor, self.now = vendor, now

    def numbers(self, start, stop):
        if self.vendor == "postgresql":
            return f"generate_series({start}, {stop - 1}) numbers(n)"
        # MySQL and MariaDB stop a recursive query after a thousand rounds.
        sizes = [100, min(100, -(-(stop - start) // 100)), -(-(stop - start) // 10_000)]
        a, b, c = (" UNION ALL ".join(f"SELECT {digit} AS n" for digit in range(size)) for size in sizes)
        total = f"{start} + a.n + 100 * b.n + 10000 * c.n"
        return f"(SELECT {total} AS n FROM ({c}) c, ({b}) b, ({a}) a WHERE {total} < {stop}) numbers"

    def message_id(self, prefix):
        return {
            "postgresql": f"('{prefix}' || lpad(to_hex(n), 12, '0'))::uuid",
            "mysql": f"CONCAT('{prefix}', LPAD(LOWER(HEX(n)), 12, '0'))",
            "sqlite": f"printf('{prefix}%%012x', n)",
        }[self.vendor]

    def shifted(self, seconds):
        return {
            "postgresql": f"{self.now} + make_interval(secs => {seconds})",
            "mysql": f"{self.now} + INTERVAL ROUND({seconds} * 1000000) MICROSECOND",
            "sqlite": f"strftime('%%Y-%%m-%%d %%H:%%M:%%f000', 'now', printf('%%.3f seconds', {seconds}))",
        }[self.vendor]
