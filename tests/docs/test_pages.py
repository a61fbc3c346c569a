import re
import sys

import pytest
from django.core.management import get_commands, load_command_class
from django.core.management.base import BaseCommand

from dirthara_messaging import exceptions
from dirthara_messaging.conf import parse
from dirthara_messaging.conf.problems import Mistake
from tests.support.processes import ROOT

from .following import Reader

pytestmark = pytest.mark.only_on("sqlite")

REFERENCE = ROOT / "docs" / "reference"


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path, sys.executable, PYTHONPATH=str(ROOT))


def test_the_readme_works_as_written(reader):
    reader.follow_readme(ROOT)


def test_the_tutorial_works_as_written(reader):
    assert "Ran 2 tests" in reader.follow(ROOT / "docs" / "tutorial.md")


def test_the_saga_works_as_written(reader):
    assert "Ran 4 tests" in reader.follow(ROOT / "docs" / "sagas.md")


def missing_from(page, names):
    text = (REFERENCE / page).read_text()
    assert names
    return [name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text)]


def test_every_setting_has_a_reference_entry():
    sections = [value for name, value in vars(parse).items() if name.isupper() and isinstance(value, dict)]
    assert missing_from("settings.md", [f"`{key}`" for section in sections for key in section]) == []


def test_every_check_id_has_a_reference_entry():
    assert missing_from("checks.md", [f"dirthara_messaging.{mistake}" for mistake in Mistake]) == []


def test_every_exception_has_a_reference_entry():
    names = [
        name for name, value in vars(exceptions).items() if getattr(value, "__module__", "") == exceptions.__name__
    ]
    assert missing_from("exceptions.md", [f"`{name}`" for name in names if name[0].isupper()]) == []


def test_every_command_and_option_has_a_reference_entry():
    def options(command):
        return {action.option_strings[0] for action in command.create_parser("", "")._actions if action.option_strings}

    names = [name for name, app in get_commands().items() if app == "dirthara_messaging"]
    ours = {option for name in names for option in options(load_command_class("dirthara_messaging", name))}
    assert missing_from("commands.md", [*names, *(ours - options(BaseCommand()))]) == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md") if page.name != "index.md"]
    assert [page for page in pages if f"({page})" not in readme] == []
