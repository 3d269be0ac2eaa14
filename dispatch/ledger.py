"""A file of trials. No trouble with the file or its folder ever raises."""

import json
import logging
import math
import os
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from .verdicts import OUTCOMES, Subject, Trial

log = logging.getLogger("comfyui_amd_kernels")

FORMAT = 1
TRIALS = "trials"  # the one list that every file has
UNREADABLE = (OSError, ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError)
TRIES, TRY_SECONDS = 100, 0.01

Entries = dict[tuple[str, Subject], Trial]  # by the name of the list, and the subject
T = TypeVar("T")


def patiently(action: Callable[[], T]) -> T:
    """Windows refuses to replace or remove a file while anyone reads it, and to open it meanwhile."""
    for _ in range(TRIES if os.name == "nt" else 0):
        with suppress(PermissionError):
            return action()
        time.sleep(TRY_SECONDS)
    return action()


def sync_folder(folder: Path) -> None:
    """Makes a new name last through a loss of power. Windows cannot, and need not."""
    with suppress(OSError), ExitStack() as opened:
        descriptor = os.open(folder, os.O_RDONLY)
        opened.callback(os.close, descriptor)
        os.fsync(descriptor)


def write_whole(path: Path, content: object) -> None:
    """A reader sees the old JSON or the new."""
    temporary = path.with_suffix(f".{uuid.uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("w", encoding="utf-8") as file:
            json.dump(content, file)
            file.flush()
            os.fsync(file.fileno())
        patiently(lambda: os.replace(temporary, path))
    finally:
        with suppress(OSError):
            temporary.unlink()
    sync_folder(path.parent)


def entries_in(content: Mapping[str, Any]) -> Entries:
    """Of a file's JSON. A damaged entry is left out."""
    found = {}
    for name, entries in content.items():
        for entry in entries if isinstance(entries, list) else ():
            with suppress(*UNREADABLE):
                found[name, (str(entry["op"]), str(entry["dtype"]), str(entry["candidate"]))] = _trial(entry)
    return found


def _trial(entry: Mapping[str, Any]) -> Trial:
    errors = {case: (float(rms), float(worst), float(peak)) for case, (rms, worst, peak) in entry["errors"].items()}
    times = {size: (float(seconds), float(noise)) for size, (seconds, noise) in entry["times"].items()}
    numbers = [number for numbers in (*errors.values(), *times.values()) for number in numbers]
    sound = all(0 <= number < math.inf for number in numbers) and all(seconds for seconds, _ in times.values())
    if entry["outcome"] not in OUTCOMES or not sound:
        raise ValueError("not a trial")
    shapes = {name: bar for name, bar in (entry.get("shape") or {}).items() if isinstance(bar, dict) and "sizes" in bar}
    peers, cases = str(entry.get("peers", "")), tuple(map(str, entry.get("cases", ())))
    return Trial(entry["outcome"], str(entry["reason"]), errors, times, shapes or None, peers, cases)


def _entry(subject: Subject, trial: Trial) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(trial).items() if value or name not in ("peers", "cases")}
    return dict(zip(("op", "dtype", "candidate"), subject, strict=True)) | fields


class Ledger:
    """With no path, or while the disk takes nothing, it keeps its trials in memory."""

    def __init__(self, path: Path | None, key: Mapping[str, str]) -> None:
        self.path, self._key = path, dict(key)
        self._saved: Entries = {}
        self._unsaved: dict[tuple[str, Subject], Trial | None] = {}
        self._passing: dict[tuple[str, Subject], Trial | None] = {}  # never to be saved
        self._stamp: object = None
        self._complained = False

    def read(self, name: str = TRIALS) -> dict[Subject, Trial]:
        """One of its lists, with what other processes have written since the last look."""
        with suppress(*UNREADABLE):
            self._refresh()
        entries = self._saved | self._unsaved | self._passing
        return {subject: trial for (within, subject), trial in entries.items() if within == name and trial}

    def write(self, changes: Mapping[tuple[str, Subject], Trial | None], keep: bool = True) -> bool:
        """None removes an entry. Without `keep`, they last until this program ends. Returns whether they are saved."""
        if not keep:
            self._passing = self._passing | dict(changes)
            return False
        self._passing = {place: trial for place, trial in self._passing.items() if place not in changes}
        self._unsaved = self._unsaved | dict(changes)
        try:
            return self._save()
        except OSError as error:
            if not self._complained:
                log.warning("AMD Kernels: cannot save verdicts (%s). They will last until this program ends.", error)
            self._complained = True
            return False

    def is_passing(self, name: str, subject: Subject) -> bool:
        return self._passing.get((name, subject)) is not None

    def _save(self) -> bool:
        if self.path is None:
            return False
        # A damaged file is replaced. One that cannot be read just now is not: it may hold other processes' trials.
        with suppress(FileNotFoundError, *UNREADABLE[1:]):
            self._refresh()
        entries = {place: trial for place, trial in (self._saved | self._unsaved).items() if trial}
        content: dict[str, Any] = {"format": FORMAT, "key": self._key, TRIALS: []}
        for (name, subject), trial in entries.items():
            content.setdefault(name, []).append(_entry(subject, trial))
        write_whole(self.path, content)
        self._saved, self._unsaved = entries, {}
        return True

    def _refresh(self) -> None:
        if self.path is None:
            return
        status = patiently(self.path.stat)
        stamp = status.st_ino, status.st_mtime_ns, status.st_size
        if stamp != self._stamp:
            content = json.loads(patiently(self.path.read_bytes))
            self._saved = entries_in(content) if (content["format"], content["key"]) == (FORMAT, self._key) else {}
            self._stamp = stamp
