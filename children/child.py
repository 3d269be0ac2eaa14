"""The parent's end of a child process: one request, one reply, each a line of JSON."""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..kernels.gpu import INTERPRETED
from .keeper import KILLED, STOP_SECONDS

POLL_SECONDS = 0.1
HERE = Path(__file__).resolve().parent

# Python's own way to start a child needs `fork` or imports the main script again, and embedded Python ignores
# PYTHONPATH. So the worker is handed our search path, and loads the pack from its file.
# Importing torch takes a quarter less time without the garbage collector, which `serving.serve` turns on again.
_BOOT = """
import gc, sys
gc.disable()
sys.path[:] = filter(None, sys.path)
import importlib, json, runpy
root, worker, sys.path[:] = json.loads(sys.stdin.buffer.readline())
importlib.import_module(worker, runpy.run_path(root)["load_package"]().__name__).serve()
"""


class Lost(Exception):
    """The child gave no answer."""


class Killed(Lost):
    """Someone ended it or held it up: a user, or the system when memory ran out."""


class Hung(Lost):
    pass


class Crashed(Lost):
    def __init__(self, status: int, output: str) -> None:
        super().__init__(f"ended the process ({_cause(status, output)})")


class Child:
    def __init__(self, worker: str, mark: Path | None = None, env: Mapping[str, str | None] | None = None) -> None:
        """`worker` is the module whose `serve` answers. `mark` is a file to remove if the parent is stopped.

        `env` changes the environment, where None removes a variable.
        """
        variables = {**os.environ, "TRITON_INTERPRET": str(int(INTERPRETED)), **(env or {})}
        self.output = ""  # what it printed during the last request
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._workers: list[psutil.Process] = []
        self._replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        python = [sys.executable, *["-s"] * sys.flags.no_user_site]
        self._keeper = subprocess.Popen(
            [*python, str(HERE / "keeper.py"), str(mark or ""), *python, "-c", _BOOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={name: value for name, value in variables.items() if value is not None},
            # Ctrl+C and a closed window must reach only the server, or they would pass for a kernel's fault.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        threading.Thread(target=self._listen, name="amd-kernels-replies", daemon=True).start()
        self._send([str(HERE.parent / "__init__.py"), worker, [os.path.abspath(entry) for entry in sys.path]])

    @property
    def gone(self) -> bool:
        """Between requests, all that it can have said is that it ended."""
        return not self._replies.empty()

    def ask(self, request: dict[str, Any], seconds: float, tick: Callable[[], None]) -> dict[str, Any]:
        """Calls `tick` while it waits. If that raises, or this does, the child is of no more use."""
        start, held_up = self._log.seek(0, os.SEEK_END), False
        self._send(request)
        reply = None
        for poll in range(1, round(seconds / POLL_SECONDS) + 1):  # counted, not clocked: a laptop's sleep is no hang
            tick()
            with suppress(queue.Empty):
                reply = self._replies.get(timeout=POLL_SECONDS)
                break
            held_up = held_up or (poll % 5 == 0 and self.is_suspended())
        self._log.seek(start)
        self.output = self._log.read().decode(errors="replace")
        if reply is None:
            raise Killed("was suspended") if held_up else Hung(f"gave no answer in {seconds:g} s")
        if "exit" in reply:
            # On Windows a kill gives status 1, and so does LLVM, which says why.
            if reply["exit"] in KILLED or (reply["exit"] in (1, 15) and "error" not in self.output.lower()):
                raise Killed("was killed")
            raise Crashed(reply["exit"], self.output)
        return reply

    def is_suspended(self) -> bool:
        with suppress(psutil.Error):
            keeper = psutil.Process(self._keeper.pid)
            return any(each.status() == psutil.STATUS_STOPPED for each in (keeper, *keeper.children(recursive=True)))
        return False

    def stop(self) -> None:
        """Returns once its processes have ended, and so have given their memory back."""
        assert self._keeper.stdin
        # Not left to the keeper, which may be suspended, or be the only one of them that was killed.
        for worker in self._workers:
            with suppress(psutil.Error):
                worker.kill()
        with suppress(OSError):
            self._keeper.stdin.close()
        with suppress(psutil.Error):
            if self._keeper.poll() is None:
                psutil.Process(self._keeper.pid).resume()
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(STOP_SECONDS + 1)
        self._log.close()

    def _send(self, message: object) -> None:
        assert self._keeper.stdin
        with suppress(OSError):  # the reply will say that it is gone
            self._keeper.stdin.write(json.dumps(message).encode() + b"\n")
            self._keeper.stdin.flush()

    def _listen(self) -> None:
        assert self._keeper.stdout
        with self._keeper.stdout as lines:
            for line in lines:
                with suppress(ValueError, psutil.Error):  # a library may print while the worker is still starting
                    if isinstance(reply := json.loads(line), dict) and "pid" in reply:
                        self._workers.append(psutil.Process(reply["pid"]))
                    elif isinstance(reply, dict):
                        self._replies.put(reply)
        self._replies.put({"exit": -signal.SIGTERM})  # only someone else's doing ends the keeper


def _cause(status: int, output: str) -> str:
    names = {-member.value: member.name for member in signal.Signals}
    how = names.get(status, f"status {status:#x}" if status > 255 else f"status {status}")
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    telling = [line for line in lines if any(word in line.lower() for word in ("error", "fault", "assert"))]
    return f"{how}: {(telling or lines)[-1][:200]}" if lines else how
