"""What the self-test found for an op on one device, and the order of candidates that follows from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ops.op import Op
from .bars import Bar
from .candidates import FALLBACKS, NATIVE, names_of

PASSED, SKIPPED, FAILED, FROZE = OUTCOMES = ("passed", "skipped", "failed", "froze")
REFERENCE = "reference"  # is blamed like a candidate when the formula itself cannot be computed
DISPUTE = "eager and our formula disagree"  # then it may be we who misread the op, and all our kernels with us
Subject = tuple[str, str, str]  # op, dtype, candidate
SIZES = ("single", "small", "medium", "large", "long")
LEAST_WIN = 0.03  # however steady the timings, ours must win by this much
SURE_WIN = 1.0  # however noisy they are, twice the speed is enough


@dataclass(frozen=True)
class Trial:
    """One candidate's run through an op's cases, in one dtype."""

    outcome: str
    reason: str = ""
    errors: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # by case: an `accuracy.Error`
    times: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # by size class: seconds and noise
    shape: Mapping[str, Bar] | None = None  # by name, the checkpoints' shapes that it failed on
    peers: str = ""  # what was unusual about stock's kernels when it was timed
    cases: tuple[str, ...] = ()  # while it is unfinished, those that it has come through

    @property
    def failed(self) -> bool:
        return self.outcome in (FAILED, FROZE)


class Ranking(NamedTuple):
    names: tuple[str, ...]  # every candidate that may run, best first
    reason: str
    speedup: float | None = None  # of the first, over what stock would run


@dataclass(frozen=True)
class Verdict:
    op: Op
    trials: Mapping[str, Trial]  # by candidate. A failure in any dtype stands for them all.
    delay: str = "not tested yet"  # why it is not complete
    bars: tuple[tuple[str, Bar], ...] = ()  # a candidate, and a shape that it failed on in any dtype

    @property
    def untested(self) -> list[str]:
        """Nothing, once it is clear that none of ours will run: then there is nothing to choose."""
        ours = [self.trials.get(name) for name in self.op.plans]
        if REFERENCE in self.trials or all(trial and trial.outcome != PASSED for trial in ours):
            return []
        return [name for name in names_of(self.op) if name not in self.trials]

    @property
    def failures(self) -> dict[str, str]:
        return {name: trial.reason for name, trial in self.trials.items() if trial.failed}

    def fallbacks(self, native: bool = False) -> tuple[str, ...]:
        """Those that are not ours and have not failed. One that could not run in the self-test goes last.

        Not so the native backend: it declines what it cannot run, and stock offers it every call first.
        """
        names = [name for name in (NATIVE,) * native + FALLBACKS if name in names_of(self.op)]
        skipped = [name for name, trial in self.trials.items() if trial.outcome == SKIPPED and name != NATIVE]
        return tuple(sorted((name for name in names if name not in self.failures), key=skipped.__contains__))

    def ours_first(self, size: str, reason: str) -> Ranking:
        """For `triton`: our plans that have not failed, tested or not."""
        times = self._times(size)
        ours = [name for name in self.op.plans if name not in self.failures and not self._is_disputed]
        ours.sort(key=lambda name: name != self._usual_plan(size))
        if not self.untested:
            ours.sort(key=lambda name: times.get(name, (math.inf,)))
        return Ranking((*ours, *self.fallbacks()), reason if ours else self._why_not_ours())

    def fastest_first(self, size: str) -> Ranking:
        """For `auto`. Until the verdict is complete, that is what stock would run."""
        stock, times = self.fallbacks(native=True), self._times(size)
        if self.untested or REFERENCE in self.trials or not times:
            return Ranking(stock, self.delay if self.untested else self._why_not_ours())
        rival_noise = min((time for name, time in times.items() if name in stock), default=(0.0, 0.0))[1]

        def handicapped(name: str) -> float:
            seconds, noise = times[name]
            # A plan other than the usual one must clearly beat that too: a tie here can be a loss at other shapes.
            hurdles = (name in self.op.plans) * (1 + (name != self._usual_plan(size)))
            return seconds * (1 + min(max(LEAST_WIN, noise + rival_noise), SURE_WIN)) ** hurdles

        timed = sorted(times, key=handicapped)
        names = [*timed, *(name for name in stock if name not in times)]
        if NATIVE in stock and NATIVE not in times:
            names.remove(NATIVE)
            names.insert(next((at for at, name in enumerate(names) if name in stock), len(names)), NATIVE)
        usual = next((name for name in stock if name in times), None)
        speedup = times[usual][0] / times[timed[0]][0] if usual else None
        if timed[0] in self.op.plans:
            return Ranking(tuple(names), f"faster than {usual}" if usual else "nothing else passed", speedup)
        if any(name in self.op.plans for name in timed):
            return Ranking(tuple(names), "ours is not clearly faster", speedup)
        return Ranking(tuple(names), self._why_not_ours(), speedup)

    @property
    def _is_disputed(self) -> bool:
        return REFERENCE in self.trials and self.trials[REFERENCE].reason.startswith(DISPUTE)

    def _usual_plan(self, size: str) -> str:
        return self.op.preferred.get(size) or next(iter(self.op.plans))

    def _times(self, size: str) -> dict[str, tuple[float, ...]]:
        """Of those that passed. For an op with no case of this size, the nearest size stands in."""
        passed = {name: t.times for name, t in self.trials.items() if t.outcome == PASSED and name in names_of(self.op)}
        for near in sorted(SIZES, key=lambda near: abs(SIZES.index(near) - SIZES.index(size))):
            if times := {name: by_size[near] for name, by_size in passed.items() if near in by_size}:
                return times
        return {}

    def _why_not_ours(self) -> str:
        for name in (REFERENCE, *self.op.plans):
            if name in self.failures:
                return f"{name} failed: {self.failures[name]}"
        reasons = (self.trials[name].reason for name in self.op.plans if name in self.trials)
        return next(filter(None, reasons), "ours does not take this size")
