"""The overview: for each database, what is stuck and why."""

import logging
from typing import Any

from django.db import Error
from django.utils.translation import gettext as _

from ...exceptions import OutboxNotMigrated
from ...models import OutboxMessageQuerySet
from ...operations.overview import read_overview
from ...operations.reader import reading
from ...store import Store
from ..display import exact
from ..links import Links
from .causes import blocked_section, failures_section
from .chart import deliveries
from .destinations import destination_line

logger = logging.getLogger("dirthara_messaging")


def describe(links: Links, rows: OutboxMessageQuerySet, *, with_errors: bool) -> dict[str, Any]:
    """A database that cannot be read says so, and leaves the others to be seen."""
    try:
        return {"alias": links.alias, **_read(links, rows, with_errors)}
    except OutboxNotMigrated as error:
        problem = str(error)
    except Error as error:
        logger.exception('The admin cannot read the database "%s".', links.alias)
        problem = _("This database cannot be read (%(error)s). The log has the details.") % {
            "error": type(error).__name__
        }
    return {"alias": links.alias, "problem": problem}


def _read(links: Links, rows: OutboxMessageQuerySet, with_errors: bool) -> dict[str, Any]:
    Store.using(links.alias).require_migrated()
    with reading(links.alias, rows) as reader:
        overview = read_overview(reader)
        lines = [destination_line(each, overview.now, links) for each in overview.backlogs]
        return {
            "destinations": sorted(lines, key=lambda line: (line.tone != "failed", line.tone != "retrying")),
            "failures": failures_section(reader, overview, links, with_errors=with_errors),
            "blocked": blocked_section(reader, links),
            "chart": deliveries(reader, links),
            "now": exact(overview.now),
        }
