"""Takes an op's candidates through its cases together, and saves their progress after each case."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from ..children.serving import Reply
from ..dispatch.candidates import NATIVE, names_of
from ..dispatch.store import INTERPRETER, dtype_name
from ..dispatch.verdicts import DISPUTE, FAILED, PASSED, REFERENCE, SKIPPED, Trial
from ..kernels.plan import Declined
from ..ops import peers
from .supervisor import Deferred, Guilty, Supervisor, Tick, Unproved
from .task import Check, Task

MOST_TRIES = 12  # of one case, that end in nothing proved


class Busy(Deferred):
    """Another program is using the GPU."""


class Exam:
    """For the holder of the card's lock. It goes on from whatever progress is stored."""

    def __init__(self, supervisor: Supervisor, task: Task, redo: Collection[str] = ()) -> None:
        """Candidates that have failed stay out, unless their outcome is in `redo`."""
        self._supervisor, self._store, self._task = supervisor, supervisor.store, task
        earlier = self._store.verdict(task.op, task.dtype).trials
        out = {name for name, trial in earlier.items() if trial.failed and trial.outcome not in redo}
        names = [name for name in names_of(task.op) if name not in out and REFERENCE not in out]
        self._checks = task.checks(earlier.values() if FAILED in redo else ())
        unfinished, words = self._store.unfinished(), peers.current.of(task.op.family)
        begun = {
            name: trial for name in names if (trial := unfinished.get(task.subject(name))) and trial.peers == words
        }
        # Times count only beside those of the same turns, so a new candidate starts them all again.
        if len(begun) < len(names) or len({trial.cases for trial in begun.values()}) > 1:
            shapes = {name: trial.shape for name, trial in earlier.items() if FAILED not in redo}
            begun = {name: Trial(SKIPPED, shape=shapes.get(name), peers=words) for name in names}
        self._trials = begun

    @property
    def remaining(self) -> list[Check]:
        return [check for check in self._checks if any(check.name not in t.cases for t in self._trials.values())]

    def run(self, tick: Tick, until: float, when_done: Callable[[], None], shares_gpu: bool = True) -> bool:
        """At least one case, and more before the monotonic time `until`. Returns whether it has finished.

        Without `shares_gpu`, a busy GPU raises `Busy`. With it, what is timed there lasts until this program ends.
        """
        for check in self.remaining:
            fair = self._case(check, tick)
            if not (fair or shares_gpu):
                raise Busy("another program is using the GPU")
            self._save(finished=False, keep=fair)
            self._store.freezes.acquit([self._task.subject(name) for name in (REFERENCE, *self._trials)], check.name)
            when_done()
            if self.remaining and time.monotonic() > until:
                return False
        if self._trials:
            if self._task.subject(REFERENCE) in self._store.trials():
                self._store.record(self._task.subject(REFERENCE), None)
            self._save(finished=True, keep=True)
        return True

    def _save(self, finished: bool, keep: bool) -> None:
        trials = {
            self._task.subject(name): replace(trial, cases=()) if finished else trial
            for name, trial in self._trials.items()
        }
        self._store.record_progress(trials, finished, keep)

    def _case(self, check: Check, tick: Tick) -> bool:
        """Returns whether the timing, if any, had the GPU to itself."""
        guilty: dict[str, str] = {}  # on a checkpoint's shape
        unproved = 0
        while self._trials:
            self._supervisor.get_ready(tick)
            try:
                return self._attempt(check, tick, guilty)
            except Unproved as what:
                if (unproved := unproved + 1) == MOST_TRIES:
                    raise Deferred(f"the test keeps going wrong in other ways ({what})") from None
            except Guilty as verdict:
                self._convict(check, verdict, guilty)
        return True

    def _convict(self, check: Check, verdict: Guilty, on_this_shape: dict[str, str]) -> None:
        name, reason = verdict.name, f"{verdict}, on {check.name!r}"
        if name == "eager" and verdict.in_numbers:
            name, reason = REFERENCE, f"{DISPUTE}: eager {reason}"
        if check.options:
            on_this_shape[name] = reason
            return
        self._store.record(self._task.subject(name), Trial(FAILED, reason))
        self._trials = {each: trial for each, trial in self._trials.items() if name not in (each, REFERENCE)}

    def _attempt(self, check: Check, tick: Tick, guilty: dict[str, str]) -> bool:
        task = self._task
        errors: dict[str, tuple[float, ...]] = {}
        refusals: dict[str, str] = {}
        disputed = guilty.get(REFERENCE, "").startswith(DISPUTE)

        def step(step: str, *names: str, **arguments: Any) -> Reply:
            suspects = [task.subject(name) for name in names]
            return self._supervisor.step(step, suspects, check.name, tick, **arguments)

        built: Reply = {}
        try:
            if disputed or REFERENCE not in guilty:  # a file's shape may be nonsense
                what = {"op": task.op.name, "dtype": dtype_name(task.dtype), "check": check}
                built = step("build", REFERENCE, may_raise=bool(check.options), **what)
        except Declined as refusal:
            refusals = dict.fromkeys(self._trials, str(refusal))
        for name in [name for name in self._trials if built and name not in guilty and not disputed]:
            # An older comfy-kitchen raises for arguments and formats that came later. That is no fault of the card's.
            may_raise = name == "eager" or (name == NATIVE and "eager" not in errors) or bool(check.options)
            its_step = partial(step, may_raise=may_raise, name=name)
            try:
                its_step("compile", name, launches=name not in task.op.plans)
                errors[name] = tuple(its_step("run", name, eager=errors.get("eager"))["error"])
            except Declined as refusal:
                refusals[name] = str(refusal)
        timed: Reply = {}
        if check.timed and errors and self._supervisor.gpu.arch != INTERPRETER:
            # Each has just run this very call. If the machine stops now, ours are the ones to do without.
            timed = step("time", *([name for name in errors if name in task.op.plans] or errors), names=list(errors))

        for name, trial in self._trials.items():
            trial = replace(trial, cases=(*trial.cases, check.name), reason=trial.reason or refusals.get(name, ""))
            bars = {shape: bar for shape, bar in (trial.shape or {}).items() if shape != check.name}
            if name in errors:
                trial = replace(trial, outcome=PASSED, errors={**trial.errors, check.name: errors[name]})
            elif built and (reason := guilty.get(REFERENCE if disputed and name in task.op.plans else name)):
                bars[check.name] = {"options": check.options, "sizes": built["sizes"], "reason": reason}
            if name in timed.get("times", ()):
                trial = replace(trial, times={**trial.times, built["size"]: tuple(timed["times"][name])})
            self._trials[name] = replace(trial, shape=bars or None)
        return not timed.get("busy")
