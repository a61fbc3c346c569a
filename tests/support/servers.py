"""Private database servers on loopback, for tests that stop, crash or reconfigure one.

To run a command with DATABASE_URL pointing at one:

    python -m tests.support.servers postgresql|mariadb|mysql COMMAND...

MySQL's programs are looked for in the folder MYSQL_BIN, since a `mysqld` on PATH is often MariaDB's.
"""

import argparse
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from .waiting import wait_until


def find_program(name, *folders):
    path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"])
    if found := shutil.which(name, path=path):
        return found
    raise FileNotFoundError(f"This test needs the program {name}. Install it, or put its folder on PATH.")


def free_port():
    """One below the ports that the system hands to clients, so that it stays free while its server restarts."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(20_000, 32_000)))
            return probe.getsockname()[1]


class Server:
    """A context manager. Keyword arguments are the server's own settings."""

    url_template: str
    ready_text: str
    stop_signal = signal.SIGTERM
    crash_signal = signal.SIGKILL

    def __init__(self, **settings):
        self.settings = settings
        self.port = free_port()
        self.url = self.url_template.format(port=self.port)
        self.process = None

    def __enter__(self):
        # Not pytest's tmp_path, which another user cannot enter: these servers refuse to run as root.
        self.folder = Path(tempfile.mkdtemp(prefix="dirthara-server-"))
        self.log = self.folder / "log"
        self._account = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
        if self._account:
            os.chown(self.folder, 65534, 65534)
        try:
            self.install()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)

    def install(self):
        raise NotImplementedError

    def command(self):
        raise NotImplementedError

    def start(self):
        self._launch(self.command())
        wait_until(lambda: self.ready_text in self._output() or self.process.poll() is not None, 120, self.url)
        assert self.process.poll() is None, self._output()

    def stop(self):
        self._end(self.stop_signal)

    def crash(self):
        """End it with no checkpoint and no goodbye. What was committed has reached the operating system."""
        self._end(self.crash_signal)

    def _end(self, number):
        if self.process:
            self.process.send_signal(number)
            self.process.wait(120)

    def _run(self, *command):
        self._launch(command)
        assert self.process.wait(170) == 0, self._output()

    def _launch(self, command):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=os.environ | {"LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                **self._account,
            )

    def _output(self):
        return self.log.read_text(errors="replace")


class PostgreSQL(Server):
    url_template = "postgres://postgres@127.0.0.1:{port}/postgres"
    ready_text = "ready to accept connections"
    stop_signal = signal.SIGINT
    crash_signal = signal.SIGQUIT

    def _program(self, name):
        folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        if config := shutil.which("pg_config"):
            folders.insert(0, subprocess.check_output([config, "--bindir"], text=True).strip())
        return find_program(name, *folders)

    def install(self):
        self._run(self._program("initdb"), "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")

    def command(self):
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": "", "fsync": "off"}
        options = [f"--{name}={value}" for name, value in (settings | self.settings).items()]
        return [self._program("postgres"), "-D", "data", *options]


class MariaDB(Server):
    url_template = "mysql://root@127.0.0.1:{port}/test"
    ready_text = "ready for connections"
    defaults = {"character_set_server": "utf8mb4", "innodb_log_file_size": "32M"}

    def _program(self):
        return find_program("mariadbd")

    def _options(self):
        settings = {
            "datadir": self.folder / "data",
            "tmpdir": self.folder,
            "socket": self.folder / "socket",
            "bind_address": "127.0.0.1",
            "port": self.port,
            "innodb_flush_log_at_trx_commit": 2,
            "innodb_doublewrite": "OFF",
        }
        settings |= self.defaults | self.settings
        return ["--no-defaults", *(f"--{name.replace('_', '-')}={value}" for name, value in settings.items())]

    def install(self):
        self._run(find_program("mariadb-install-db"), *self._options(), "--auth-root-authentication-method=normal")

    def command(self):
        (self.folder / "init.sql").write_text("CREATE DATABASE IF NOT EXISTS test;\n")
        return [self._program(), *self._options(), f"--init-file={self.folder / 'init.sql'}"]


class MySQL(MariaDB):
    defaults = {"loose_mysqlx": "OFF", "performance_schema": "OFF", "secure_file_priv": "NULL", "sync_binlog": 0}

    def _program(self):
        program = find_program("mysqld", *filter(None, [os.environ.get("MYSQL_BIN")]))
        if "MariaDB" in subprocess.check_output([program, "--version"], text=True):
            raise FileNotFoundError(f"{program} is MariaDB. Set MYSQL_BIN to the folder of MySQL's mysqld.")
        return program

    def install(self):
        self._run(self._program(), *self._options(), "--initialize-insecure")


class PgBouncer(Server):
    """In transaction mode, in front of the PostgreSQL that a Django `settings_dict` names."""

    url_template = "postgres://127.0.0.1:{port}"
    ready_text = "process up"
    stop_signal = signal.SIGKILL

    def __init__(self, database, **settings):
        super().__init__(**settings)
        self.database = database

    def install(self):
        database = self.database
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            # Each transaction then lands on another session, which shows up whatever depends on one.
            "server_round_robin": 1,
        }
        target = [f"{key.lower()}={database[key]}" for key in ("HOST", "PORT", "USER", "PASSWORD") if database[key]]
        lines = ["[databases]", f"* = {' '.join(target)}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in (settings | self.settings).items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def command(self):
        return [find_program("pgbouncer"), "pgbouncer.ini"]


SERVERS = {"postgresql": PostgreSQL, "mariadb": MariaDB, "mysql": MySQL}


def kind_of(connection):
    """A key of SERVERS, or "sqlite"."""
    return "mariadb" if connection.vendor == "mysql" and connection.mysql_is_mariadb else connection.vendor


def main():
    parser = argparse.ArgumentParser(description="Run a command with DATABASE_URL pointing at a private server.")
    parser.add_argument("server", choices=SERVERS)
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with SERVERS[options.server]() as server:
            environment = os.environ | {"DATABASE_URL": server.url}
            return subprocess.call([options.program, *options.arguments], env=environment)
    except FileNotFoundError as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
