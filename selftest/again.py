"""One round of "Test again", which lasts until every test has been repeated or the user stops it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..dispatch.store import INTERPRETER
from ..dispatch.verdicts import FAILED, PASSED, SKIPPED
from ..kernels.gpu import Gpu
from . import room
from .backlog import Backlog
from .results import gpus, krea2_tasks, stored_tasks, usual_dtype
from .schedule import Progress, schedule_for
from .task import Task

_REDONE = (PASSED, SKIPPED, FAILED)


class Again:
    """Other threads may read it, and set its `state`."""

    def __init__(self) -> None:
        self.state = "running"  # then "finished", "stopped", or "failed" if nothing can be tested
        self._left: dict[Gpu, list[Task]] | None = None
        self._backlogs: dict[Gpu, Backlog] = {}  # a schedule's own forgets a task that has a verdict, as these do
        self._done = self._total = 0

    def status(self) -> dict[str, Any]:
        reasons = [reason for backlog in list(self._backlogs.values()) for reason in backlog.reasons().values()]
        return {"state": self.state, "done": self._done, "total": self._total, "waiting": next(iter(reasons), None)}

    def go_on(self, give_way: Progress, make_room: Callable[[], None]) -> None:
        """Tests what it can now. What is put off stays for a later call."""
        if self._left is None:
            self._left = _everything_tested()
            self._total = sum(map(len, self._left.values()))
        for gpu, tasks in self._left.items():
            schedule, backlog = schedule_for(gpu), self._backlogs.setdefault(gpu, Backlog())
            if not (due := backlog.due(tasks)):
                continue
            if not room.has_room(gpu):
                make_room()
                for task in due:
                    backlog.add(task, room.TOO_FULL)
                continue
            try:
                schedule.run(due, give_way, backlog, redo=_REDONE, finished=partial(self._finish, tasks, backlog))
            finally:
                schedule.close(patiently=False)
            if schedule.trouble:
                self.end("failed")
                return
        if not any(self._left.values()):
            self.end("finished")

    def end(self, state: str) -> bool:
        """Returns whether it was running."""
        if was_running := self.state == "running":
            self.state = state
        return was_running

    def _finish(self, tasks: list[Task], backlog: Backlog, task: Task) -> None:
        tasks.remove(task)
        backlog.discard(task)
        self._done += 1


def _everything_tested() -> dict[Gpu, list[Task]]:
    """On a machine where nothing has been, Krea2's ops."""
    cards = [gpu for gpu in gpus() if gpu.arch != INTERPRETER]
    work = {
        gpu: list(dict.fromkeys([*stored_tasks(gpu), *schedule_for(gpu).for_runs, *schedule_for(gpu).for_idle_times]))
        for gpu in cards
    }
    return work if any(work.values()) else {gpu: krea2_tasks(usual_dtype(gpu)) for gpu in cards[:1]}
