"""Candidates that froze the machine, by card. A freeze costs a restart, so no update makes us forget one.

Each launch of the self-test is named in a mark on disk before it starts. A mark whose owner has gone is a freeze if
the machine has restarted since. Without a restart it is a kill. A launch that has been running for a while gets a
second mark, and a kill that leaves that one behind counts as a freeze the second time in a row.
"""

import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ..children.keeper import stall_mark
from .candidates import FALLBACKS
from .ledger import TRIALS, UNREADABLE, Entries, Ledger, entries_in, patiently, sync_folder
from .verdicts import FROZE, REFERENCE, Subject, Trial

SUSPECTS = "suspects"  # each with the case that it was ended in as its reason
STOPPED = Trial(FROZE, "the machine stopped while it was being tested")
STALLED = Trial(FROZE, "twice, everything was ended while it gave no answer")

# Windows deletes such a file when its process is killed, but not when the machine stops.
_UNTIL_KILLED = getattr(os, "O_TEMPORARY", 0)


def _predates_boot(mark: Path) -> bool:
    return mark.stat().st_mtime < psutil.boot_time()


def _has_owner(mark: Path) -> bool:
    with suppress(psutil.Error, ValueError):
        owner = psutil.Process(int(mark.name.split(".")[1]))
        return owner.status() != psutil.STATUS_ZOMBIE and owner.create_time() <= mark.stat().st_mtime + 2
    return False


def _remove(mark: Path) -> None:
    with suppress(OSError):
        try:
            patiently(lambda: mark.unlink(missing_ok=True))
        except OSError:
            mark.write_bytes(b"")  # which names nobody


@contextmanager
def _written(mark: Path, content: Mapping[str, Any], flags: int) -> Iterator[None]:
    """It is on the disk itself, not only in its cache, before the body runs."""
    with ExitStack() as opened:
        with suppress(OSError):
            descriptor = os.open(mark, os.O_CREAT | os.O_WRONLY | os.O_TRUNC | flags)
            opened.callback(os.close, descriptor)
            os.write(descriptor, json.dumps(content).encode())
            os.fsync(descriptor)
            sync_folder(mark.parent)
        yield


@contextmanager
def in_flight(mark: Path | None, subjects: Sequence[Subject], case: str) -> Iterator[Callable[[], None]]:
    """Around a launch. Gives a function to call once, if that takes suspiciously long."""
    if mark is None:
        yield lambda: None
        return
    content, of_stall = {"subjects": subjects, "case": case}, Path(stall_mark(str(mark)))
    try:
        with ExitStack() as held:
            held.enter_context(_written(mark, content, _UNTIL_KILLED))
            yield lambda: held.enter_context(_written(of_stall, content | {"stalled": True}, 0))
    finally:
        _remove(mark)
        _remove(of_stall)


class Freezes:
    """All but `read` and `marks` are for the holder of the card's lock."""

    def __init__(self, path: Path | None, card: Mapping[str, str]) -> None:
        self._path, self._card, self._ledger = path, dict(card), Ledger(path, card)
        self._carried_over: Entries = {}
        if path and not os.path.exists(path):
            self._carried_over = dict(self._of_release_0_2(path.parent))

    def read(self) -> dict[Subject, Trial]:
        return {subject: trial for (_, subject), trial in self._carried_over.items()} | self._ledger.read()

    def record(self, subject: Subject, trial: Trial | None) -> bool:
        return self._write({(TRIALS, subject): trial})

    def acquit(self, subjects: Sequence[Subject], case: str) -> None:
        """They have come through this case."""
        suspects = self._ledger.read(SUSPECTS)
        if cleared := [each for each in subjects if each in suspects and suspects[each].reason == case]:
            self._write({(SUSPECTS, subject): None for subject in cleared})

    def new_mark(self) -> Path | None:
        return self._path and self._path.with_suffix(f".{os.getpid()}.{uuid.uuid4().hex[:8]}.in-flight")

    def marks(self) -> list[Path]:
        with suppress(OSError):
            return list(self._path.parent.glob(f"{self._path.stem}.*.in-flight")) if self._path else []
        return []

    def settle(self) -> None:
        """Judges the marks that have been left behind."""
        if self._carried_over:
            self._write({})
        for mark in self.marks():
            with suppress(OSError):
                if _predates_boot(mark) or not _has_owner(mark):
                    changes = self._judged(patiently(mark.read_bytes), _predates_boot(mark))
                    if not changes or self._write(changes):
                        _remove(mark)

    def _judged(self, mark: bytes, restarted: bool) -> dict[tuple[str, Subject], Trial | None]:
        changes: dict[tuple[str, Subject], Trial | None] = {}
        with suppress(*UNREADABLE):
            content, suspects = json.loads(mark), self._ledger.read(SUSPECTS)
            suspicion = Trial(FROZE, str(content["case"]))
            for op, dtype, name in content["subjects"]:
                subject = str(op), str(dtype), str(name)
                if not content.get("stalled"):
                    changes |= {(TRIALS, subject): STOPPED} if restarted else {}
                elif suspects.get(subject) == suspicion:
                    changes |= {(TRIALS, subject): STALLED, (SUSPECTS, subject): None}
                else:
                    changes[SUSPECTS, subject] = suspicion
        return changes

    def _write(self, changes: Mapping[tuple[str, Subject], Trial | None]) -> bool:
        carried_over, self._carried_over = self._carried_over, {}
        return self._ledger.write({**carried_over, **changes})

    def _of_release_0_2(self, folder: Path) -> Iterator[tuple[tuple[str, Subject], Trial]]:
        """It kept freezes among its other trials, and took any kill for one. Stock's floor is not lowered for those."""
        found: list[tuple[Subject, Trial]] = []
        with suppress(OSError):
            for path in folder.glob(f"{self._card['arch']}-*.json"):
                with suppress(*UNREADABLE):
                    content = json.loads(path.read_bytes())
                    if content["key"].get("gpu", "") == self._card["gpu"]:
                        found += [(subject, trial) for (_, subject), trial in entries_in(content).items()]
                        for mark in filter(_predates_boot, folder.glob(f"{path.stem}.*.in-flight")):
                            op, dtype, name = map(str, json.loads(mark.read_bytes()))
                            found.append(((op, dtype, name), STOPPED))
        for subject, trial in found:
            if trial.outcome == FROZE and subject[2] not in (*FALLBACKS, REFERENCE):
                yield (TRIALS, subject), trial
