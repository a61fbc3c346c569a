"""Private brokers and HTTP servers on loopback, for tests that stop, fill or script one."""

import ctypes
import os
import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ..support.servers import Server, find_program, free_port


class Redis(Server):
    url_template = "redis://127.0.0.1:{port}/0"
    ready_text = "eady to accept connections"

    def install(self):
        pass

    def command(self):
        settings = {"bind": "127.0.0.1", "port": self.port, "appendonly": "yes", "appendfsync": "always", "save": ""}
        pairs = [(f"--{name.replace('_', '-')}", value) for name, value in (settings | self.settings).items()]
        return [find_program("redis-server"), *(word for pair in pairs for word in pair)]


class RabbitMQ(Server):
    url_template = "amqp://guest:guest@127.0.0.1:{port}/%2F"
    ready_text = "Server startup complete"
    # Where its programs and Erlang's are, if not on PATH.
    folders = ("/usr/lib/rabbitmq/bin",)
    epmd = None

    def install(self):
        settings = {"listeners.tcp.1": f"127.0.0.1:{self.port}", "log.console": "true", "log.file": "false"}
        lines = [f"{name} = {value}\n" for name, value in (settings | self.settings).items()]
        (self.folder / "rabbitmq.conf").write_text("".join(lines))
        (self.folder / "plugins").write_text("[].")
        self.environment = {
            "HOME": self.folder,
            "PATH": os.pathsep.join([*self.folders, os.environ["PATH"]]),
            "ERL_EPMD_PORT": free_port(),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CONF_ENV_FILE": self.folder / "none",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "logs",
            # With this the start script becomes the server, so that a signal reaches it.
            "RABBITMQ_ALLOW_INPUT": "1",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-noinput +S 1 -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_CTL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
        }
        # Erlang would start its name server as a daemon, which would outlive the test.
        port = str(self.environment["ERL_EPMD_PORT"])
        self.epmd = subprocess.Popen([find_program("epmd", *self.folders), "-address", "127.0.0.1", "-port", port])

    def _program(self, name):
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        return ["env", *variables, find_program(name, *self.folders)]

    def command(self):
        return self._program("rabbitmq-server")

    def control(self, *arguments):
        command = [*self._program("rabbitmqctl"), *arguments]
        subprocess.run(command, check=True, cwd=self.folder, timeout=90, **self._account)

    def __exit__(self, *details):
        super().__exit__(*details)
        if self.epmd:
            self.epmd.kill()
            self.epmd.wait()


class RabbitMQ4(RabbitMQ):
    """From conda-forge, since Debian has version 3."""

    def install(self):
        if not (prefix := os.environ.get("RABBITMQ4_PREFIX")):
            raise FileNotFoundError("This test needs RabbitMQ 4. Set RABBITMQ4_PREFIX to its conda environment.")
        self.folders = (f"{prefix}/lib/rabbitmq/sbin", f"{prefix}/bin")
        super().install()

    def start(self):
        super().start()
        assert "Starting RabbitMQ 4." in self._output(), self._output()


class KafkaMock:
    """librdkafka's mock cluster: one broker that speaks Kafka's protocol, in this process."""

    def __enter__(self):
        from confluent_kafka import cimpl

        # The Python client has no way to steer the mock, so this calls the library that it is linked with.
        self._library = ctypes.CDLL(cimpl.__file__)
        self._client = self._new_producer(b"")
        self._cluster = self._call("mock_cluster_new", self._client, 1)
        self.address = ctypes.string_at(self._call("mock_cluster_bootstraps", self._cluster)).decode()
        self._call("mock_group_initial_rebalance_delay_ms", self._cluster, 0)
        return self

    def __exit__(self, *_):
        self._call("mock_cluster_destroy", self._cluster)
        self._call("destroy", self._client)

    def _call(self, name, *arguments):
        function = getattr(self._library, f"rd_kafka_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def _new_producer(self, address):
        config, no_error_text = self._call("conf_new"), (None, ctypes.c_size_t(0))
        self._call("conf_set", config, b"log_level", b"0", *no_error_text)
        self._call("conf_set", config, b"bootstrap.servers", address, *no_error_text)
        return self._call("new", 0, config, *no_error_text)

    def put_with_header_name(self, topic, body, name):
        """The Python client can only write names that are text. Each number is a tag of rd_kafka_vtype_t."""
        producer, size = self._new_producer(self.address.encode()), ctypes.c_size_t
        self._call("producev", producer, 1, topic.encode(), 4, body, size(len(body)), 9, name, b"v", size(1), 0)
        self._call("flush", producer, 30_000)
        self._call("destroy", producer)

    def create_topic(self, name, partitions):
        self._call("mock_topic_create", self._cluster, name.encode(), partitions, 1)

    def crash(self):
        """Drop every connection and refuse new ones. The log stays, as on a disk."""
        self._call("mock_broker_set_down", self._cluster, 1)

    def start(self):
        self._call("mock_broker_set_up", self._cluster, 1)

    def refuse_next_writes(self, *codes):
        produce_request = 0
        errors = (ctypes.c_int * len(codes))(*codes)
        count = ctypes.c_size_t(len(codes))
        self._call("mock_push_request_errors_array", self._cluster, produce_request, count, errors)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = {"method": self.command, "path": self.path, "body": self.body, "peer": self.client_address}
        self.server.requests.append(request | {"headers": {k.lower(): v for k, v in self.headers.items()}})
        with suppress(OSError):
            self.server.respond(self)

    do_GET = do_POST

    def answer(self, status, headers=None, body=b""):
        if 200 <= status < 300:
            self.server.accepted.append(self.body)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Endpoint(ThreadingHTTPServer):
    """A webhook's receiver. Replace `respond` to script it."""

    def __init__(self, tls=None, host="127.0.0.1"):
        if ":" in host:
            self.address_family = socket.AF_INET6
        super().__init__((host, 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.server_port}"
        self.requests, self.accepted = [], []
        self.respond = lambda request: request.answer(204)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


REDIS_URL = os.environ.get("REDIS_URL") or "redis://127.0.0.1:6379/0"
RABBITMQ_URL = os.environ.get("RABBITMQ_URL") or "amqp://guest:guest@127.0.0.1:5672/%2F"
