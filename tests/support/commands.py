"""Run a management command in this process, parsed as a shell would pass it."""

import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from typing import NamedTuple
from unittest import mock

from django.core.management import ManagementUtility


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class _Terminal(StringIO):
    def isatty(self):
        return True


def manage(*arguments, typed="", terminal=False):
    """`typed` is standard input. With `terminal`, that and standard error claim to be one."""
    stream = _Terminal if terminal else StringIO
    out, err, code = StringIO(), stream(), 0
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        mock.patch.object(sys, "stdin", stream(typed)),
        # A command's last act would end the test's transaction.
        mock.patch("django.core.management.base.connections"),
        # On MySQL Django's own checks connect to every alias, which a test may not. `spawn` runs them.
        mock.patch("django.core.management.base.BaseCommand.check"),
    ):
        try:
            ManagementUtility(["manage.py", *map(str, arguments)]).execute()
        except SystemExit as stop:
            code = stop.code
    return Result(code, out.getvalue(), err.getvalue())
