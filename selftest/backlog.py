"""Tests that have been put off: why, and until when."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .task import Task

FIRST_PAUSE, LONGEST_PAUSE = 30, 1800  # seconds before another try, doubling


class _Entry(NamedTuple):
    task: Task
    reason: str = ""
    pause: float = 0
    until: float = 0


class Backlog:
    """Other threads may read it."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def __iter__(self) -> Iterator[Task]:
        return (entry.task for entry in self._entries.copy().values())

    def reasons(self) -> dict[str, str]:
        """By the task's name."""
        return {name: entry.reason for name, entry in self._entries.copy().items()}

    def add(self, task: Task, reason: str) -> None:
        """For one that came at a bad moment, and so was not tried."""
        self._entries[str(task)] = self._entry(task)._replace(reason=reason)

    def defer(self, tasks: Iterable[Task], reason: str) -> None:
        """For those that were tried in vain."""
        for task in tasks:
            pause = min(2 * self._entry(task).pause or FIRST_PAUSE, LONGEST_PAUSE)
            self._entries[str(task)] = _Entry(task, reason, pause, time.monotonic() + pause)

    def discard(self, task: Task) -> None:
        self._entries.pop(str(task), None)

    def due(self, tasks: Iterable[Task]) -> list[Task]:
        """Those that are not in a pause."""
        return [task for task in tasks if self._entry(task).until <= time.monotonic()]

    def _entry(self, task: Task) -> _Entry:
        return self._entries.get(str(task), _Entry(task))
