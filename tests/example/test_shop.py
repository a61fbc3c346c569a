"""The example shop as its users run it: manage.py, on a database of its own."""

import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from functools import partial

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in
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

    def execute(self, sql):
        with closing(sqlite3.connect(self.folder / "shop.sqlite3")) as database, database:
            return database.execute(sql).fetchone()

    def count(self, table):
        return self.execute(f"SELECT COUNT(*) FROM {table}")[0]


pytestmark = pytest.mark.only_on("sqlite")


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.mark.slow
def test_the_demo_runs_twice_with_no_server_and_leaves_no_user(shop):
    for _ in range(2):
        output = shop.run("demo")
        assert output.count("delivered, attempts: 1") == 18
        assert "failed, attempts: 2 (after CourierRefused" in output
        assert "1 reminder cancelled" in output
        outcomes = re.findall(r"^   order \d+: (.*)", output, re.MULTILINE)
        assert outcomes == ["shipped", "shipped", "refunded", "unpaid, reminded", "shipped"]
        assert "delivered, attempts: 2 (after MailDeferred" in output
        assert "card declined, rolled back; 0 new rows" in output
        assert "Traceback" not in output

    assert [shop.count(table) for table in ("shop_order", "shop_ordersummary", "auth_user")] == [10, 10, 0]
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
    assert shop.count("dirthara_outbox_message WHERE destination = 'warehouse' AND delivered_at IS NULL") == 5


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
        ("shop.order_placed", product) for product in ["tea", "mug", "pot", "tea", "mug"]
    ]


@pytest.fixture
def site(shop, request):
    """The shop's address under runserver, which reloads only if the test asks for that."""
    shop.run("migrate")
    address = f"127.0.0.1:{free_port()}"
    with shop.start("runserver", address, *getattr(request, "param", ["--noreload"])) as server:
        try:
            wait_until(lambda: text_at(f"http://{address}/"), 60)
            yield f"http://{address}"
        finally:
            for process in [*psutil.Process(server.pid).children(), server]:
                process.kill()


def text_at(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, follow_redirects=True, trust_env=False).text
    return ""


def order_tea(page, quantity):
    page.get_by_label("Email").fill("tea@shop.example")
    page.get_by_label("Quantity").fill(str(quantity))
    page.get_by_role("button", name="Place order").click()


@pytest.mark.service("browser")
def test_one_form_places_one_order_however_it_is_sent_again(shop, site, page):
    # A route turns the browser's cache off, so Back has to fetch the form again.
    page.route("**", lambda route: route.continue_())
    page.goto(site)
    form_url = page.url
    page.get_by_label("Email").fill("tea@shop.example")
    # A browser may fold a double click into one request, so two more are sent side by side.
    urls = page.evaluate(
        """() => Promise.all([1, 2].map(async () =>
            (await fetch(document.forms[0].action, {method: "POST", body: new FormData(document.forms[0])})).url))"""
    )
    page.get_by_role("button", name="Place order").dblclick()
    page.wait_for_url("**/orders/**")
    assert urls == [page.url] * 2

    with page.expect_request(form_url):
        page.go_back()
    order_tea(page, 1)
    expect(page).to_have_url(urls[0])
    assert shop.count("shop_order") == 1

    # The order's page follows the dispatcher, and then stops reloading.
    expect(page.locator("body")).to_contain_text("is on its way")
    shop.run("outbox_dispatch", "--once")
    expect(page.locator("#summaries tbody td")).to_have_text(["1 x Jasmine tea", "7.50"])
    expect(page.locator("body")).to_contain_text("was sent")
    expect(page.locator("[http-equiv=refresh]")).to_have_count(0)

    page.go_back()
    order_tea(page, 2)
    expect(page.locator(".errorlist")).to_contain_text("already placed an order")
    shop.execute("DELETE FROM shop_order")
    page.goto(form_url)
    order_tea(page, 1)
    expect(page.locator(".errorlist")).to_contain_text("was deleted")
    assert shop.count("shop_order") == 0
    page.get_by_role("button", name="Place order").click()
    page.wait_for_url("**/orders/**")
    assert shop.count("shop_order") == 1


@pytest.mark.service("browser")
def test_the_pages_show_a_reminder_a_payment_and_a_refund(shop, site, page):
    def dispatch_all():
        shop.execute("UPDATE dirthara_outbox_message SET due_at = created_at WHERE delivered_at IS NULL")
        shop.run("outbox_dispatch", "--once")

    page.goto(site)
    page.get_by_label("Product").select_option("pot")
    page.get_by_label("Pay later").check()
    order_tea(page, 1)
    expect(page.locator("#status")).to_contain_text("We will remind you", timeout=30_000)

    dispatch_all()
    expect(page.locator("#status")).to_contain_text("We sent a reminder", timeout=30_000)
    page.wait_for_selector("#summaries >> text=teapot")
    page.get_by_role("button", name="Pay 48.00").click()
    expect(page.locator("#status")).to_contain_text("We are booking a courier", timeout=30_000)

    # The courier refuses twice.
    dispatch_all()
    dispatch_all()
    expect(page.locator("#status")).to_contain_text("we paid 48.00 back", timeout=30_000)
    expect(page.locator("[http-equiv=refresh]")).to_have_count(0)


@pytest.mark.service("browser")
@pytest.mark.parametrize("site", [[]], indirect=True, ids=["reloading"])
def test_editing_the_code_under_runserver_signs_nobody_out(shop, site, page):
    shop.run("createsuperuser", "--noinput", "--username=ann", "--email=", DJANGO_SUPERUSER_PASSWORD="secret")
    log_in(page, site, "ann", "secret")
    models = shop.folder / "example_project/shop/models.py"
    models.write_text(models.read_text().replace("Jasmine", "Oolong"))

    # The reloader misses a change that comes before its first look at the file.
    wait_until(lambda: "Oolong" in text_at(site) or models.touch(), 60)

    page.reload()
    expect(page.locator("#user-tools")).to_contain_text("ann")
