"""A TCP proxy between two loopback ports that can freeze, cut, or drop one reply."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from contextlib import suppress


class Proxy:
    """Use as a context manager, and connect to `port`."""

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self.replies_dropped = 0
        # Whether the last freeze has held anything up.
        self.holding = False
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets: set[socket.socket] = set()
        self._script: tuple[bytes, ...] = ()
        self._last_words = b""

    def __enter__(self) -> Proxy:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._close(self._listener)
        self.cut()
        self.thaw()

    def freeze(self) -> None:
        self.holding = False
        self._flowing.clear()

    def thaw(self) -> None:
        self._flowing.set()

    def cut(self) -> int:
        """Close every open connection, and tell how many there were. New ones still work."""
        self._close(*(sockets := list(self._sockets)))
        return len(sockets) // 2

    def drop_reply_to(self, *requests: bytes, last_words: bytes = b"") -> None:
        """Once a client has sent these in turn, cut it off instead of passing on the reply to the last."""
        self._script, self._last_words = requests, last_words

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        sent = 0

        def note_request(data: bytes) -> bool:
            nonlocal sent
            if sent < len(self._script) and self._script[sent] in data:
                sent += 1
            return True

        def allow_reply(_: bytes) -> bool:
            if not self._script or sent < len(self._script):
                return True
            self._script, self.replies_dropped = (), self.replies_dropped + 1
            client.sendall(self._last_words)
            return False

        def pump(source: socket.socket, sink: socket.socket, allow: Callable[[bytes], bool]) -> None:
            with suppress(OSError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while (data := source.recv(1 << 16)) and self._pass() and allow(data):
                    sink.sendall(data)
            self._flowing.wait()
            self._close(source, sink)

        try:
            server = socket.create_connection(("127.0.0.1", self.target_port))
        except OSError:
            return self._close(client)
        self._sockets |= {client, server}
        threading.Thread(target=pump, args=(server, client, allow_reply), daemon=True).start()
        return pump(client, server, note_request)

    def _pass(self) -> bool:
        if not self._flowing.is_set():
            self.holding = True
        return self._flowing.wait()

    def _close(self, *sockets: socket.socket) -> None:
        for each in sockets:
            self._sockets.discard(each)
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
