"""Testing while the host is idle, on a thread that gives way as soon as it is not."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ..children import compilers
from ..dispatch.store import INTERPRETER
from ..dispatch.verdicts import FAILED, PASSED, SKIPPED
from ..kernels.gpu import Gpu
from . import peers, room
from .host import Host
from .results import gpus, krea2_tasks, stored_tasks, usual_dtype
from .schedule import SCHEDULES, Schedule, schedule_for
from .task import Task
from .timing import is_busy

log = logging.getLogger("comfyui_amd_kernels")

POLL_SECONDS = 0.5
QUIET_SECONDS = 2  # of idleness before anything starts: prompts come in bursts
_AGAIN = (PASSED, SKIPPED, FAILED)


class _Wanted(Exception):
    """The host wants its GPU, or the pack is being uninstalled."""


class Background:
    def __init__(self, host: Host, is_wanted: Callable[[], bool]) -> None:
        """`is_wanted` says that another thread needs the GPU, whether or not the host knows."""
        self._host, self._is_wanted = host, is_wanted
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._usual: dict[Gpu, list[Task]] | None = None
        self._again: dict[Gpu, list[Task]] | None = None
        self.testing_again = False
        if host.usual_tasks:
            self._start()

    def test_again(self) -> bool:
        with self._lock:
            if self.testing_again:
                return False
            self.testing_again = True
            self._start()
        return True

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
                if self.testing_again:
                    self._test_again()
                elif time.monotonic() - quiet_since >= QUIET_SECONDS:
                    self._test_what_is_due()
            except _Wanted:
                quiet_since = time.monotonic()
            except Exception:  # every test still runs when a model needs it
                log.exception("AMD Kernels: testing in the background has stopped")
                with self._lock:
                    self.testing_again, self._again, self._thread = False, None, None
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

    def _test_again(self) -> None:
        if self._again is None:
            self._again = _everything_tested()
        for gpu, tasks in self._again.items():
            schedule = schedule_for(gpu)
            try:
                schedule.run(list(tasks), self._give_way, schedule.for_idle_times, redo=_AGAIN, finished=tasks.remove)
            finally:
                schedule.close(patiently=False)
            tasks.clear()  # the status says why any is put off
        self.testing_again, self._again = False, None


def _obstacle(gpu: Gpu, held: float) -> str | None:
    if not room.has_room(gpu):
        return room.TOO_FULL
    with suppress(RuntimeError):  # out of memory after all
        if not (room.is_mostly_anothers(gpu, held) or is_busy(gpu.device)):
            return None
    return "another program is using the GPU"


def _everything_tested() -> dict[Gpu, list[Task]]:
    """On a machine where nothing has been, Krea2's ops."""
    cards = [gpu for gpu in gpus() if gpu.arch != INTERPRETER]
    work = {
        gpu: list(dict.fromkeys([*stored_tasks(gpu), *schedule_for(gpu).for_runs, *schedule_for(gpu).for_idle_times]))
        for gpu in cards
    }
    return work if any(work.values()) else {gpu: krea2_tasks(usual_dtype(gpu)) for gpu in cards[:1]}
