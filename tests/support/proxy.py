"""A loopback proxy that can be slow, or go silent, as a failed load balancer or a dropped route does."""

import socket
import threading
import time
from contextlib import suppress


class Proxy:
    """A context manager. Connections that met the silence never carry another byte, nor a goodbye."""

    def __init__(self, host, port, bytes_per_second=None):
        self.bytes_per_second = bytes_per_second
        self.target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = [self._listener]
        self._silence = threading.Event()
        self._last_words = None
        # Connections that were opened during a silence.
        self.ignored = 0

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    @property
    def is_silent(self):
        return self._silence.is_set()

    def go_silent(self, after=None):
        """Now, or once these bytes have been passed on."""
        self._last_words = after
        if after is None:
            self._silence.set()

    def come_back(self):
        """For new connections."""
        self._last_words, self._silence = None, threading.Event()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._sockets.append(client)
                if self.is_silent:
                    self.ignored += 1
                    continue
                self._sockets.append(server := socket.create_connection(self.target))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._pass_on, args=(*ends, self._silence), daemon=True).start()

    def _pass_on(self, source, sink, silence):
        with suppress(OSError):
            while data := source.recv(65_536):
                if silence.is_set():
                    continue
                if self._last_words and self._last_words in data:
                    silence.set()
                if self.bytes_per_second:
                    time.sleep(len(data) / self.bytes_per_second)
                sink.sendall(data)
        if not silence.is_set():
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
