"""Every use of a private or undocumented API of Django, asgiref or django-tenants, each with its reason.

tests/test_compat.py checks that each still behaves as described here. tests/test_private_apis.py checks that no
other file uses one.

Overrides of undocumented methods have to stay in their classes. The first of those test files covers them too:
- admin/changelist.py replaces how ChangeList filters, counts and pages, since Django's way reads the whole table.
- admin/model_admins.py overrides get_object() to find a row in any database, render_change_form() to add to its
  page, and get_model_perms() to hide the overview.
- models/fields.py overrides Index.create_sql(), since an index with a condition is not created at all on MySQL.
- management/service.py overrides BaseCommand.run_from_argv(), to end the process, which call_command() must not.
- management/watcher.py overrides how StatReloader lists files and reports a change, since Django's way misses an
  edit during start-up, and exits in the middle of any work. tests/management/test_reload.py covers that.
"""

import os
import traceback
from asyncio import AbstractEventLoop
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from asgiref.sync import SyncToAsync
from django.conf import settings
from django.db import connections
from django.db.models import QuerySet
from django.db.transaction import Atomic

# runserver's autoreloader, which has no public part.
from django.utils import autoreload as autoreload

# Helpers that Django uses itself. The formats follow the reader's language, and their template filters have no
# argument for grouping digits or for the depth. The other two save writing the same again.
from django.utils.formats import date_format as date_format
from django.utils.formats import number_format as number_format
from django.utils.formats import time_format as time_format
from django.utils.http import parse_http_date_safe as parse_http_date_safe
from django.utils.module_loading import module_has_submodule as module_has_submodule
from django.utils.timesince import timesince as timesince

_T = TypeVar("_T")

# One of django.db.connections.
Connection = Any

# Transactions. Django can open and end one, but has no public way to ask about one.


def in_atomic_block(connection: Connection) -> bool:
    """The public get_autocommit() would connect first, and cannot tell atomic() from manual transactions."""
    return connection.in_atomic_block  # type: ignore[no-any-return]


def in_nested_block(connection: Connection) -> bool:
    """Whether the innermost atomic() lies within another transaction, which may already hold locks."""
    return bool(connection.savepoint_ids)


def in_transaction(connection: Connection) -> bool:
    """TestCase's own wrapping transaction does not count, so that a test fails where production would."""
    if connection.atomic_blocks:
        # TestCase's blocks are the outermost ones.
        return not connection.atomic_blocks[-1]._from_testcase
    return connection.connection is not None and not connection.autocommit


def require_unbroken_transaction(connection: Connection) -> None:
    """Before a query on the driver's own cursor, raise what Django's cursor would after an error in atomic()."""
    connection.validate_no_broken_transaction()


def mysql_isolation_level(connection: Connection) -> str | None:
    """The level that Django set when it connected, which saves asking the server. None is the server's default."""
    return connection.isolation_level  # type: ignore[no-any-return]


class WriteTransaction(Atomic):
    """An atomic() that takes SQLite's write lock at its start.

    Without the lock, a transaction that reads first fails at once if another writer gets in before it writes.
    The public way, OPTIONS["transaction_mode"], would change all of the project's transactions.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection.alias, savepoint=True, durable=False)
        self.connection = connection

    def __enter__(self) -> None:
        connection = self.connection
        if connection.in_atomic_block or connection.vendor != "sqlite":
            super().__enter__()
            return
        if connection.connection is None:
            # Connecting sets transaction_mode.
            connection.ensure_connection()
        mode = connection.transaction_mode
        connection.transaction_mode = "EXCLUSIVE" if mode == "EXCLUSIVE" else "IMMEDIATE"
        try:
            super().__enter__()
        finally:
            connection.transaction_mode = mode


class TransactionWatch:
    """Tells whether the writes made at this point of an atomic block were committed or rolled back.

    It is an on_commit hook. Django calls nothing on a rollback, but it drops the hooks that were rolled back.

    It moves itself to the front of Django's list, and nothing public can do that job. on_commit() only appends,
    and Django drops the rest of the list when a hook raises. robust=True covers only the hook that is given it.
    So a hook at the back could not tell a rollback from a commit after which the project's own hook raised, not
    even through a weak reference. Committed events would then be written twice, and a command could run twice.
    """

    def __init__(self, connection: Connection, after_commit: Callable[[], None] | None = None) -> None:
        self.connection = connection
        self.committed = False
        self._after_commit = after_commit
        self._in_test_case = connection.atomic_blocks[0]._from_testcase
        connection.on_commit(self)
        self._hooks = connection.run_on_commit
        # A TestCase never commits, and its captureOnCommitCallbacks() finds hooks by their position.
        if not self._in_test_case:
            self._hooks.insert(0, self._hooks.pop())

    def __call__(self) -> None:
        # A TestCase may run the hooks, but it still rolls back.
        if not self._in_test_case:
            self.committed = True
            if self._after_commit:
                self._after_commit()

    @property
    def rolled_back(self) -> bool:
        hooks = self.connection.run_on_commit
        # Every rollback replaces the list.
        if self.committed or hooks is self._hooks:
            return False
        if any(hook is self for _, hook, _ in hooks):
            self._hooks = hooks
            return False
        return True


def recent_commit_hook(connection: Connection, kind: type[_T]) -> _T | None:
    """A hook of that class among the last few, so that a transaction with many publishes needs only one."""
    for _, hook, _ in reversed(connection.run_on_commit[-8:]):
        if isinstance(hook, kind):
            return hook
    return None


@contextmanager
def imitating_commit(connection: Connection) -> Iterator[None]:
    """In a TestCase nothing commits. So run the block's on_commit hooks, and check its deferred constraints.

    The hooks are then removed, or a captureOnCommitCallbacks() around this block would run them again.
    """
    from django.test import TestCase  # Slow to import, and only tests come here.

    wrapped, hooks_before = connection.in_atomic_block, len(connection.run_on_commit)
    with TestCase.captureOnCommitCallbacks(using=connection.alias, execute=wrapped):
        yield
    del connection.run_on_commit[hooks_before:]
    if wrapped and connection.features.can_defer_constraint_checks:
        connection.check_constraints()


# Connections. Django gives each thread one for each alias. The dispatcher needs its own, and the driver's features.


def driver_of(connection: Connection) -> Any:
    """The driver's own connection, or None while it is closed. For LISTEN, the socket and the transaction's state."""
    return connection.connection


def driver_name(connection: Connection) -> str:
    """Django picks psycopg or psycopg2 by itself, and they differ in COPY."""
    return str(connection.Database.__name__)


def connection_of(cursor: Any) -> Connection:
    """A cursor's public `connection` is the driver's, not Django's."""
    return cursor.db


def settings_of(connection: Connection) -> dict[str, Any]:
    """Its entry of DATABASES, with the defaults and a test's NAME filled in. Changes apply when it next connects."""
    return connection.settings_dict  # type: ignore[no-any-return]


def thread_connections() -> list[Connection]:
    """The connections that this thread has used. Asking for each alias would load every database's driver."""
    return list(connections.all(initialized_only=True))


def driver_errors(connection: Connection) -> AbstractContextManager[None]:
    """Around a direct call of the driver, turns its exceptions into those of django.db."""
    return connection.wrap_database_errors  # type: ignore[no-any-return]


def connect(connection: Connection) -> None:
    """Open it if it is closed. Opening a cursor would too, but at a cost each time."""
    connection.ensure_connection()


def is_usable(connection: Connection) -> bool:
    """Ask the server, even in a transaction that Django has marked as broken."""
    return bool(connection.is_usable())


def is_lost(connection: Connection) -> bool:
    """Whether its last error came from losing the server, or from failing to reach it."""
    return bool(connection.errors_occurred and (connection.connection is None or not connection.is_usable()))


def copy_connection(connection: Connection) -> Connection:
    """A new, unopened connection with its own copy of the settings. Any thread may use it, one at a time."""
    copy = connection.copy()
    copy.inc_thread_sharing()
    return copy


def force_close(connection: Connection) -> None:
    """The public close() does nothing to an in-memory SQLite database, and cannot reopen inside an atomic block."""
    try:
        connection._close()
    finally:
        connection.connection = None
        if schema_of(connection):
            # As django-tenants' close() does. Under TENANT_LIMIT_SET_CALLS the next session would get no search path.
            connection.search_path_set_schemas = None


def ignore_close(connection: Connection) -> bool:
    """Make close() and connect() do nothing until allow_close(). Returns False if that is so already.

    close_old_connections() closes any connection that is in a transaction, and Channels calls it from handlers.
    connect() would swap the transaction for a new session, in which each write commits by itself.
    """
    if "close" in vars(connection):
        return False
    connection.close = connection.connect = lambda: None
    return True


def allow_close(connection: Connection) -> None:
    del connection.close, connection.connect


def execute_wrappers(connection: Connection) -> list[Callable[..., Any]]:
    """The public execute_wrapper() lasts for one block, and then removes the last wrapper, whoever added that."""
    return connection.execute_wrappers  # type: ignore[no-any-return]


def execute_with(execute: Callable[..., None], cursor: Any, sql: str) -> None:
    """Run a statement that cursor.execute() cannot, such as COPY, through the execute wrappers like any other.

    The watchdog is such a wrapper. It would take a long run of statements that it does not see for a silent server.
    """

    def execute_with_djangos_errors(*arguments: object) -> None:
        with cursor.db.wrap_database_errors:
            execute(*arguments)

    cursor._execute_with_wrappers(sql, None, False, execute_with_djangos_errors)


def clear_query_log(connection: Connection) -> None:
    """With DEBUG on, Django keeps each query. The public reset_queries() misses a copied connection."""
    connection.queries_log.clear()


def supports_partial_indexes(connection: Connection) -> bool:
    """Django's own flag, so that an index agrees with what the schema editor will do."""
    return bool(connection.features.supports_partial_indexes)


# Who is calling, so that an error can name the remedy for that place. Django keeps no record, so these read the stack.


def in_commit_hook() -> bool:
    return _caller("django.db.backends.base.base", "run_and_clear_commit_hooks") is not None


def instance_being_saved() -> Any:
    return _caller("django.db.models.base", "save_base")


def running_migration() -> Any:
    return _caller("django.db.migrations.migration", "apply")


def _caller(module: str, method: str) -> Any:
    """The `self` of the nearest call of that method, or None if there is no such call."""
    for frame, _ in traceback.walk_stack(None):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module, method):
            return frame.f_locals["self"]
    return None


# Querysets. Django has no public way to ask what was done to one.


def yields_instances(rows: Any, model: type) -> bool:
    """Whether it is a queryset of that model, without values() or values_list()."""
    return isinstance(rows, QuerySet) and issubclass(rows.model, model) and vars(rows)["_fields"] is None


def is_filtered(rows: Any) -> bool:
    return bool(rows.query.where)


def without_reverse(rows: _T) -> _T:
    """reverse() also turns around every later order_by()."""
    queryset: Any = rows
    return rows if queryset.query.standard_ordering else queryset.reverse()


def can_be_narrowed(rows: Any) -> bool:
    """Whether a further filter() gives a part of the same rows.

    After a slice or a union it is refused. Under DISTINCT ON or a filter on a window, it changes which rows win.
    """
    query = rows.query
    return not (query.is_sliced or query.combinator or query.distinct_fields or query.where.contains_over_clause)


# Models, signals, settings and responses.


def root_model(model: Any) -> Any:
    """The model whose table a proxy or a child model extends. The public _meta API does not list parents."""
    concrete = model._meta.concrete_model
    return [concrete, *concrete._meta.get_parent_list()][-1]


def where_clause(rows: Any) -> tuple[str, Sequence[object]]:
    """A queryset's filters as SQL and parameters. Only the whole statement is public, and that without parameters."""
    sql, params = rows.query.get_compiler(rows.db).compile(rows.query.where)
    return sql, params


def has_receivers(signal: Any) -> bool:
    """So that nothing is built for a signal that nobody receives."""
    return bool(signal.receivers)


def settings_module() -> str:
    """override_settings hides SETTINGS_MODULE, and settings.configure() has none."""
    if module := getattr(settings, "SETTINGS_MODULE", None):
        return str(module)
    holder = vars(settings)["_wrapped"]
    while hasattr(holder, "default_settings"):
        holder = holder.default_settings
    return getattr(holder, "SETTINGS_MODULE", "django")


def skip_error_log(response: Any) -> None:
    """Django logs each 5xx response as an error, and mails it to ADMINS. No setting exempts one view."""
    response._has_been_logged = True


# The admin. These import nothing from it until they are called, since a project may not have it installed.

# The field in which the change list posts its ticked rows. A confirmation page must post them again.
ACTION_CHECKBOX_NAME = "_selected_action"


def action_form(model_admin: Any) -> Any:
    """The change list's form for choosing an action, which says whether all matching rows are selected."""
    return model_admin.action_form()


def change_list_query(request: Any) -> str | None:
    """On a row's page, the query string of the change list that led there, so that a link can lead back."""
    return request.GET.get("_changelist_filters")  # type: ignore[no-any-return]


def quote_object_id(object_id: str) -> str:
    """Escape it as the admin's addresses do. Its views undo that before they call get_object()."""
    from django.contrib.admin.utils import quote

    return str(quote(object_id))


def unquote_object_id(text: str) -> str:
    from django.contrib.admin.utils import unquote

    return unquote(text)


def decorate_view(pattern: Any, decorator: Callable[[Any], Any]) -> None:
    """ModelAdmin.get_urls() wraps its views itself, so a decorator can only be added to the finished patterns."""
    pattern.callback = decorator(pattern.callback)


# django-tenants. Its schema_context() takes no connection object, and restores the default database's tenant.


def schema_of(connection: Connection) -> str | None:
    """None on any other database backend."""
    return connection.schema_name if hasattr(connection, "set_schema_to_public") else None


def set_tenant(connection: Connection, tenant: object) -> None:
    connection.set_tenant(tenant)


@contextmanager
def in_public_schema(connection: Connection) -> Iterator[None]:
    before = connection.tenant, connection.include_public_schema
    connection.set_schema_to_public()
    try:
        yield
    finally:
        connection.set_tenant(*before)


# asgiref.


@contextmanager
def async_to_sync_on(get_loop: Callable[[], AbstractEventLoop]) -> Iterator[None]:
    """On this thread, async_to_sync() uses that running loop, and not a new one for each call.

    It takes no loop as an argument. It reads the one that sync_to_async() notes for the threads of an ASGI server.
    If this is such a thread, the server's loop stays.
    """
    noted = vars(SyncToAsync.threadlocal)
    before = noted.copy()
    if noted.get("main_event_loop_pid") != os.getpid() or not noted["main_event_loop"].is_running():
        noted.update(main_event_loop=get_loop(), main_event_loop_pid=os.getpid())
    try:
        yield
    finally:
        noted.clear()
        noted.update(before)
