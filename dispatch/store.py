"""What the self-test has found on one card: its trials under this fingerprint, and its freezes under any.

Whoever tests a card holds its lock file, and so is the only writer.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import torch

from ..kernels.gpu import Gpu
from ..ops import peers
from ..ops.op import Op
from .fingerprint import fingerprint
from .freezes import Freezes
from .ledger import FORMAT, TRIALS, Ledger, patiently
from .verdicts import FROZE, Subject, Trial, Verdict

FOLDER = "__amd_kernels"  # ComfyUI serves no folder of the user directory that begins with two underscores
INTERPRETER = "interpreter"
UNFINISHED = "unfinished"

_folder: Path | None = None


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def _file(folder: Path | None, key: Mapping[str, str], suffix: str) -> Path | None:
    digest = hashlib.sha256(json.dumps([FORMAT, key], sort_keys=True).encode()).hexdigest()[:16]
    return folder and folder / f"{key['arch']}-{digest}{suffix}"


class Store:
    """With no folder, it keeps its trials in memory."""

    def __init__(self, folder: Path | None, key: Mapping[str, str]) -> None:
        self.key, card = dict(key), {"gpu": key.get("gpu", ""), "arch": key["arch"]}
        self.path, self.peers_path = (
            _file(folder, self.key, ".json"),
            _file(folder, card | {"slot": key.get("slot", "")}, ".peers"),
        )
        self._lock, self._ledger = _file(folder, card, ".lock"), Ledger(self.path, key)
        self.freezes = Freezes(_file(folder, card, ".freezes"), card)

    def trials(self) -> dict[Subject, Trial]:
        """With what other processes have found since the last look."""
        if self.freezes.marks():
            with self.locked():
                pass
        found = {subject: trial for subject, trial in self._ledger.read().items() if trial.outcome != FROZE}
        return found | self.freezes.read()

    def verdict(self, op: Op, dtype: torch.dtype | None, trials: Mapping[Subject, Trial] | None = None) -> Verdict:
        """From an earlier look's `trials`, if they are given."""
        found = [item for item in (self.trials() if trials is None else trials).items() if item[0][0] == op.name]
        wanted = dtype_name(dtype), peers.current.of(op.family)
        own = {name: trial for (_, tested, name), trial in found if (tested, trial.peers) == wanted}
        bars = tuple((name, bar) for (_, _, name), trial in found for bar in (trial.shape or {}).values())
        return Verdict(op, own | {name: trial for (_, _, name), trial in found if trial.failed}, bars=bars)

    def record(self, subject: Subject, trial: Trial | None) -> bool:
        """For the holder of the lock. None forgets the subject. Returns whether it reached the disk."""
        if trial and trial.outcome == FROZE:
            return self.freezes.record(subject, trial)
        self._thaw(subject)
        return self._ledger.write({(TRIALS, subject): trial, (UNFINISHED, subject): None})

    def unfinished(self) -> dict[Subject, Trial]:
        """Trials that have come through some of their cases. The verdicts know nothing of them."""
        return self._ledger.read(UNFINISHED)

    def record_progress(self, trials: Mapping[Subject, Trial], finished: bool, keep: bool) -> None:
        """For the holder of the lock. Once a trial is not to be kept, neither is anything that builds on it."""
        keep = keep and not any(self._ledger.is_passing(UNFINISHED, subject) for subject in trials)
        changes: dict[tuple[str, Subject], Trial | None] = {}
        for subject, trial in trials.items():
            changes[UNFINISHED, subject] = None if finished else trial
            if finished:
                self._thaw(subject)
                changes[TRIALS, subject] = trial
        self._ledger.write(changes, keep)

    def is_provisional(self, subject: Subject) -> bool:
        """Whether its trial lasts only until this program ends, because it was timed on a busy GPU."""
        return self._ledger.is_passing(TRIALS, subject)

    @contextmanager
    def locked(self) -> Iterator[bool]:
        """Gives False at once if someone else is testing this card. Otherwise judges any mark left behind."""
        from filelock import FileLock, Timeout

        with ExitStack() as held:
            free = True
            try:
                if self._lock:
                    self._lock.parent.mkdir(parents=True, exist_ok=True)
                    # On Windows, a lock that may not be written would look taken for ever.
                    patiently(partial(self._lock.open, "ab")).close()
                    held.enter_context(FileLock(self._lock, timeout=0))
            except Timeout:
                free = False
            except (OSError, NotImplementedError):  # a read-only folder, or a file system without locks
                pass
            if free:
                self.freezes.settle()
            yield free

    def _thaw(self, subject: Subject) -> None:
        if subject in self.freezes.read():
            self.freezes.record(subject, None)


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
