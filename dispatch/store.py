"""Trials on disk: one file for each fingerprint. No trouble with the file or its folder ever raises.

Whoever tests a device holds its lock file, and so is the only writer. Before each launch it leaves a mark beside the
file, and afterwards removes it. A mark that is found while the lock is free was in flight when the machine stopped.
"""

import hashlib
import json
import logging
import math
import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..kernels.gpu import Gpu
from ..ops.op import Op
from .fingerprint import fingerprint
from .verdicts import FROZE, OUTCOMES, Trial, Verdict

log = logging.getLogger("comfyui_amd_kernels")

FORMAT = 1
FOLDER = "__amd_kernels"  # ComfyUI serves no folder of the user directory that begins with two underscores
INTERPRETER = "interpreter"
Subject = tuple[str, str, str]  # op, dtype, candidate

_UNREADABLE = (OSError, ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError)
_folder: Path | None = None


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


class Store:
    """With no folder, it keeps its trials in memory."""

    def __init__(self, folder: Path | None, key: Mapping[str, str]) -> None:
        self.key = dict(key)
        digest = hashlib.sha256(json.dumps([FORMAT, self.key], sort_keys=True).encode()).hexdigest()[:16]
        self.path = folder and folder / f"{self.key['arch']}-{digest}.json"
        self._saved: dict[Subject, Trial] = {}
        self._unsaved: dict[Subject, Trial | None] = {}
        self._stamp: object = None
        self._complained = False

    def trials(self) -> dict[Subject, Trial]:
        """With what other processes have found since the last look."""
        if self._marks():
            with self.locked():
                pass
        return self._current()

    def verdict(self, op: Op, dtype: torch.dtype | None, trials: Mapping[Subject, Trial] | None = None) -> Verdict:
        """From an earlier look's `trials`, if they are given."""
        found = [item for item in (self.trials() if trials is None else trials).items() if item[0][0] == op.name]
        own = {name: trial for (_, tested, name), trial in found if tested == dtype_name(dtype)}
        return Verdict(op, own | {name: trial for (_, _, name), trial in found if trial.failed})

    def record(self, subject: Subject, trial: Trial | None) -> bool:
        """For the holder of the lock. None forgets the subject. Returns whether it reached the disk."""
        self._unsaved = self._unsaved | {subject: trial}
        trials = self._current()
        entries = [dict(zip(("op", "dtype", "candidate"), s, strict=True)) | asdict(t) for s, t in trials.items()]
        if not self.path or not self._write(self.path, {"format": FORMAT, "key": self.key, "trials": entries}):
            return False
        self._saved, self._unsaved = trials, {}
        return True

    @contextmanager
    def locked(self) -> Iterator[bool]:
        """Gives False at once if someone else is testing this device. Otherwise blames any mark left behind."""
        from filelock import FileLock, Timeout

        with ExitStack() as held:
            free = True
            try:
                if self.path:
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    lock = self.path.with_suffix(".lock")
                    lock.open("ab").close()  # on Windows, a lock that may not be written would look taken for ever
                    held.enter_context(FileLock(lock, timeout=0))
            except Timeout:
                free = False
            except (OSError, NotImplementedError):  # a read-only folder, or a file system without locks
                pass
            for mark in self._marks() if free else ():
                self._blame(mark)
            yield free

    def new_mark(self) -> Path | None:
        return self.path and self.path.with_suffix(f".{uuid.uuid4().hex[:8]}.in-flight")

    @contextmanager
    def in_flight(self, mark: Path | None, subject: Subject) -> Iterator[None]:
        """The mark is on the disk itself, not only in its cache, before the body runs."""
        if mark:
            self._write(mark, subject)
        try:
            yield
        finally:
            _remove(mark)

    def _marks(self) -> list[Path]:
        with suppress(OSError):
            return list(self.path.parent.glob(f"{self.path.stem}.*.in-flight")) if self.path else []
        return []

    def _blame(self, mark: Path) -> None:
        with suppress(*_UNREADABLE):
            op, dtype, name = map(str, json.loads(mark.read_bytes()))
            if not self.record((op, dtype, name), Trial(FROZE, "the machine stopped while it was being tested")):
                return
        _remove(mark)

    def _current(self) -> dict[Subject, Trial]:
        with suppress(*_UNREADABLE):
            self._read()
        return {subject: trial for subject, trial in (self._saved | self._unsaved).items() if trial}

    def _read(self) -> None:
        if self.path is None:
            return
        status = self.path.stat()
        stamp = status.st_ino, status.st_mtime_ns, status.st_size
        if stamp == self._stamp:
            return
        content, saved = json.loads(self.path.read_bytes()), {}
        if (content["format"], content["key"]) == (FORMAT, self.key):
            for entry in content["trials"]:
                with suppress(*_UNREADABLE):
                    saved[str(entry["op"]), str(entry["dtype"]), str(entry["candidate"])] = _trial(entry)
        self._saved, self._stamp = saved, stamp

    def _write(self, path: Path, content: object) -> bool:
        temporary = path.with_suffix(f".{uuid.uuid4().hex[:8]}.tmp")
        try:
            with temporary.open("w", encoding="utf-8") as file:
                json.dump(content, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        except OSError as error:
            _remove(temporary)
            if not self._complained:
                log.warning("AMD Kernels: cannot save verdicts (%s). They will last until this program ends.", error)
            self._complained = True
            return False
        with suppress(OSError), ExitStack() as opened:  # makes the new name last too; Windows cannot, and need not
            folder = os.open(path.parent, os.O_RDONLY)
            opened.callback(os.close, folder)
            os.fsync(folder)
        return True


def _remove(path: Path | None) -> None:
    with suppress(OSError):
        if path:
            path.unlink()


def _trial(entry: Mapping[str, Any]) -> Trial:
    errors = {case: (float(rms), float(worst), float(peak)) for case, (rms, worst, peak) in entry["errors"].items()}
    times = {size: (float(seconds), float(noise)) for size, (seconds, noise) in entry["times"].items()}
    numbers = [number for numbers in (*errors.values(), *times.values()) for number in numbers]
    sound = all(0 <= number < math.inf for number in numbers) and all(seconds for seconds, _ in times.values())
    if entry["outcome"] not in OUTCOMES or not sound:
        raise ValueError("not a trial")
    return Trial(entry["outcome"], str(entry["reason"]), errors, times, entry.get("shape") and dict(entry["shape"]))


def keep_in(folder: Path | None) -> None:
    """None is the user's cache folder."""
    global _folder
    _folder = folder


def _cache_folder() -> Path:
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache"), "comfyui-amd-kernels")


@cache
def _store(gpu: Gpu, folder: Path | None) -> Store:
    return Store(folder, fingerprint(gpu))


def store_for(gpu: Gpu) -> Store:
    """The interpreter says nothing about a card, so what it finds is not kept."""
    return _store(gpu, None if gpu.arch == INTERPRETER else _folder or _cache_folder())
