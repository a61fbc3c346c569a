"""Tables, JSON, progress and questions. Stored text reaches a terminal only through here."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.utils import timezone
from tqdm import tqdm

from ..store import Store
from ..store.databases import outbox_aliases, require_outbox_alias
from ..text import printable
from .base import MessagingCommand

# The exit code of a command that ran, and found rows that a person must look at. argparse has taken 2.
NEEDS_ATTENTION = 3


class OperatorCommand(MessagingCommand):
    """Takes --database and --json."""

    options: dict[str, Any]

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--database", action="append", metavar="ALIAS", help="Only this database. Repeatable. Default: all."
        )
        parser.add_argument("--json", action="store_true", help="Print one JSON document in place of text.")

    def execute(self, *args: Any, **options: Any) -> str | None:
        self.options = options
        return super().execute(*args, **options)

    def listed(self, option: str) -> list[str]:
        """call_command() passes a lone value as it is."""
        value = self.options.get(option)
        values = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return list(dict.fromkeys(map(str, values)))

    def named_aliases(self) -> list[str]:
        return [require_outbox_alias(alias.strip()) for alias in self.listed("database")]

    def migrated_aliases(self, *, fully: bool = True) -> list[str]:
        aliases = self.named_aliases() or list(outbox_aliases())
        for alias in aliases:
            Store.using(alias).require_migrated(fully=fully)
        return aliases

    def say(self, *lines: str) -> None:
        if not self.options["json"]:
            for line in lines:
                self.stdout.write(printable(line))

    def warn(self, *lines: str) -> None:
        for line in lines:
            self.stderr.write(printable(line), style_func=self.style.WARNING)

    def emit(self, document: object) -> None:
        if self.options["json"]:
            # The output is ASCII, with every control character escaped.
            self.stdout.write(json.dumps(document, indent=2, default=_json_value))

    def confirm(self, summary: Iterable[str], question: str) -> None:
        if not self.options["interactive"]:
            return
        # On stderr, which leaves stdout to the result.
        self.warn(*summary)
        self.stderr.write(f"{printable(question)} Type 'yes' to go on: ", style_func=str, ending="")
        self.stderr.flush()
        try:
            answer = input()
        except (EOFError, OSError, UnicodeError):
            self.stderr.write("")
            raise CommandError("Nobody answered, so nothing was changed. In a script, pass --noinput.") from None
        except KeyboardInterrupt:
            answer = ""
        if answer.strip().lower() not in ("y", "yes"):
            raise CommandError("Cancelled. Nothing was changed.")

    @contextmanager
    def progress(self, total: int | None, *, changes_rows: bool = True) -> Iterator[Callable[[int], object]]:
        """Yields a function to call with each batch's size. The bar shows on a terminal, once work proves long."""
        done = 0
        hidden = not self.options["verbosity"] or not sys.stderr.isatty()

        def advance(count: int) -> None:
            nonlocal done
            done += count
            bar.update(count)

        try:
            with tqdm(total=total, unit=" rows", delay=0.5, leave=False, disable=hidden) as bar:
                yield advance
        except KeyboardInterrupt:
            outcome = f" after {counted(done)}; the rest is unchanged" if changes_rows else ". Nothing was changed"
            raise CommandError(f"Interrupted{outcome}.", returncode=130) from None


def add_change_arguments(parser: CommandParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="Say what would be done, and change nothing.")
    parser.add_argument("--noinput", "--no-input", action="store_false", dest="interactive", help="Ask no question.")


def counted(count: int, noun: str = "row") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(heading: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    cells = [list(heading), *(["-" if cell in (None, "") else printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def shortened(text: str | None, limit: int) -> str:
    shown = printable(text or "")
    return shown if len(shown) <= limit else f"{shown[: limit - 3]}..."


def local_time(moment: datetime) -> str:
    return moment.astimezone(timezone.get_current_timezone()).isoformat(" ", "seconds")


def _json_value(value: object) -> str:
    return value.astimezone(UTC).isoformat() if isinstance(value, datetime) else str(value)
