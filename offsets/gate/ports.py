"""Stop when told to over the network."""

from __future__ import annotations

import socketserver
from abc import abstractmethod
from collections.abc import Callable

from offsets.gate.sources import Launch, StopSource
from offsets.serving import Address, HttpHandler, Server


class _Port(StopSource):
    def __init__(self, port: int, *, host: str = "127.0.0.1", token: str | None = None) -> None:
        """Any `host` but loopback needs a `token`."""
        self._address = Address(port, host, token)
        self.name = f"{type(self).__name__} on port {port}"

    @abstractmethod
    def _handler(self, launch: Launch, stop: Callable[[], None]) -> type[socketserver.BaseRequestHandler]: ...

    def open(self, launch: Launch) -> None:
        self._server = Server(self._address, self._handler(launch, lambda: launch.gate.close(self.name, lasting=True)))

    def requested(self) -> bool:
        # The server closes the gate itself, before it replies.
        return False

    def close(self) -> None:
        self._server.stop()


class KillSocket(_Port):
    """`echo kill | nc HOST PORT`, or with a token `echo kill TOKEN | nc HOST PORT`."""

    def _handler(self, launch: Launch, stop: Callable[[], None]) -> type[socketserver.BaseRequestHandler]:
        address = self._address

        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                # Only the first line counts, so no HTTP request from a browser can pass for one.
                word, _, token = self.rfile.readline(1024).decode(errors="replace").strip().partition(" ")
                if word.lower() == "kill" and address.admits(token) and (address.has_token or not token):
                    stop()
                    self.wfile.write(b"stopping\n")
                else:
                    self.wfile.write(b"refused: send 'kill', then the token if one is set\n")

        return Handler


class HttpEndpoint(_Port):
    """`POST /stop` stops the job. `GET /health` tells its state, and needs no token."""

    def _handler(self, launch: Launch, stop: Callable[[], None]) -> type[socketserver.BaseRequestHandler]:
        class Handler(HttpHandler):
            def is_public(self, path: str) -> bool:
                return path == "/health"

            def answer(self, method: str, path: str) -> None:
                if (method, path) not in (("POST", "/stop"), ("GET", "/health")):
                    return self.send_json(404, {"error": "Use POST /stop or GET /health."})
                if method == "POST":
                    stop()
                state = "stopping" if launch.gate.reason else "paused" if launch.gate.paused else "running"
                return self.send_json(202 if method == "POST" else 200, {"job": launch.job, "state": state})

        return Handler
