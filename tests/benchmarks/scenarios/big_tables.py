"""A claim, each admin page and readiness at ten thousand and at a million rows, on each database.

Filling is most of the work, so each fill serves all of these scenarios that were asked for.
"""

from collections import defaultdict
from functools import partial
from statistics import median

from dirthara_messaging.schema import MESSAGE_TABLE

from ..contenders.outbox import ORDER_NAME
from ..contenders.site import Site, bulk_fill
from ..harness.databases import VENDORS

BATCH = 500
# Shape of the table -> its parts, as shapes of tests.support.bulk with their options.
SHAPES = {
    "all delivered": {"delivered": {"keys": 100}},
    "all due": {"due": {"destination": "other"}},
    "all scheduled": {"scheduled": {}},
    "failed and held": {"failed": {"keys": 100}, "held": {"keys": 100}},
}
LIST = "/admin/dirthara_messaging/outboxmessage/"
STATES = ("pending", "due", "scheduled", "held", "processing", "delivered", "failed", "blocking")


def _fill(child, database, shape, rows):
    database.empty()
    for part, options in SHAPES[shape].items():
        child.call(bulk_fill, rows // len(SHAPES[shape]), part, **options)
    # So that no page is empty, whatever the shape.
    for part in ("delivered", "scheduled", "failed", "held"):
        child.call(bulk_fill, 60, part, "few", keys=60)
    child.call(bulk_fill, 60, "due", "few")
    child.call(bulk_fill, BATCH, "due", spread=0)
    database.level()


def _claims(child, database, shape):
    def claim(destination, expected=BATCH):
        return partial(child.call, "timed_claim", destination, BATCH, expected, f"claim-{database.vendor}")

    if shape == "all due":
        return {shape: claim("other"), "all for another destination": claim("sink")}
    return {shape: claim("sink")} if shape != "failed and held" else {}


def _pages(child, database, shape):
    columns = f"SELECT id, message_id FROM {MESSAGE_TABLE}"
    ((row_id, message_id),) = database.query(
        f"{columns} WHERE id >= (SELECT max(id) - 1000 FROM {MESSAGE_TABLE}) ORDER BY id LIMIT 1"
    )
    urls = {
        "overview": f"{LIST}overview/",
        "list": LIST,
        "list, second page": child.call("next_page", LIST),
        **{f"list, {state}": f"{LIST}?state={state}" for state in STATES},
        "list by destination": f"{LIST}?destination=few",
        "list by name": f"{LIST}?name={ORDER_NAME}",
        "list by an absent name": f"{LIST}?name=absent",
        "list by time": f"{LIST}?since=24h",
        "search by id": f"{LIST}?q={message_id}",
        "search by key": f"{LIST}?q=key-7",
        "detail": f"{LIST}{row_id}/change/",
        "history": f"{LIST}{row_id}/history/",
    }
    page = partial(partial, child.call, "timed_page")
    runs = {name: page(url, None, [200], f"admin-{database.vendor}-{name}") for name, url in urls.items()}
    everything = {"action": "discard", "select_across": 1, "index": 0, "_selected_action": row_id}
    return runs | {"confirm a discard of all": page(LIST, everything, [200], f"admin-{database.vendor}-confirm")}


def _probes(child, database, shape):
    return {"ready/": partial(child.call, "timed_page", "/ready/", None, [200], f"ready-{database.vendor}")}


# Scenario -> what it times in a filled table, and in how many rounds.
_MEASURES = {"claims": (_claims, 9), "admin": (_pages, 3), "readiness": (_probes, 5)}


def _survey(bench):
    """(scenario, vendor) -> what was timed -> shape -> rows -> seconds."""
    if "big tables" in bench.shared:
        return bench.shared["big tables"]
    results = defaultdict(lambda: defaultdict(dict))
    wanted = {name: measure for name, measure in _MEASURES.items() if name in bench.options.scenarios}
    for vendor in bench.options.databases:
        with bench.scope():
            databases = {rows: bench.database(vendor) for rows in bench.size((10_000, 1_000_000), (600, 1_200))}
            sites = {rows: (bench.outbox(database, kind=Site), database) for rows, database in databases.items()}
            for shape in list(SHAPES)[: 3 if list(wanted) == ["claims"] else None]:
                for rows, site in sites.items():
                    _fill(*site, shape, rows)
                for scenario, (list_runs, rounds) in wanted.items():
                    runs = {rows: list_runs(*site, shape) for rows, site in sites.items()}
                    for name in next(iter(runs.values())):
                        pair = {rows: runs[rows][name] for rows in sites}
                        for warm_up in pair.values():
                            warm_up()
                        results[scenario, vendor][name][shape] = bench.alternate(pair, rounds)
    return bench.shared.setdefault("big tables", results)


def growth(seconds):
    small, large = map(median, seconds.values())
    return large / small


def _report(bench, section, scenario, title):
    """A table for each database, and each measure's growth in its worst shape."""
    for vendor in bench.options.databases:
        samples, growths = {}, {}
        for name, shapes in _survey(bench)[scenario, vendor].items():
            shape = max(shapes, key=lambda each, shapes=shapes: growth(shapes[each]))
            label = f"{name} ({shape})" if len(shapes) > 1 else name
            samples |= {f"{label}, {rows:,} rows": seconds for rows, seconds in shapes[shape].items()}
            growths[label] = growth(shapes[shape])
        section.table(f"{title} on {VENDORS[vendor]}", "ms", samples, scale=1e3)
        yield VENDORS[vendor], growths


def claims(bench, section):
    """A claim of 500 at a million rows against ten thousand, in four shapes of table, on each database."""
    for vendor, growths in _report(bench, section, "claims", f"A claim of {BATCH}"):
        for label, times in growths.items():
            section.target(f"claims: a million rows on {vendor}, {label}", times, "at most", 2)


def admin(bench, section):
    """Each admin page at a million rows against ten thousand, in its worst shape of table, on each database."""
    for vendor, growths in _report(bench, section, "admin", "Each page in its worst shape"):
        worst = max(growths, key=growths.get)
        section.target(f"admin: a million rows on {vendor}, the worst page: {worst}", growths.pop(worst), "at most", 2)
        for label, times in growths.items():
            if times > 2:
                section.target(f"admin: a million rows on {vendor}, {label}", times, "at most", 2)


def readiness(bench, section):
    """The readiness probe at a million rows against ten thousand, in its worst shape of table, on each database."""
    for vendor, growths in _report(bench, section, "readiness", "The probe in its worst shape"):
        section.target(f"readiness: a million rows on {vendor}", max(growths.values()), "at most", 2)
