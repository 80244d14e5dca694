"""Loopback ports that stay free until their server listens, and while it is down."""

from __future__ import annotations

import socket
from collections import deque
from contextlib import ExitStack, suppress
from random import SystemRandom

from offsets.errors import OffsetsError

# Below the ports that Linux and macOS give to any socket that names none.
_PORTS = range(20_000, 32_768)
# Each takes a file handle, so the oldest are let go.
_MOST_CLAIMS = 100
_claims: deque[socket.socket] = deque()


def free_port() -> int:
    """A TCP port. Holding its UDP twin keeps other callers, in any process, from choosing it too."""
    for port in SystemRandom().sample(_PORTS, 200):
        with suppress(OSError), ExitStack() as unless_free, socket.socket() as probe:
            claim = unless_free.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            claim.bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            unless_free.pop_all()
            _claims.append(claim)
            if len(_claims) > _MOST_CLAIMS:
                _claims.popleft().close()
            return port
    raise OffsetsError(f"Found no free port from {_PORTS[0]} to {_PORTS[-1]}. Stop the servers that use them.")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
