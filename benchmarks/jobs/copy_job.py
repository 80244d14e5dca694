"""What Postgres takes on one connection: binary COPY of rows that were encoded beforehand."""

from __future__ import annotations

import json
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import psycopg


def main(job: dict[str, Any]) -> None:
    with (
        psycopg.connect(job["url"]) as connection,
        connection.cursor().copy(f"COPY {job['tables'][0]} FROM STDIN (FORMAT binary)") as copy,
        open(job["options"]["file"], "rb") as rows,
    ):
        shutil.copyfileobj(rows, copy)
    # Stay, as a stream does, so that the CPU time can be read.
    signal.pause()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[-1]).read_text()))
