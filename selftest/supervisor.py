"""Takes each of an op's candidates through its cases in the child, and blames whatever is in flight."""

import re
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from ..children.child import COMPILER_ERROR, POLL_SECONDS, Child, Lost
from ..dispatch.candidates import NATIVE, names_of
from ..dispatch.store import INTERPRETER, Store, Subject, dtype_name
from ..dispatch.verdicts import FAILED, PASSED, REFERENCE, SKIPPED, Trial
from ..kernels.gpu import Gpu
from ..kernels.plan import Declined
from ..ops.op import Op

STEP_SECONDS = {
    "start": 120, "precompile": 30, "build": 60, "compile": 90, "reference": 60, "run": 45, "time": 60, "rest": 10,
}  # fmt: skip
MEMORY = 2 * 2**30  # of the GPU's, with the child's own context
IDLE_SECONDS = 30

_NO_MEMORY = re.compile(r"out of memory|OutOfMemory|MemoryError|ALLOC_FAILED|bad_alloc|not enough memory|can't alloc")
_KILLED = (-9, -signal.SIGTERM)  # by a user, or by the system when memory runs out

Tick = Callable[[int, int], None]  # takes the steps done and their total, several times a second. It may raise.


class Deferred(Exception):
    """No verdict for now, through no fault of a candidate's. The message says why."""


class NoRoom(Deferred):
    """The GPU is too full even to start."""


class Check(NamedTuple):
    name: str
    case: int = 0  # in `op.cases`
    options: Mapping[str, Any] | None = None  # a checkpoint's shape, in place of the case's own
    timed: bool = False


class Task(NamedTuple):
    op: Op
    dtype: torch.dtype
    shapes: tuple[Check, ...] = ()  # beyond the table's cases

    def __str__(self) -> str:
        return f"{self.op.name} in {dtype_name(self.dtype)}"

    def subject(self, candidate: str) -> Subject:
        return self.op.name, dtype_name(self.dtype), candidate

    def call(self, check: Check) -> dict[str, Any]:
        """As the worker takes it."""
        return {"op": self.op.name, "dtype": dtype_name(self.dtype), "case": check.case, "options": check.options or {}}


class _Failure(Exception):
    def __init__(self, culprit: str, check: Check, what: str) -> None:
        self.culprit = culprit
        shape = check.options and {"name": check.name, "options": check.options}
        self.trial = Trial(FAILED, f"{what}, on {check.name!r}", shape=shape)


def _checks(task: Task, earlier: Iterable[Trial]) -> list[Check]:
    cases = [(at, case) for at, case in enumerate(task.op.cases) if case.use in ("check", "time")]
    failed_on = [Check(str(t.shape.get("name")), 0, t.shape.get("options")) for t in earlier if t.shape]
    checks = [*(Check(case.name, at, None, case.use == "time") for at, case in cases), *task.shapes, *failed_on]
    return list({check.name: check for check in checks}.values())


def _free_memory(gpu: Gpu) -> float:
    if gpu.device.type != "cuda":
        return torch.inf
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(gpu.device)[0]


class Supervisor:
    """For one device. It works on the caller's thread, so nothing is tested, or timed, while a model runs."""

    def __init__(self, gpu: Gpu, store: Store) -> None:
        self.gpu, self.store = gpu, store
        self._child: Child | None = None
        self._busy = threading.Lock()
        self._idle: threading.Timer | None = None

    def test(self, task: Task, tick: Tick, redo: Collection[str] = ()) -> None:
        """Tries the candidates that have no trial yet, or one whose outcome is in `redo`, and stores each result."""
        with self._turn(partial(tick, 0, 1)):
            if (earlier := self.store.trials().get(task.subject(REFERENCE))) and earlier.outcome in redo:
                self.store.record(task.subject(REFERENCE), None)
            trials = self.store.verdict(task.op, task.dtype).trials
            names = [name for name in names_of(task.op) if name not in trials or trials[name].outcome in redo]
            checks = _checks(task, trials.values())
            for done, name in enumerate(names if REFERENCE not in trials else ()):
                ticks = [partial(tick, done * len(checks) + at, len(names) * len(checks)) for at in range(len(checks))]
                try:
                    if name in task.op.plans:
                        self._precompile(task, name, checks, ticks[0])
                    self.store.record(task.subject(name), self._trial(task, name, zip(checks, ticks, strict=True)))
                except _Failure as failure:
                    self.store.record(task.subject(failure.culprit), failure.trial)
                    self._stop_child()  # a stray write may have reached anything in it
                    if failure.culprit == REFERENCE:
                        return

    def close(self) -> None:
        """Ends the child, unless it is at work."""
        if self._busy.acquire(blocking=False):
            try:
                self._stop_child()
            finally:
                self._busy.release()

    @contextmanager
    def _turn(self, tick: Callable[[], None]) -> Iterator[None]:
        """Waits until no other thread or process is testing this device."""
        while not self._busy.acquire(timeout=POLL_SECONDS):
            tick()
        try:
            while True:
                with self.store.locked() as ours:
                    if ours:
                        yield
                        self._let_child_rest()
                        return
                tick()
                time.sleep(POLL_SECONDS)
        except BaseException:
            self._stop_child()
            raise
        finally:
            self._busy.release()

    def _precompile(self, task: Task, name: str, checks: list[Check], tick: Callable[[], None]) -> None:
        """Only saves time. A crash here may be the threads' doing, so blame waits for the single compiles."""
        child = self._running_child(tick)
        request = {"step": "precompile", "name": name, "calls": [task.call(check) for check in checks]}
        try:
            child.ask(request, STEP_SECONDS["precompile"], tick)
        except Lost:
            self._stop_child()
            return
        if complaint := COMPILER_ERROR.search(child.output):  # the binary is cached now, so this would not recur
            raise _Failure(name, Check("its cases"), f"the compiler printed {complaint[0]}")

    def _trial(self, task: Task, name: str, checks: Iterator[tuple[Check, Callable[[], None]]]) -> Trial:
        eager = self.store.verdict(task.op, task.dtype).trials.get("eager", Trial(SKIPPED))
        errors, times, refusal = {}, {}, ""
        for check, tick in checks:
            step = partial(self._step, task, check, tick)
            # An older comfy-kitchen raises for arguments and formats that came later. That is no fault of the card's.
            may_raise = name == "eager" or (name == NATIVE and check.name not in eager.errors)
            try:
                size = step(REFERENCE, "build", **task.call(check))["size"]
                step(name, "compile", may_raise, name=name)
                step(REFERENCE, "reference")
                errors[check.name] = tuple(step(name, "run", may_raise, eager=eager.errors.get(check.name))["error"])
                if check.timed and self.gpu.arch != INTERPRETER:
                    times[size] = tuple(step(name, "time")["time"])
            except Declined as declined:
                refusal = refusal or str(declined)
        return Trial(PASSED if errors else SKIPPED, refusal, errors, times)

    def _step(
        self, task: Task, check: Check, tick: Callable[[], None], culprit: str, step: str, may_raise: bool = False,
        **arguments: Any,
    ) -> dict[str, Any]:  # fmt: skip
        child = self._running_child(tick)
        launches = step != "compile" or culprit not in task.op.plans
        with self.store.in_flight(child.mark if launches else None, task.subject(culprit)):
            try:
                reply = child.ask({"step": step, **arguments}, STEP_SECONDS[step], tick)
            except Lost as lost:
                if lost.status in _KILLED:
                    raise Deferred("the test process was killed") from None
                reply = {"wrong": f"{'the compiler ' * (not launches)}{lost}"}
            wrong = reply.get("wrong") or ("raised" in reply and f"raised {reply['raised']}")
            if not launches and (complaint := COMPILER_ERROR.search(child.output)):
                wrong = f"{wrong}; " * bool(wrong) + f"the compiler printed {complaint[0]}"
            if "declined" in reply:
                raise Declined(reply["declined"])
            if not wrong:
                return reply
            if _NO_MEMORY.search(wrong):
                raise Deferred("out of memory")
            if (may_raise or check.options) and reply.get("faulted") is False:  # a file's shape may be nonsense
                raise Declined(wrong)
            raise _Failure(culprit, check, wrong)

    def _running_child(self, tick: Callable[[], None]) -> Child:
        if self._child and self._child.gone:
            self._stop_child()
        if self._child is None:
            if _free_memory(self.gpu) < MEMORY:
                raise NoRoom(f"less than {MEMORY // 2**30} GiB of GPU memory is free")
            try:
                self._child = Child(self.store.new_mark())
                reply = self._child.ask({"step": "start", "device": str(self.gpu.device)}, STEP_SECONDS["start"], tick)
            except (OSError, Lost) as error:
                reply = {"raised": str(error)}
            if "raised" in reply or self._child is None:
                raise Deferred(f"the test process did not start: {reply['raised']}")
        return self._child

    def _let_child_rest(self) -> None:
        """It stays a while for the next op, unless the model may need the memory that its context takes."""
        if self._idle:
            self._idle.cancel()
        try:
            if self._child and _free_memory(self.gpu) >= 2 * MEMORY:
                self._child.ask({"step": "rest"}, STEP_SECONDS["rest"], lambda: None)
                self._idle = threading.Timer(IDLE_SECONDS, self.close)
                self._idle.daemon = True
                self._idle.start()
                return
        except Lost:
            pass
        self._stop_child()

    def _stop_child(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()
