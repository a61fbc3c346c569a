"""The table's physical layout, which the model does not describe and a regenerated migration would lose."""

import pytest
from django.db import connection

from dirthara_messaging.schema import MESSAGE_TABLE
from dirthara_messaging.store import Store

pytestmark = [pytest.mark.django_db, pytest.mark.only_on("postgresql")]


def test_the_table_and_its_unique_indexes_leave_room_for_a_second_version_of_each_row():
    roomy = Store(connection).column("SELECT relname FROM pg_class WHERE 'fillfactor=45' = ANY(reloptions)")
    assert set(roomy) == {MESSAGE_TABLE, f"{MESSAGE_TABLE}_pkey", "dirthara_outbox_once"}


def test_the_columns_that_have_a_fixed_place_come_first():
    fixed = Store(connection).column(
        "SELECT attnotnull AND attlen > 0 FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0"
        " ORDER BY attnum",
        [MESSAGE_TABLE],
    )
    assert fixed == sorted(fixed, reverse=True)
