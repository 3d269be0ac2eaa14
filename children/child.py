"""The supervisor's end of the child process: one request, one reply, each a line of JSON."""

import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..kernels.gpu import INTERPRETED
from .keeper import STOP_SECONDS

POLL_SECONDS = 0.1
COMPILER_ERROR = re.compile(r"\berror:.{0,200}")  # Triton 3.8 and 3.9 can print one and still return a binary
HERE = Path(__file__).resolve().parent

# Python's own way to start a child needs `fork` or imports the main script again, and embedded Python ignores
# PYTHONPATH. So the worker is handed our search path, and loads the pack from its file.
_BOOT = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib, json, runpy
root, worker, sys.path[:] = json.loads(sys.stdin.buffer.readline())
importlib.import_module(worker, runpy.run_path(root)["load_package"]().__name__).serve()
"""


class Lost(Exception):
    """The child died or hangs."""

    def __init__(self, what: str, status: int | None = None) -> None:
        super().__init__(what)
        self.status = status


class Child:
    def __init__(self, mark: Path | None, worker: str = ".selftest.worker") -> None:
        """`mark` is the file that names the op in flight. `worker` is the module whose `serve` answers."""
        self.mark = mark
        self.output = ""  # what it printed during the last request
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        python = [sys.executable, *["-s"] * sys.flags.no_user_site]
        self._keeper = subprocess.Popen(
            [*python, str(HERE / "keeper.py"), str(mark or ""), *python, "-c", _BOOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"TRITON_INTERPRET": str(int(INTERPRETED))},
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
        start = self._log.seek(0, os.SEEK_END)
        self._send(request)
        for _ in range(round(seconds / POLL_SECONDS)):  # counted, not clocked: a laptop's sleep is no hang
            tick()
            with suppress(queue.Empty):
                reply = self._replies.get(timeout=POLL_SECONDS)
                break
        else:
            raise Lost(f"gave no answer in {seconds:g} s")
        self._log.seek(start)
        self.output = self._log.read().decode(errors="replace")
        if "exit" in reply:
            raise Lost(f"ended the process ({_cause(reply['exit'], self.output)})", reply["exit"])
        return reply

    def stop(self) -> None:
        assert self._keeper.stdin
        with suppress(OSError):
            self._keeper.stdin.close()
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
                with suppress(ValueError):  # a library may print while the worker is still starting
                    if isinstance(reply := json.loads(line), dict):
                        self._replies.put(reply)
        self._replies.put({"exit": -signal.SIGTERM})  # only someone else's doing ends the keeper


def _cause(status: int, output: str) -> str:
    names = {-member.value: member.name for member in signal.Signals}
    how = names.get(status, f"status {status:#x}" if status > 255 else f"status {status}")
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    telling = [line for line in lines if any(word in line.lower() for word in ("error", "fault", "assert"))]
    return f"{how}: {(telling or lines)[-1][:200]}" if lines else how
