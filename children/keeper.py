"""A script that stands between the server and a worker, so that the worker never outlives the server.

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
# Statuses that another process gives: SIGHUP, SIGINT, SIGKILL, SIGTERM, and on Windows Ctrl+C and a log-off.
KILLED = (-1, -2, -9, -15, 0xC000013A, 0x40010004)


def stall_mark(mark: str) -> str:
    """The name of the second mark, which a launch gets once it has been running for a while."""
    stem, suffix = os.path.splitext(mark)
    return f"{stem}.stalled{suffix}"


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
    requests_to_end = [each for each in signal.Signals if each.name in ("SIGHUP", "SIGINT", "SIGTERM")]
    for each in requests_to_end:
        signal.signal(each, lambda *_: sys.exit())
    try:
        while request := os.read(0, 65536):
            with contextlib.suppress(OSError):
                worker.stdin.write(request)
    finally:
        for each in requests_to_end:
            signal.signal(each, signal.SIG_IGN)
        stopping.set()
        was_well = worker.poll() in (None, *KILLED)
        worker.kill()
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            worker.wait(STOP_SECONDS)
            if was_well and mark:  # the server was stopped: the op in flight is not to blame
                for path in (mark, stall_mark(mark)):
                    with contextlib.suppress(OSError):
                        os.remove(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
