"""The far side of ScriptedTransport."""

import json


class Broker:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def destination(self, transport="ScriptedTransport", **keys):
        return {
            "TRANSPORT": f"tests.testapp.transports.{transport}",
            "OPTIONS": {"folder": str(self.folder)},
            **keys,
        }

    def _read(self, name):
        path = self.folder / name
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    @property
    def arrivals(self):
        return self._read("arrivals")

    @property
    def probes(self):
        return self._read("probes")

    @property
    def numbers(self):
        return [arrival["number"] for arrival in self.arrivals]

    def go_down(self):
        (self.folder / "down").touch()

    def come_back(self):
        (self.folder / "down").unlink()
