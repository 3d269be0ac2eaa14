"""Testing while the host is idle, on a thread that gives way as soon as it is not."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ..children import compilers
from ..kernels.gpu import Gpu
from . import peers, room
from .again import Again
from .host import Host
from .schedule import SCHEDULES, Schedule, schedule_for
from .task import Task
from .timing import is_busy

log = logging.getLogger("comfyui_amd_kernels")

POLL_SECONDS = 0.5
QUIET_SECONDS = 2  # of idleness before anything starts: prompts come in bursts


class _Wanted(Exception):
    """The host wants its GPU, or the pack is being uninstalled."""


class Background:
    def __init__(self, host: Host, is_wanted: Callable[[], bool]) -> None:
        """`is_wanted` says that another thread needs the GPU, whether or not the host knows."""
        self._host, self._is_wanted = host, is_wanted
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._usual: dict[Gpu, list[Task]] | None = None
        self.again: Again | None = None  # the latest
        if host.usual_tasks:
            self._start()

    def test_again(self) -> bool:
        with self._lock:
            if self.again and self.again.state == "running":
                return False
            self.again = Again()
            self._start()
        return True

    def stop_testing_again(self) -> bool:
        return bool(self.again and self.again.end("stopped"))

    def stop(self) -> None:
        self._stopping.set()
        if thread := self._thread:
            thread.join()

    def _start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, name="amd-kernels-self-test", daemon=True)
            self._thread.start()

    def _watch(self) -> None:
        quiet_since = time.monotonic()
        while not self._stopping.wait(POLL_SECONDS):
            try:
                self._give_way()
                if (again := self.again) and again.state == "running":
                    self._test_again(again)
                elif time.monotonic() - quiet_since >= QUIET_SECONDS:
                    self._test_what_is_due()
            except _Wanted:
                quiet_since = time.monotonic()
            except Exception:  # every test still runs when a model needs it
                log.exception("AMD Kernels: testing in the background has stopped")
                with self._lock:
                    self._thread = None
                    if self.again:
                        self.again.end("failed")
                return

    def _give_way(self, done: int = 0, total: int = 0) -> None:
        if self._stopping.is_set() or self._is_wanted() or self._host.busy():
            raise _Wanted

    def _test_what_is_due(self) -> None:
        if self._host.usual_tasks is None:
            return
        if self._usual is None:
            self._usual = self._host.usual_tasks()
            for gpu in self._usual:
                peers.publish(gpu)
        for gpu in {*self._usual, *(schedule.gpu for schedule in list(SCHEDULES.values()))}:
            schedule = schedule_for(gpu)
            wanted = [*schedule.for_runs, *schedule.for_idle_times, *self._usual.get(gpu, ())]
            if due := schedule.for_idle_times.due(wanted):
                self._test(schedule, schedule.worth_testing(schedule.untested(due)))
                self._usual[gpu] = schedule.untested(self._usual.get(gpu, ()))

    def _test(self, schedule: Schedule, tasks: list[Task]) -> None:
        if not tasks:
            return
        if obstacle := _obstacle(schedule.gpu, self._host.held(schedule.gpu)):
            return schedule.for_idle_times.defer(tasks, obstacle)
        log.info("AMD Kernels: testing the usual ops on this GPU, once, while nothing else runs")
        try:
            schedule.run(tasks, self._give_way, schedule.for_idle_times, shares_gpu=False)
        finally:
            schedule.close(patiently=False)
        if not (left := schedule.untested(tasks)):
            # The table's full-size cases are the layers of the models that people run most.
            compilers.precompile(schedule.launches(tasks, ("bench", "compile")), self._give_way)
        log.info("AMD Kernels: the tests have finished%s", f", but for {len(left)} that are put off" * bool(left))

    def _test_again(self, again: Again) -> None:
        def give_way(done: int, total: int) -> None:
            self._give_way()
            if again.state != "running":
                raise _Wanted

        again.go_on(give_way, self._host.unload)  # the user has asked for these tests, and models come back


def _obstacle(gpu: Gpu, held: float) -> str | None:
    if not room.has_room(gpu):
        return room.TOO_FULL
    with suppress(RuntimeError):  # out of memory after all
        if not (room.is_mostly_anothers(gpu, held) or is_busy(gpu.device)):
            return None
    return "another program is using the GPU"
