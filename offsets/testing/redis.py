"""Redis on loopback."""

from __future__ import annotations

from pathlib import Path

from offsets.testing.ports import free_port
from offsets.testing.postgres import find_program
from offsets.testing.processes import Child


class LocalRedis(Child):
    def __init__(self, folder: Path) -> None:
        self.port = free_port()
        self.url = f"redis://:hush@127.0.0.1:{self.port}/0"
        options = "--bind", "127.0.0.1", "--port", self.port, "--save", "", "--requirepass", "hush"
        super().__init__([find_program("redis-server"), *options], folder / "redis.log", cwd=folder)
        self.wait_for_output("Ready to accept")
