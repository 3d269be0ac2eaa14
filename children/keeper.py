"""A script that stands between the supervisor and the worker, so that the worker never outlives the server.

It passes requests on until its input ends, which happens however the server stops, and then kills the worker. The
worker could not watch for that itself: a compiler or a driver may hold the interpreter lock for ever.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

STOP_SECONDS = 10


def main(mark: str, *command: str) -> None:
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
    assert worker.stdin
    stopping = threading.Event()

    def report_exit() -> None:
        status = worker.wait()
        if not stopping.is_set():
            with contextlib.suppress(OSError):
                os.write(1, json.dumps({"exit": status}).encode() + b"\n")

    threading.Thread(target=report_exit, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        while request := os.read(0, 65536):
            with contextlib.suppress(OSError):
                worker.stdin.write(request)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        stopping.set()
        was_well = worker.poll() in (None, -signal.SIGTERM)
        worker.kill()
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            worker.wait(STOP_SECONDS)
            if was_well:  # the server was stopped: the op in flight is not to blame
                os.remove(mark)


if __name__ == "__main__":
    main(*sys.argv[1:])
