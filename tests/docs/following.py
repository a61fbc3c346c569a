"""Do what a page says, as a reader would.

A Python block whose first line is a comment with a path is added to that file, and one that starts with
`# python manage.py shell` is run there. Each line of an `sh` block is run. The lines of a `text` block must be
in what the block before it printed.
"""

import os
import re
import shlex
import subprocess
from pathlib import Path

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def file_of(block):
    """The file that the block's first line names, if any."""
    return match[1] if (match := re.match(r"# (\S+\.py)\n", block)) else None


def append(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(f"\n{text}")


class Reader:
    def __init__(self, folder, python, **environment):
        self.folder, self.python = folder, str(python)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("DJANGO", "PYTHON"))}
        self.environment = inherited | {"PYTHONDONTWRITEBYTECODE": "1"} | environment

    def run(self, line):
        program, *arguments = shlex.split(line, comments=True)
        prefix = {"python": [], "django-admin": ["-m", "django"]}[program]
        result = subprocess.run(
            [self.python, *prefix, *arguments], cwd=self.folder, env=self.environment, capture_output=True, text=True
        )
        assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"
        return result.stdout + result.stderr

    def follow(self, page):
        """Return all that was printed."""
        printed = [""]
        for language, text in BLOCK.findall(Path(page).read_text()):
            first_line = text.partition("\n")[0]
            if language == "sh":
                printed.append("".join(map(self.run, text.splitlines())))
            elif first_line == "# python manage.py shell":
                printed.append(self.run(f"python manage.py shell -c {shlex.quote(text)}"))
            elif name := file_of(text):
                append(self.folder / name, text)
            elif language == "text":
                assert set(text.splitlines()) <= set(printed[-1].splitlines()), printed[-1]
        return "".join(printed)

    def follow_readme(self, root):
        self.run("django-admin startproject mysite .")
        self.run("python manage.py startapp shop")
        printed = self.follow(root / "README.md")
        assert "Receipt for order 42\n" in printed
        assert "Delivered 1, retried 0, failed 0." in printed
        assert re.search(r"delivered .*shop\.SendReceipt", printed)
