"""The job for clusters. It is steered through files in a folder, which all its processes share."""

import json
import os
import sys
from pathlib import Path

import offsets
from offsets.testing.processes import wait_until


def main(arguments, folder):
    def handler(batch):
        batch.append(batch.json("id long"), "sink")
        (folder / "inside").write_text(str(os.getpid()))
        wait_until(lambda: not (folder / "hold").exists(), "the test", 600)

    offsets.DirectStream(**arguments).run(handler)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1], "job.json").read_text()), Path(sys.argv[1]))
