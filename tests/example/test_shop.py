"""The example shop as its users run it: manage.py, on a database of its own."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest

from tests.support.browser import page  # noqa: F401
from tests.support.processes import ROOT
from tests.support.servers import free_port
from tests.support.waiting import wait_until
from tests.transports.streams import RabbitQueue, RedisStream


class Shop:
    """A copy, so that neither the checkout's .env nor its database is touched."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "example_project", folder / "example_project")
        shutil.copy(ROOT / "manage.py", folder)
        ours = ("DATABASE_URL", "BROKER_URL", "BROKER_NAME", "DEBUG", "SECRET_KEY")
        self.environment = {name: value for name, value in os.environ.items() if name not in ours}
        self.environment["PYTHONPATH"] = str(ROOT)

    def start(self, *arguments, **variables):
        command = [sys.executable, self.folder / "manage.py", *arguments]
        environment = self.environment | variables
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def run(self, *arguments, code=0, **variables):
        process = self.start(*arguments, **variables)
        output = process.communicate(timeout=120)[0]
        assert process.returncode == code, output
        return output

    def count(self, table):
        with closing(sqlite3.connect(self.folder / "shop.sqlite3")) as database:
            return database.execute(f"SELECT COUNT(*) FROM {table}").fetchone()[0]


pytestmark = pytest.mark.only_on("sqlite")


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.mark.slow
def test_the_demo_runs_twice_with_no_server_and_leaves_no_user(shop):
    for _ in range(2):
        output = shop.run("demo")
        assert output.count("delivered, attempts: 1") == 5
        assert "delivered, attempts: 2 (after MailDeferred" in output
        assert "card declined, rolled back; 0 new rows" in output
        assert "Traceback" not in output

    assert [shop.count(table) for table in ("shop_order", "shop_ordersummary", "auth_user")] == [4, 4, 0]
    shop.run("makemigrations", "--check", "--dry-run")


def test_a_dot_env_file_chooses_the_broker(shop):
    (shop.folder / ".env").write_text("\ufeffBROKER_URL=REDIS://127.0.0.1:1/0 \r\n")
    [event] = json.loads(shop.run("messaging_routes", "--json"))["events"]
    assert event["destinations"][0]["transport"] == "redis"


def test_a_comment_in_a_dot_env_file_is_no_part_of_the_value(shop):
    (shop.folder / ".env").write_text("DATABASE_URL=sqlite:///mine.db  # for now\nDEBUG=true # locally\n")
    settings = shop.run("diffsettings")
    assert "'NAME': 'mine.db'" in settings
    assert "DEBUG = True" in settings


@pytest.mark.parametrize("name", ["BROKER_URL", "DATABASE_URL"])
def test_an_unusable_url_is_named_and_not_shown(shop, name):
    output = shop.run("demo", code=1, **{name: "ftp://user:hunter2@127.0.0.1/"})
    assert f"{name} must start with" in output
    assert "hunter2" not in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_with_its_broker_down_the_demo_says_so_and_keeps_the_messages(shop):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        output = shop.run("demo", code=1, BROKER_URL=f"redis://127.0.0.1:{closed.getsockname()[1]}/0")
    assert "They are kept" in output
    assert shop.count("dirthara_outbox_message WHERE delivered_at IS NULL") == 2


@pytest.mark.parametrize(
    "stream",
    [
        pytest.param(RedisStream, marks=pytest.mark.service("redis")),
        pytest.param(partial(RabbitQueue, declared=False), marks=pytest.mark.service("rabbitmq"), id="RabbitQueue"),
    ],
)
def test_broker_url_makes_the_shop_send_to_that_broker(shop, stream):
    with stream() as broker:
        shop.run("demo", BROKER_URL=broker.out["secret_url"], BROKER_NAME=broker.name)
        events = [json.loads(body) for body in broker.take()]

    assert [(event["type"], event["data"]["product"]) for event in events] == [
        ("shop.order_placed", "tea"),
        ("shop.order_placed", "mug"),
    ]


@pytest.mark.service("browser")
def test_a_double_submit_in_a_browser_makes_one_order(shop, page):  # noqa: F811
    shop.run("migrate")
    port = free_port()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with shop.start("runserver", f"127.0.0.1:{port}", "--noreload") as server:
        try:
            wait_until(is_listening, 60)
            page.goto(f"http://127.0.0.1:{port}/")
            page.get_by_label("Email").fill("tea@shop.example")
            page.get_by_label("Quantity").fill("2")
            # A browser may fold a double click into one request, so two more are sent side by side.
            urls = page.evaluate(
                """() => Promise.all([1, 2].map(async () =>
                    (await fetch("/", {method: "POST", body: new FormData(document.forms[0])})).url))"""
            )
            page.get_by_role("button", name="Place order").dblclick()
            page.wait_for_url("**/orders/**")
            assert urls == [page.url] * 2

            shop.run("outbox_dispatch", "--once")
            page.reload()
            assert page.locator("#summaries tbody td").all_inner_texts() == ["2 x Jasmine tea", "15.00"]
            assert shop.count("shop_order") == 1
            page.screenshot(path=shop.folder / "order.png")
            page.get_by_text("Place another order").click()
            page.screenshot(path=shop.folder / "form.png")
        finally:
            server.kill()
