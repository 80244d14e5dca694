"""Small servers that are safe by default: loopback unless there is a token, and deaf to other web pages."""

from __future__ import annotations

import hmac
import ipaddress
import json
import socket
import socketserver
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from offsets.errors import ConfigError

_MOST_CONNECTIONS = 64


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Address:
    """Where to listen, and the token that callers must show."""

    def __init__(self, port: int, host: str, token: str | None) -> None:
        if type(port) is not int or not 0 <= port < 65536:
            raise ConfigError(f"A port is a number below 65536, not {port!r}.")
        if not is_loopback(host) and not token:
            raise ConfigError(f"Listening on {host!r} lets other machines in. Give a token too, or keep to 127.0.0.1.")
        self.port, self.host, self._token = port, host, token

    def admits(self, token: str) -> bool:
        return not self._token or hmac.compare_digest(token.encode(), self._token.encode())

    @property
    def has_token(self) -> bool:
        return bool(self._token)


class Server(socketserver.ThreadingTCPServer):
    """Serves on threads of its own from creation until `stop`."""

    allow_reuse_address = daemon_threads = True
    block_on_close = False

    def __init__(self, address: Address, handler: Callable[..., socketserver.BaseRequestHandler]) -> None:
        self.address = address
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._places = threading.BoundedSemaphore(_MOST_CONNECTIONS)
        try:
            super().__init__((address.host, address.port), handler)
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {address.host}:{address.port}: {error.strerror}. "
                "Choose another port, or stop what is using it."
            ) from None
        self.port: int = self.socket.getsockname()[1]
        threading.Thread(target=self.serve_forever, args=(0.25,), name="offsets-server", daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        request.settimeout(10)
        return self._places.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._places.release()

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except (TimeoutError, ConnectionError):
            return

    def stop(self) -> None:
        self.shutdown()
        self.server_close()


class HttpHandler(BaseHTTPRequestHandler):
    """Subclasses implement `answer`, which is called only for requests that pass the checks."""

    server: Server

    def answer(self, method: str, path: str) -> None:
        raise NotImplementedError

    def is_public(self, path: str) -> bool:
        """Whether a GET of `path` needs no token."""
        return False

    def do_GET(self) -> None:
        address, host, origin = self.server.address, self.headers.get("Host", ""), self.headers.get("Origin")
        path = self.path.partition("?")[0]
        # A page that has rebound its own name to this machine still sends that name.
        rebound = not address.has_token and not is_loopback(host.rpartition(":")[0].strip("[]") or host)
        cross_site = self.command != "GET" and origin is not None and urlsplit(origin).netloc != host
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if rebound or cross_site:
            self.send_json(403, {"error": "Requests from other web sites are refused. Use 127.0.0.1."})
        elif address.admits(token) or (self.command == "GET" and self.is_public(path)):
            self.answer(self.command, path)
        else:
            self.send_json(401, {"error": "Send the token, as the header 'Authorization: Bearer TOKEN'."})

    do_POST = do_GET

    def send(self, status: int, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'")
        self.end_headers()
        self.wfile.write(body)

    def send_json(self, status: int, data: object) -> None:
        self.send(status, "application/json", json.dumps(data, default=lambda moment: moment.isoformat()).encode())

    def log_message(self, *_: object) -> None:
        pass
