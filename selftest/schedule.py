"""One card's tests: each op in its turn, in one child, by one thread at a time."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from ..children import compilers
from ..children.child import POLL_SECONDS
from ..dispatch.store import Store, store_for
from ..dispatch.verdicts import SKIPPED, Trial
from ..kernels.gpu import Gpu
from ..kernels.plan import Declined, Launch
from ..ops import peers
from . import room
from .backlog import Backlog
from .exam import Busy, Exam
from .supervisor import Broken, Deferred, NoChild, Supervisor
from .task import Task
from .toolchain import Trouble, known_trouble

log = logging.getLogger("comfyui_amd_kernels")

SLICE_SECONDS = 20  # for one op, before the next has its turn
IDLE_SECONDS = 30  # that a child waits for more work, where it may

Progress = Callable[[int, int], None]  # takes the cases done and their total, several times a second. It may raise.


class Schedule:
    """It tests on the caller's thread, so nothing is tested, or timed, while that thread runs a model."""

    def __init__(self, gpu: Gpu, store: Store) -> None:
        self.gpu, self.store, self.supervisor = gpu, store, Supervisor(gpu, store)
        self.for_runs = Backlog()  # what a run has needed
        self.for_idle_times = Backlog()  # its pauses keep no run from a test
        self.testing: dict[str, Any] | None = None
        self.trouble: Trouble | None = None  # that the last preflight found
        self.has_tested = False
        self._turn = threading.Lock()
        self._idle: threading.Timer | None = None

    def untested(self, tasks: Iterable[Task]) -> list[Task]:
        """They are no longer put off once they have their verdicts, from whichever process."""
        trials, left = self.store.trials(), []
        for task in dict.fromkeys(tasks):
            if self.store.verdict(task.op, task.dtype, trials).untested:
                left.append(task)
            else:
                self._settled(task)
        return left

    def worth_testing(self, tasks: Iterable[Task]) -> list[Task]:
        """Settles, with no child, those for which this card has no kernel of ours."""
        worth = []
        for task in tasks:
            refusals = self._planned(task)[1]
            if len(refusals) < len(task.op.plans):
                worth.append(task)
                continue
            with self.store.locked() as ours:
                words = peers.current.of(task.op.family)
                trials = {task.subject(name): Trial(SKIPPED, reason, peers=words) for name, reason in refusals.items()}
                self.store.record_progress(trials, finished=True, keep=ours)
        return worth

    def run(
        self,
        tasks: Iterable[Task],
        progress: Progress,
        backlog: Backlog,
        seconds: float = math.inf,
        redo: Collection[str] = (),
        shares_gpu: bool = True,
        finished: Callable[[Task], None] = lambda task: None,
    ) -> None:
        """Tests them in turns, and puts what it cannot finish in `backlog`. A case may outlast `seconds`.

        With `redo`, a task that has its verdict is tested again, and so are the candidates that have those outcomes.
        """
        queue, deadline = deque(tasks), time.monotonic() + seconds
        exams: dict[str, Exam] = {}
        done, total, ops = 0, sum(len(task.checks()) for task in queue), len(queue)

        def tick() -> None:
            shown = {"task": str(queue[0]), "done": min(done, total), "total": total}
            self.testing = {"device": str(self.gpu.device), **shown, "op": ops - len(queue) + 1, "ops": ops}
            progress(min(done, total), total)

        def count() -> None:
            nonlocal done
            done += 1

        def check_time() -> None:
            if time.monotonic() > deadline:
                raise Deferred(f"it took over {seconds:g} s")

        def take_turn(task: Task) -> bool:
            """Returns whether it has finished."""
            until = min(time.monotonic() + SLICE_SECONDS, deadline)
            with self._card_locked(tick, until) as ours:
                if not ours:
                    return False
                if not (redo or self.store.verdict(task.op, task.dtype).untested):
                    return True
                # A new exam would take back a candidate that has just failed again.
                exam = exams.get(str(task)) or exams.setdefault(str(task), Exam(self.supervisor, task, redo))
                return exam.run(tick, until, count, shares_gpu)

        if not queue:
            return
        with self._my_turn(tick):
            try:
                self._get_ready(queue, tick, check_time)
                while queue:
                    try:
                        if take_turn(queue[0]):
                            self._settled(queue[0])
                            finished(queue.popleft())
                        else:
                            queue.rotate(-1)
                    except (NoChild, Busy):
                        raise
                    except Deferred as deferral:
                        backlog.defer([queue.popleft()], str(deferral))
                    if queue:
                        check_time()
                self.supervisor.rest()
            except Deferred as deferral:
                self.supervisor.stop()
                backlog.defer(queue, str(deferral))
                if isinstance(deferral, Broken):
                    self._note(deferral.trouble)

    def let_child_wait(self) -> None:
        """For a while, in case another op needs it."""
        if self._idle:
            self._idle.cancel()
        self._idle = threading.Timer(IDLE_SECONDS, self.close, [False])
        self._idle.daemon = True
        self._idle.start()

    def close(self, patiently: bool = True) -> None:
        """Ends the child. Unless `patiently`, one that is at work is left alone."""
        if self._turn.acquire(patiently):
            try:
                self.supervisor.stop()
            finally:
                self._turn.release()

    def launches(self, tasks: Iterable[Task], uses: Collection[str] = ("check", "time")) -> list[Launch]:
        return [launch for task in tasks for launch in self._planned(task, uses)[0]]

    def _planned(self, task: Task, uses: Collection[str] = ("check", "time")) -> tuple[list[Launch], dict[str, str]]:
        """The launches of our plans that have not failed, and why any plan takes none of the cases."""
        launches, refusals = [], {}
        for name in task.op.plans.keys() - self.store.verdict(task.op, task.dtype).failures.keys():
            try:
                launches += task.launches(self.gpu, name, task.checks(uses=uses))
            except Declined as refusal:
                refusals[name] = str(refusal)
            except Exception:  # the child will meet this again, and judge it
                continue
        return launches, refusals

    def _get_ready(self, tasks: Collection[Task], tick: Callable[[], None], check_time: Callable[[], None]) -> None:
        """Everything is compiled before anything is timed, which the compilers would slow down."""
        if trouble := known_trouble():
            raise Broken(trouble)
        if not (self.supervisor.has_child or room.has_room(self.gpu)):
            raise NoChild(room.TOO_FULL)
        self.supervisor.start()
        abandoned = threading.Event()

        def unless_abandoned() -> None:
            if abandoned.is_set():
                raise Deferred("it was abandoned")

        def while_compiling() -> None:
            tick()
            check_time()
            if preflight.done():
                preflight.result()  # after a failure, there is nothing to compile for

        with ThreadPoolExecutor(1) as thread:
            preflight = thread.submit(self.supervisor.get_ready, unless_abandoned)
            try:
                compilers.precompile(self.launches(tasks), while_compiling)
                while wait([preflight], POLL_SECONDS).not_done:
                    tick()
                preflight.result()
            finally:
                abandoned.set()
        self.trouble, self.has_tested = None, True

    @contextmanager
    def _card_locked(self, tick: Callable[[], None], until: float) -> Iterator[bool]:
        """Gives False if another program is still testing the card at that time."""
        while True:
            with self.store.locked() as ours:
                if ours or time.monotonic() > until:
                    yield ours
                    return
            tick()
            time.sleep(POLL_SECONDS)

    def _settled(self, task: Task) -> None:
        self.for_runs.discard(task)
        self.for_idle_times.discard(task)

    def _note(self, trouble: Trouble) -> None:
        if trouble != self.trouble:
            log.warning("AMD Kernels: none of our kernels can run, so stock's do. %s %s", *trouble)
        self.trouble = trouble

    @contextmanager
    def _my_turn(self, tick: Callable[[], None]) -> Iterator[None]:
        """Waits until no other thread is testing this card. A cancelled test leaves no child behind."""
        while not self._turn.acquire(timeout=POLL_SECONDS):
            tick()
        try:
            yield
        except BaseException:
            self.supervisor.stop()
            raise
        finally:
            self.testing = None
            self._turn.release()


SCHEDULES: dict[Store, Schedule] = {}


def schedule_for(gpu: Gpu) -> Schedule:
    store = store_for(gpu)
    return SCHEDULES.get(store) or SCHEDULES.setdefault(store, Schedule(gpu, store))
