"""Stop when a file appears or disappears."""

from __future__ import annotations

import os
import socket

from offsets.filesystems import locate
from offsets.gate.sources import Launch, StopSource
from offsets.redaction import without_credentials


class MarkerAppears(StopSource):
    """Stops once `url` exists, then removes it."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self._url = os.fspath(url)
        self.name = f"marker {without_credentials(self._url)} appearing"

    def open(self, launch: Launch) -> None:
        self._marker = locate(self._url, launch.spark)

    def requested(self) -> bool:
        return self._marker.exists()

    def use_up(self) -> None:
        # A folder given by mistake must not be emptied.
        if self._marker.is_folder() and self._marker.names():
            raise IsADirectoryError("it is a folder with files in it")
        self._marker.remove()


class MarkerDisappears(StopSource):
    """Creates `url` at launch, and stops once it is gone."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self._url = os.fspath(url)
        self.name = f"marker {without_credentials(self._url)} disappearing"

    def open(self, launch: Launch) -> None:
        self._marker = locate(self._url, launch.spark)
        # If the run that made it crashed, its absence is a request that nobody has answered.
        last = launch.previous_run
        self._made = bool(
            last
            and not last.clean
            and self.name in last.driver.get("watching", ())
            and (not self._marker.is_local or last.driver["host"] == socket.gethostname())
        )

    def requested(self) -> bool:
        if self._marker.exists():
            self._made = True
        elif not self._made:
            self._marker.touch()
            self._made = True
        else:
            return True
        return False
