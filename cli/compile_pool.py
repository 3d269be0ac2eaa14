"""Children that compile, and the rules that a binary must meet. LLVM ends its process on some errors."""

import queue
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event
from typing import Any

from ..children.child import COMPILER_ERROR, Child, Lost
from ..display import progress
from ..kernels.tuning import tuning_for

MOST_LDS = 65536
SECONDS_A_BINARY = 600

Row = dict[str, Any]


def _faults(arch: str, reply: Row, output: str) -> Iterator[str]:
    if printed := re.search(COMPILER_ERROR.pattern, output, re.IGNORECASE):
        yield printed[0].strip()
    if "raised" in reply:
        yield reply["raised"]
        return
    if reply["lds"] > MOST_LDS:
        yield f"{reply['lds']} bytes of LDS"
    if reply["spills_in_loop"]:
        yield "spills inside a loop"
    if reply["dot"] and not reply["matrix"] and tuning_for(arch).matrix_units:
        yield "a product without matrix instructions"


class _Compilers:
    def __init__(self, worker: str, cache: str) -> None:
        self._worker, self._cache = worker, cache
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self._stopping = Event()
        self.unsupported: set[str] = set()

    def compile(self, job: Row) -> Row:
        if job["arch"] in self.unsupported:
            return {}
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = Child(None, self._worker)
        try:
            reply = child.ask(job | {"cache": self._cache}, SECONDS_A_BINARY, self._tick)
        except Lost as lost:
            child.stop()
            return {"faults": [f"the compiler {lost}"]}
        output = child.output
        self._idle.put(child)
        # Triton 3.9 dropped these. The server gets an exception there, and runs eager.
        if "raised" in reply and job["arch"].startswith("gfx10") and "unsupported target" in output:
            self.unsupported.add(job["arch"])
        return reply | {"faults": list(_faults(job["arch"], reply, output))}

    def _tick(self) -> None:
        if self._stopping.is_set():
            raise Lost("was stopped")

    def stop(self, pool: ThreadPoolExecutor) -> None:
        self._stopping.set()
        pool.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().stop()


def compile_all(worker: str, jobs: Sequence[Row], count: int) -> tuple[list[Row], set[str]]:
    """Each job's reply from the module `worker`, with its faults, and the targets that this Triton does not know."""
    with ExitStack() as stack:
        # An empty cache: a binary from the disk would not print its errors again.
        compilers = _Compilers(worker, stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        pool = ThreadPoolExecutor(count)
        stack.callback(compilers.stop, pool)
        results = list(progress("Compiling", pool.map(compilers.compile, jobs), len(jobs)))
    return results, compilers.unsupported
