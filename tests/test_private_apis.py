"""Only compat.py may use what Django and asgiref do not document.

When this finds something, move it to compat.py, with its reason and a test. If it is documented, list it here.
"""

import ast
import re
from pathlib import Path

import pytest

import dirthara_messaging

PACKAGE = Path(dirthara_messaging.__file__).parent

DOCUMENTED_IMPORTS = {
    "asgiref.sync": "async_to_sync sync_to_async",
    "django": "forms",
    "django.apps": "AppConfig apps",
    "django.conf": "settings",
    "django.contrib": "admin messages",
    "django.contrib.admin.models": "CHANGE DELETION LogEntry",
    "django.contrib.admin.views.main": "ChangeList",
    "django.contrib.auth.decorators": "login_not_required",
    "django.contrib.contenttypes.models": "ContentType",
    "django.core": "signing",
    "django.core.cache": "BaseCache caches",
    "django.core.cache.backends.locmem": "LocMemCache",
    "django.core.checks": "CheckMessage Error Tags register",
    "django.core.exceptions": "BadRequest EmptyResultSet FullResultSet PermissionDenied ValidationError",
    "django.core.management.base": "BaseCommand CommandError CommandParser",
    "django.core.signals": "setting_changed",
    "django.db": """
        DEFAULT_DB_ALIAS Error IntegrityError OperationalError connections migrations models reset_queries router
        transaction
    """,
    "django.db.backends.signals": "connection_created",
    "django.db.models": """
        BooleanField Count Exists Expression F Max Model OuterRef Q QuerySet Subquery TextChoices TextField
    """,
    "django.db.models.expressions": "RawSQL",
    "django.db.models.functions": "Left Lower",
    "django.db.models.lookups": "Contains Exact In Regex",
    "django.db.transaction": "TransactionManagementError atomic",
    "django.dispatch": "Signal receiver",
    "django.http": "Http404 HttpRequest HttpResponse HttpResponseRedirect JsonResponse QueryDict",
    "django.template.response": "TemplateResponse",
    "django.test": "TestCase TransactionTestCase override_settings",
    "django.urls": "path reverse",
    "django.utils": "functional timezone",
    "django.utils.connection": "ConnectionDoesNotExist",
    "django.utils.datastructures": "MultiValueDict",
    "django.utils.dateparse": "parse_datetime",
    "django.utils.functional": "Promise",
    "django.utils.html": "format_html format_html_join",
    "django.utils.http": "urlencode",
    "django.utils.module_loading": "import_string",
    "django.utils.safestring": "SafeString",
    "django.utils.translation": "gettext gettext_lazy ngettext ngettext_lazy",
    "django.views.decorators.cache": "never_cache",
    "django.views.decorators.http": "require_safe",
}
# By what the object is called. A connection's other methods here are those of django.db.transaction and the DB-API.
DOCUMENTED_ATTRIBUTES = {
    r"\bconnection|\bconnections\[.*\]": """
        alias close cursor execute_wrapper get_rollback on_commit rollback savepoint savepoint_commit
        savepoint_rollback set_autocommit set_rollback vendor
    """,
    r"\._meta": "app_label db_table get_field get_fields label model_name pk verbose_name",
    r"\._state": "adding db",
}
# Django documents the first three. The others are the standard library's.
DOCUMENTED_UNDERSCORES = {"_meta", "_state", "_base_manager", "_asdict", "_exit", "_fields", "_make", "_replace"}
# Whatever the object is called.
UNDOCUMENTED = {
    *("atomic_blocks", "ensure_connection", "execute_wrappers", "features", "get_compiler", "in_atomic_block"),
    *("inc_thread_sharing", "needs_rollback", "receivers", "run_on_commit", "savepoint_ids", "threadlocal"),
    *("transaction_mode", "wrap_database_errors", "action_form", "settings_dict"),
}


def private_uses(source, *, imports_only=False):
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    # A file's own private names are those that it defines in a class, or sets on `self`.
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [(ast.unparse(node.value), node) for node in nodes if isinstance(node, ast.Attribute)]
    own |= {node.attr for owner, node in attributes if owner == "self" and isinstance(node.ctx, ast.Store)}
    for_types_only = {
        inner
        for node in nodes
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for inner in node.body
    }
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names if re.match(r"(django|asgiref)\.", each.name))
        elif isinstance(node, ast.ImportFrom) and not node.level and node not in for_types_only:
            documented = DOCUMENTED_IMPORTS.get(node.module, "").split()
            if re.match(r"(django|asgiref)\b", node.module):
                yield from (f"{node.module}.{each.name}" for each in node.names if each.name not in documented)
    for owner, node in [] if imports_only else attributes:
        listed = [names.split() for called, names in DOCUMENTED_ATTRIBUTES.items() if re.search(f"({called})$", owner)]
        is_private = re.match("_[a-z]", node.attr) and node.attr not in own | DOCUMENTED_UNDERSCORES
        if owner != "compat" and (is_private or node.attr in UNDOCUMENTED or (listed and node.attr not in listed[0])):
            yield ast.unparse(node)


def test_no_other_file_uses_a_private_api():
    found = [
        f"{path.relative_to(PACKAGE)}: {use}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if path.name != "compat.py"
        # A transport's connection is its broker's.
        for use in private_uses(path.read_text(), imports_only=path.is_relative_to(PACKAGE / "transports"))
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "rows._db",
        "self._result_cache",
        "response._has_been_logged = True",
        "anything.run_on_commit",
        "store.connection.connection",
        "connections[alias].copy()",
        "model._meta.concrete_model",
        "from django.db.transaction import Atomic",
        "from asgiref.sync import SyncToAsync",
        "import django.db.models.sql",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert len(list(private_uses(source))) == 1
