"""Publishing from a signal, a hook or a migration: the error names the remedy, and the manual's recipe works."""

import re
import sys

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import transaction
from django.db.models import Model
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver

from dirthara_messaging import publish
from dirthara_messaging.exceptions import OutboxDisabled, OutboxNotMigrated, TransactionRequired
from dirthara_messaging.testing import drain_outbox
from tests.support.outbox import rows
from tests.support.processes import ROOT
from tests.testapp.messages import Parcel
from tests.testapp.models import Effect

pytestmark = pytest.mark.django_db(transaction=True)

IMPORTS = """
from django.db import migrations, models, transaction
from django.db.models.signals import post_save
from django.dispatch import receiver
from dirthara_messaging import outbox, publish
from tests.testapp.messages import Parcel as SendWelcome
"""
FIRST_MIGRATION = """
class Migration(migrations.Migration):
    operations = [migrations.CreateModel("Customer", [("id", models.BigAutoField(primary_key=True))])]
"""
DEPENDENCY = '("dirthara_messaging", "0001_initial")'


def recipe(heading):
    page = (ROOT / "docs" / "publishing.md").read_text()
    return re.search(r"```python\n(.*?)```", page.partition(heading)[2], re.DOTALL)[1]


@pytest.fixture
def shop(tmp_path, monkeypatch, settings):
    """Installs an app with these files, migrates it to its first migration, and returns its model."""

    def install(files):
        files = {"models.py": recipe("### In a `post_save`"), "migrations/0001_initial.py": FIRST_MIGRATION} | files
        (tmp_path / "shop" / "migrations").mkdir(parents=True)
        for name, text in {"__init__.py": "", "migrations/__init__.py": "", **files}.items():
            (tmp_path / "shop" / name).write_text(IMPORTS + text if text else "")
        monkeypatch.syspath_prepend(tmp_path)
        settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "shop"]
        call_command("migrate", "shop", "0001", verbosity=0)
        return apps.get_model("shop", "Customer")

    yield install
    call_command("migrate", "shop", "zero", verbosity=0)
    post_save.disconnect(sys.modules["shop.models"].welcome, apps.all_models.pop("shop")["customer"])
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


def test_post_save_under_a_bare_save_names_the_model_and_where_the_transaction_belongs(shop):
    customer = shop({})
    with pytest.raises(TransactionRequired, match=r"shop\.Customer .* post_save .* around the call of save\(\)"):
        Model.save(customer())
    assert (customer.objects.count(), rows.count()) == (1, 0)


def test_with_the_post_save_recipe_the_row_and_its_message_commit_together(shop, configure):
    customer = shop({})
    created = customer.objects.create()
    assert f'"number":{created.pk},' in rows.get().payload

    configure(ENABLED=False)
    with pytest.raises(OutboxDisabled):
        customer.objects.create()
    assert list(customer.objects.all()) == [created]


def test_post_delete_is_sent_inside_a_transaction():
    @receiver(post_delete, sender=Effect)
    def announce(instance, **kwargs):
        publish(Parcel(instance.number))

    try:
        Effect.objects.create(number=1).delete()
    finally:
        post_delete.disconnect(announce, Effect)
    assert rows.count() == 1


def test_an_on_commit_hook_is_told_to_publish_before_the_commit():
    with pytest.raises(TransactionRequired, match=r"with no on_commit\(\)"), transaction.atomic():
        transaction.on_commit(lambda: publish(Parcel(1)))


def test_a_data_migration_without_the_dependency_is_told_to_add_it(without_tables, shop):
    customer = shop({"migrations/0002_welcome.py": recipe("### In a data migration").replace(f", {DEPENDENCY}", "")})
    customer.objects.bulk_create([customer(pk=1)])
    with pytest.raises(OutboxNotMigrated, match=rf"shop\.0002_welcome .* Add {re.escape(DEPENDENCY)} to its dep"):
        call_command("migrate", "shop", verbosity=0)


def test_the_data_migration_recipe_works_on_a_new_database(without_tables, shop):
    customer = shop({"migrations/0002_welcome.py": recipe("### In a data migration")})
    customer.objects.bulk_create(customer(pk=number) for number in range(1, 21))

    call_command("migrate", "shop", verbosity=0)
    call_command("migrate", "dirthara_messaging", verbosity=0)

    assert len(drain_outbox()) == 20
