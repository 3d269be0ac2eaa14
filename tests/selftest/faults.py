"""Rope plans that go wrong, each in one way. `altered.alter` puts this file among the kernels of a copy of the pack."""

import ctypes
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from .language import tl, triton
from .rope import RopePlan

ROOT = Path(__file__).resolve().parents[1]


@triton.jit
def stray_store(pointer, offset):
    tl.store(pointer + offset + tl.arange(0, 16), tl.zeros((16,), tl.float32))


def _marks():
    """Windows lets nobody else open a mark that it will delete, so there they are only counted."""
    marks = list(ROOT.parent.rglob("*.in-flight"))
    with suppress(OSError, ValueError):
        return [json.loads(mark.read_text())["subjects"] for mark in marks]
    return len(marks)


def _first_time(name):
    first = not (ROOT / name).exists()
    (ROOT / name).touch()
    return first


class Right(RopePlan):
    """Notes each launch, with the process and the marks that were on disk."""

    def __call__(self, p):
        with open(ROOT / "launches.log", "a") as log:
            note = {"plan": type(self).__name__, "pid": os.getpid(), "tokens": p.xs[0].shape[2], "marks": _marks()}
            print(json.dumps(note), file=log)
        q, k = super().__call__(p)
        self.spoil(p, q, k)
        return q, k

    def spoil(self, p, q, k):
        pass


class InCompiler(Right):
    def __init__(self, gpu, p):
        super().__init__(gpu, p)
        (launch,), compile = self.launches, self.launches[0].compile
        launch.compile = lambda: (self.first(), compile())


class AbortsCompiler(InCompiler):
    def first(self):
        print("LLVM ERROR: Cannot select", file=sys.stderr, flush=True)
        os.abort()


class CompilerComplains(InCompiler):
    """Once, as a compiler with a cache does."""

    def first(self):
        if _first_time("cached"):
            os.write(1, b"error: invalid instruction\n")


class AbortsCompilerOnce(InCompiler):
    def first(self):
        if _first_time("aborted"):
            os.abort()


class NeedsTheMachine(InCompiler):
    """Meets the real error that the file `trouble` names, while there is one."""

    def first(self):
        trouble = (ROOT / "trouble").read_text() if (ROOT / "trouble").exists() else None
        if trouble == "a C compiler that fails":
            subprocess.check_call([sys.executable, "-c", "raise SystemExit(1)"])
        elif trouble == "a full disk":
            Path("/dev/full").write_text("binary")
        elif trouble == "no RAM":
            bytearray(2**60)
        elif trouble == "no RAM in LLVM":
            print("LLVM ERROR: out of memory", file=sys.stderr, flush=True)
            os.abort()


class Faults(Right):
    """Far outside any allocation: an illegal access on a GPU, and in the interpreter a segmentation fault."""

    def spoil(self, p, q, k):
        stray_store[(1,)](k, 2**44)


class Hangs(Right):
    """Without letting go of the interpreter lock, as a compiler or a driver does."""

    def spoil(self, p, q, k):
        while sys.platform != "win32":
            ctypes.PyDLL(None).sleep(600)
        time.sleep(600)


class HangsOnce(Hangs):
    def spoil(self, p, q, k):
        if _first_time("hung"):
            super().spoil(p, q, k)


class Slow(Right):
    """Longer than any round of timing."""

    def spoil(self, p, q, k):
        time.sleep(0.3)


class FaultsWhenTimed(Faults):
    launched = 0

    def spoil(self, p, q, k):
        self.launched += 1
        if self.launched > 2:
            super().spoil(p, q, k)


class WritesPastOutput(Right):
    def spoil(self, p, q, k):
        stray_store[(1,)](k, k.numel())


class WritesBeforeInput(Right):
    def spoil(self, p, q, k):
        stray_store[(1,)](p.freqs, -16)


class WritesIntoInput(Right):
    def spoil(self, p, q, k):
        stray_store[(1,)](p.xs[0], 0)


class WrongNumbers(Right):
    """By less than the other candidates may be."""

    def spoil(self, p, q, k):
        k *= 1.015


class LeavesUnwritten(Right):
    def spoil(self, p, q, k):
        k[0, 0, 0] = torch.empty_like(k)[0, 0, 0]


class RunsOutOfMemory(Right):
    """Until the file `room` exists."""

    def spoil(self, p, q, k):
        if not (ROOT / "room").exists():
            torch.empty(2**50, dtype=torch.uint8, device=k.device).zero_()
