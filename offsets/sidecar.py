"""A second process that decodes values, since one interpreter cannot read and decode at the same time.

It holds no state and touches neither Kafka nor the store, so losing it costs only speed. It ends with its socket.
"""

from __future__ import annotations

import logging
import pickle
import signal
import socket
import struct
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import pyarrow as pa

log = logging.getLogger("offsets")

Columns = dict[str, pa.Array]
Decode = Callable[[list[Any]], Columns]

# multiprocessing would run the user's script again, and `-m` would not find a package that spark-submit shipped.
_LAUNCH = "import sys; sys.path[:] = sys.argv[1:]; from offsets.sidecar import serve; serve()"
# Enough that it never waits for work. Past this the caller decodes too, and so the two share the load.
_MOST_REQUESTS = 16
# The system may grant less.
_SOCKET_BYTES = 3 << 20
_STALL_SECONDS = 10
# The function seldom changes.
_pickled, _unpickled = lru_cache(1)(pickle.dumps), lru_cache(1)(pickle.loads)


class Sidecar:
    """Answers come in the order of the offers. It has no threads: passing the interpreter's lock ate all the gain."""

    def __init__(self, decode: Decode) -> None:
        self._resources = ExitStack()
        self._is_up = self._is_lost = False
        # The size of each request that has no answer yet.
        self._unanswered: deque[int] = deque()
        with self._or_lost():
            self._launch()
            # This makes it import all it needs, while the caller goes on alone.
            self._send(decode, [])

    def offer(self, decode: Decode, values: list[Any]) -> bool:
        """False if the process is not up yet, busy or lost. `decode` must pickle."""
        if not self._is_up and self.has_answer():
            self.answer()
            self._is_up = True
        if self._is_up and not self._is_lost and len(self._unanswered) < _MOST_REQUESTS:
            with self._or_lost():
                return self._send(decode, values)
        return False

    def has_answer(self) -> bool:
        return self._is_lost or self._connection.poll()

    def answer(self) -> Columns:
        """Waits for the oldest. No columns if the process is lost."""
        if not self._is_lost:
            with self._or_lost():
                self._unanswered.popleft()
                columns = pa.ipc.open_stream(self._connection.recv_bytes()).read_next_batch()
                return dict(zip(columns.schema.names, columns.columns, strict=True))
        return {}

    def close(self) -> None:
        self._resources.close()

    def _launch(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in ours, theirs:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            for timeout in socket.SO_SNDTIMEO, socket.SO_RCVTIMEO:
                ours.setsockopt(socket.SOL_SOCKET, timeout, struct.pack("ll", _STALL_SECONDS, 0))
            # Linux reports twice the size, for its own overhead.
            self._room = ours.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 2
            self._connection = self._resources.enter_context(Connection(ours.detach()))
            command, quiet = [sys.executable, "-c", _LAUNCH, *map(str, sys.path)], subprocess.DEVNULL
            process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet)
            self._resources.enter_context(process)
            self._resources.callback(process.kill)

    def _send(self, decode: Decode, values: list[Any]) -> bool:
        request = msgspec.msgpack.encode((_pickled(decode), values))
        # While it is stuck sending the oldest answer it reads nothing, so all later requests must fit the socket.
        if self._unanswered and sum(self._unanswered) - self._unanswered[0] + len(request) > self._room:
            return False
        self._connection.send_bytes(request)
        self._unanswered.append(len(request))
        return True

    @contextmanager
    def _or_lost(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            log.warning("The decoding process died or hung (%r). The job goes on without it, more slowly.", error)
            self._is_lost = True
            self.close()


class _NoPandas:
    """pyarrow imports pandas if it can, which would nearly double this process's start."""

    @staticmethod
    def find_spec(name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def serve() -> None:
    # A terminal or a service manager signals every process of the job, which then finishes its batch.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    sys.meta_path.insert(0, _NoPandas)
    connection = Connection(0)
    while True:
        decode, values = msgspec.msgpack.decode(connection.recv_bytes())
        columns, reply = pa.record_batch(_unpickled(decode)(values)), pa.BufferOutputStream()
        with pa.ipc.new_stream(reply, columns.schema) as stream:
            stream.write_batch(columns)
        connection.send_bytes(reply.getvalue())
