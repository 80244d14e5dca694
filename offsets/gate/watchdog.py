"""A script: reads its parent's signal numbers, echoes the first stop, and kills the parent at the deadline.

It is a process because no thread can run while C code holds the interpreter's lock.
"""

import os
import select
import signal
import sys
import time


def main(seconds: float) -> None:
    parent, deadline = os.getppid(), None
    # A service manager may signal every process of the job.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while os.getppid() == parent:
        if deadline and time.monotonic() > deadline:
            return os.kill(parent, signal.SIGKILL)
        if select.select([0], [], [], 1)[0]:
            if not (number := os.read(0, 1)):
                break
            if number[0] in (signal.SIGTERM, signal.SIGINT) and not deadline:
                deadline = time.monotonic() + seconds
                os.write(1, number)
    return None


if __name__ == "__main__":
    main(float(sys.argv[1]))
