"""Several children of one kind, for jobs that run side by side."""

import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

from .child import POLL_SECONDS, Child, Killed, Lost
from .serving import Reply

Job = TypeVar("Job")
Result = TypeVar("Result")
Ask = Callable[[dict[str, Any]], tuple[Reply, str]]  # gives the reply, and what the child printed meanwhile


class Pool:
    def __init__(self, worker: str, seconds: float) -> None:
        """`seconds` is the limit for one request."""
        self._worker, self._seconds = worker, seconds
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()

    def __len__(self) -> int:
        """The children that are waiting for work."""
        return self._idle.qsize()

    def start(self, count: int) -> None:
        """Returns at once, while they import their libraries."""
        with suppress(OSError):  # whoever needs one will meet this again
            for _ in range(count - len(self)):
                self._idle.put(Child(self._worker))

    def map(
        self, do: Callable[[Ask, Job], Result], jobs: Sequence[Job], count: int, tick: Callable[[], None] = lambda: None
    ) -> Generator[Result, None, None]:
        """The results of `do(ask, job)`, in order. `ask` raises `Lost`, and `tick` may raise to end them all."""
        stopping = threading.Event()

        def go_on() -> None:
            if stopping.is_set():
                raise Killed("was stopped")

        def ask(request: dict[str, Any]) -> tuple[Reply, str]:
            child = self._child()
            try:
                answer = child.ask(request, self._seconds, go_on), child.output
            except Lost:
                child.stop()
                raise
            self._idle.put(child)
            return answer

        threads = ThreadPoolExecutor(count)
        try:
            for future in [threads.submit(do, ask, job) for job in jobs]:
                while wait([future], POLL_SECONDS).not_done:
                    tick()
                yield future.result()
        finally:
            stopping.set()
            threads.shutdown(cancel_futures=True)

    def close(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._idle.get_nowait().stop()

    def _child(self) -> Child:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            pass
        try:
            return Child(self._worker)
        except OSError as error:
            raise Killed(f"did not start ({error})") from None
