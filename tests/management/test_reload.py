"""--reload, with real processes on a project of their own whose files the tests edit."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
import pytest
from django.core.management import CommandError, call_command

from tests.dispatcher.test_processes import has_ended
from tests.support.outbox import commit, rows
from tests.support.processes import child_environment
from tests.support.servers import free_port
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel

on_one_database = pytest.mark.only_on("sqlite")

SERVING, WAITING = " serves default", "Waiting for a change"
MANAGE = "import sys\nfrom django.core.management import execute_from_command_line\nexecute_from_command_line()\n"
SETTINGS = "from tests.settings import *\nINSTALLED_APPS = [*INSTALLED_APPS, 'edited']\n"
HANDLER_IMPORTS = """
from dirthara_messaging import message_handler
from tests.testapp.messages import Parcel
from tests.testapp.scripts import follow
"""
HANDLERS = {
    "atomic": "@message_handler\ndef handle(one: Parcel): follow(one.script, None)",
    "autocommit": "@message_handler(atomic=False)\ndef handle(one: Parcel): follow(one.script, None)",
    "list": "@message_handler\ndef handle(many: list[Parcel]): follow(many[0].script, None)",
}


class Project:
    def __init__(self, folder):
        self.folder, self.log, self.process = folder, folder / "log", None
        (folder / "edited").mkdir()
        self.save("manage.py", MANAGE)
        self.save("site_settings.py", SETTINGS)
        self.save("edited/__init__.py", "")
        self.save("edited/messaging.py", "")

    def save(self, name, text):
        """Whole, and with a time that is later even for Python's bytecode cache, which counts in seconds."""
        file, draft = self.folder / name, self.folder / "draft"
        draft.write_text(text)
        if file.exists():
            os.utime(draft, (later := file.stat().st_mtime + 2, later))
        draft.replace(file)

    def start(self, *arguments, program=("manage.py",)):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *program, *map(str, arguments), "--reload"],
                cwd=self.folder,
                env=child_environment() | {"DJANGO_SETTINGS_MODULE": "site_settings"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, text, times=1):
        wait_until(lambda: self.output.count(text) >= times or self.process.poll() is not None, 90, repr(text))
        assert self.output.count(text) == times

    def wait_for_file(self, name):
        wait_until((self.folder / name).exists, 90, name)

    @property
    def child(self):
        [child] = psutil.Process(self.process.pid).children()
        return child

    def stop(self):
        child = self.child
        self.process.terminate()
        assert self.process.wait(60) == 0
        assert not child.is_running()


@pytest.fixture
def project(tmp_path, transactional_db):
    project = Project(tmp_path)
    yield project
    with suppress(ProcessLookupError):
        os.killpg(project.process.pid, signal.SIGKILL)
    project.process.wait()
    print(project.output)


def gated(number, folder, kind=Job):
    return kind(number, f"touch {folder}/entered, wait {folder}/open")


@pytest.mark.parametrize("kind", HANDLERS)
def test_a_handler_that_outlasts_the_grace_is_released_at_no_cost(project, configure, tmp_path, kind):
    # A row that waited for this lease would outlast the test.
    configure(LEASE_SECONDS=3600, ROUTES={"tests.testapp.messages.Parcel": "local"})
    project.save("edited/messaging.py", HANDLER_IMPORTS + HANDLERS[kind])
    commit([gated(1, tmp_path, Parcel), Parcel(2), Parcel(3)])
    project.start("outbox_dispatch", "--grace", 0.1)
    project.wait_for_file("entered")

    project.save("edited/messaging.py", "import dirthara_messaging.misspelled")
    project.wait_for(WAITING)
    assert list(rows.pending().values_list("attempts", "claims")) == [(0, 0)] * 3

    (tmp_path / "open").touch()
    project.save("edited/messaging.py", HANDLER_IMPORTS + HANDLERS[kind])
    wait_until(lambda: rows.delivered().count() == 3, 90)
    project.stop()
    assert list(rows.values_list("attempts", flat=True)) == [1] * 3


@on_one_database
def test_a_reload_lets_a_handler_finish_and_serves_metrics_on_the_same_port(project, tmp_path):
    port = free_port()
    commit([gated(1, tmp_path)])
    project.start("outbox_dispatch", "--grace", 600, "--metrics-port", port, program=["-m", "django"])
    project.wait_for_file("entered")
    assert httpx.get(f"http://127.0.0.1:{port}/", trust_env=False, timeout=60).is_success

    project.save("site_settings.py", SETTINGS + "print('new settings')")
    project.wait_for("site_settings.py changed, reloading.")
    (tmp_path / "open").touch()
    project.wait_for(SERVING, 2)

    assert project.output.index("Delivered 1, retried 0") < project.output.index("new settings")
    assert httpx.get(f"http://127.0.0.1:{port}/", trust_env=False, timeout=60).is_success
    project.stop()


@on_one_database
def test_each_kind_of_mistake_waits_for_the_save_that_fixes_it(project):
    project.save("site_settings.py", SETTINGS + "DIRTHARA_MESSAGING = {'ROUTS': {}}")
    project.start("outbox_dispatch")
    project.wait_for(WAITING)
    assert "SystemCheckError" in project.output

    for times, (name, text, error) in enumerate(
        [
            ("site_settings.py", "def (", "SyntaxError"),
            ("site_settings.py", SETTINGS + "import edited.added", "No module named 'edited.added'"),
            # No process has ever imported this file.
            ("edited/added.py", "  indented", "IndentationError"),
        ],
        start=2,
    ):
        project.save(name, text)
        project.wait_for(WAITING, times)
        assert error in project.output

    project.save("edited/added.py", "")
    project.wait_for(SERVING)
    project.stop()


@on_one_database
def test_an_edit_before_the_reloaders_first_look_is_noticed(project):
    """The module saves itself while it is being imported, and then start-up hangs."""
    project.start("outbox_dispatch")
    project.wait_for(SERVING)
    project.save(
        "edited/added.py",
        "import os, time\nlater = os.stat(__file__).st_mtime + 2\nopen('draft2', 'w').write('print(\"saved\")')\n"
        "os.utime('draft2', (later, later))\nos.replace('draft2', __file__)\ntime.sleep(600)",
    )
    project.save("edited/messaging.py", "from . import added")
    project.wait_for(SERVING, 2)
    assert "saved\n" in project.output
    project.stop()


@on_one_database
@pytest.mark.parametrize("how", ["Ctrl-C", "Ctrl-C twice", "parent killed"])
def test_a_stop_leaves_no_process_and_only_a_second_one_cuts_the_work_short(project, tmp_path, how):
    commit([gated(1, tmp_path)])
    project.start("outbox_dispatch", "--grace", 600, "--heartbeat-file", "alive")
    project.wait_for_file("entered")
    child = project.child

    if how == "parent killed":
        project.process.kill()
    else:
        os.killpg(project.process.pid, signal.SIGINT)
    if how == "Ctrl-C twice":
        # Another kind, since two of one kind may arrive as one.
        project.process.terminate()
    else:
        # Time for a wrong early exit, which removes the heartbeat. A slow machine cannot fail here.
        with suppress(AssertionError):
            wait_until(lambda: not (tmp_path / "alive").exists(), 1)
        (tmp_path / "open").touch()

    assert project.process.wait(60) == (-signal.SIGKILL if how == "parent killed" else 0)
    wait_until(lambda: has_ended(child), 60)
    assert rows.delivered().count() == (how != "Ctrl-C twice")
    assert not rows.filter(claims__gt=0, delivered_at=None).exists()
    assert "Traceback" not in project.output


@on_one_database
def test_the_consumer_reloads_too_and_ctrl_c_ends_the_wait_for_a_fix(project):
    project.start("outbox_consume", "unknown")
    project.wait_for(WAITING)
    project.save("edited/messaging.py", "# saved")
    project.wait_for(WAITING, 2)
    child = project.child

    os.killpg(project.process.pid, signal.SIGINT)

    assert project.process.wait(60) == 0
    assert not child.is_running()
    assert "Traceback" not in project.output


@on_one_database
def test_an_edited_template_is_used_without_a_reload(project, configure):
    configure(ROUTES={"tests.testapp.messages.Parcel": "local"}, POLL_SECONDS=0.05)
    (project.folder / "edited" / "templates").mkdir()
    project.save("edited/templates/mail.txt", "Old text")
    project.save(
        "edited/messaging.py",
        f"{HANDLER_IMPORTS}from django.template.loader import render_to_string\n"
        "@message_handler\ndef handle(one: Parcel): print(render_to_string('mail.txt'))",
    )
    project.start("outbox_dispatch")

    def shows(text):
        # Saved each time, since Django misses a template's change before its first look at the file.
        project.save("edited/templates/mail.txt", text)
        commit([Parcel(1)])
        wait_until(lambda: not rows.filter(delivered_at=None).exists(), 90)
        return text in project.output

    assert shows("Old text")
    wait_until(lambda: shows("New text"), 90)
    project.stop()
    assert "reloading" not in project.output


@on_one_database
def test_after_a_send_timeout_it_starts_again_without_a_save(project, configure):
    configure(SEND_TIMEOUT=0.5, RETRY_SCHEDULE=[])
    commit([Job(1, "sleep 600")])
    project.start("outbox_dispatch")
    project.wait_for(SERVING, 2)
    project.stop()
    assert "SendTimeout" in rows.failed().get().last_error


@pytest.mark.parametrize("command", [["outbox_dispatch"], ["outbox_consume", "any"]])
@pytest.mark.parametrize(("more", "remedy"), [(["--once"], "Leave one of them out"), ([], "run it with manage.py")])
def test_it_is_refused_where_it_cannot_work(command, more, remedy):
    with pytest.raises(CommandError, match=remedy):
        call_command(*command, "--reload", *more)
