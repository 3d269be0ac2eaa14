"""The self-test inside a running program: on an op's first use, later when it was put off, and again on request."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ..dispatch import decide
from ..dispatch.store import INTERPRETER, Store, store_for
from ..dispatch.verdicts import FAILED, PASSED, SKIPPED
from ..kernels.gpu import Gpu
from ..ops.op import Op
from .results import gpus, krea2_tasks, stored_tasks, usual_dtype
from .supervisor import Deferred, NoRoom, Supervisor, Task, Tick

log = logging.getLogger("comfyui_amd_kernels")

WAIT_SECONDS = 180  # for one op. Longer than any step, so that a hang is blamed rather than waited for again and again.
FIRST_PAUSE, LONGEST_PAUSE = 30, 1800  # seconds before another try, doubling


@dataclass(frozen=True)
class Host:
    """What the program around us offers."""

    new_tick: Callable[[], Tick] = lambda: lambda done, total: None  # shows one wait's progress, and raises to cancel
    busy: Callable[[], bool] = lambda: False  # whether it has work for the GPU


@dataclass
class _Pause:
    reason: str
    seconds: float
    until: float


_host = Host()
_supervisors: dict[Store, Supervisor] = {}
_put_off: dict[tuple[Gpu, Task], str] = {}
_pauses: dict[Gpu, _Pause] = {}
_testing: dict[Gpu, dict[str, Any]] = {}
_again = threading.Lock()  # held by the one thread that tests again


def start() -> None:
    """From now on `auto` tests an op when it first meets it. This itself starts nothing."""
    decide.self_test = _first_use


def stop() -> None:
    decide.self_test = None
    _put_off.clear()
    _pauses.clear()
    _end_children()


def set_host(host: Host) -> None:
    global _host
    _host = host


def status() -> dict[str, Any]:
    """As JSON. It touches neither the GPU nor the disk."""
    return {
        "testing": list(_testing.values()),
        "testing_again": _again.locked(),
        "put_off": [
            {"device": str(gpu.device), "task": str(task), "reason": reason}
            for (gpu, task), reason in list(_put_off.items())
        ],
    }


def catch_up(make_room: Callable[[torch.device], None], expected: Iterable[tuple[Gpu, Task]] = ()) -> None:
    """For a moment when models may be unloaded: tests what was put off, and what a model is expected to need."""
    for gpu, task in dict.fromkeys([*_put_off, *expected]):
        if not store_for(gpu).verdict(task.op, task.dtype).untested:
            _put_off.pop((gpu, task), None)
        elif not _paused(gpu):
            make_room(gpu.device)
            _wait_for(gpu, task, room_was_made=True)


def test_again() -> bool:
    """Repeats every test in the background, while the host is idle. False if that is under way already.

    A candidate that stopped the machine is not repeated.
    """
    if not _again.acquire(blocking=False):
        return False
    threading.Thread(target=_test_all_again, name="amd-kernels-self-test", daemon=True).start()
    return True


def _end_children() -> None:
    for supervisor in list(_supervisors.values()):
        supervisor.close()


def _first_use(gpu: Gpu, op: Op, dtype: torch.dtype) -> str | None:
    if gpu.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "a graph is being captured"
    return _wait_for(gpu, Task(op, dtype))


def _paused(gpu: Gpu) -> bool:
    return gpu in _pauses and time.monotonic() < _pauses[gpu].until


def _wait_for(gpu: Gpu, task: Task, room_was_made: bool = False) -> str | None:
    if _paused(gpu):
        return _put_off.setdefault((gpu, task), _pauses[gpu].reason)
    show, deadline = _host.new_tick(), time.monotonic() + WAIT_SECONDS

    def tick(done: int, total: int) -> None:
        show(done, total)
        if time.monotonic() > deadline:
            raise Deferred(f"it took over {WAIT_SECONDS:g} s")

    log.info("AMD Kernels: testing %s on this GPU, once", task)
    try:
        _test(gpu, task, tick)
    except Deferred as deferral:
        log.warning("AMD Kernels: the test of %s is put off (%s). Stock's kernel runs for now.", task, deferral)
        if room_was_made or not isinstance(deferral, NoRoom):  # finding no room costs nothing
            seconds = min(2 * _pauses[gpu].seconds, LONGEST_PAUSE) if gpu in _pauses else FIRST_PAUSE
            _pauses[gpu] = _Pause(str(deferral), seconds, time.monotonic() + seconds)
        return str(deferral)
    return None


def _test(gpu: Gpu, task: Task, tick: Tick, redo: Collection[str] = ()) -> None:
    def note(done: int, total: int) -> None:
        _testing[gpu] = {"device": str(gpu.device), "task": str(task), "done": done, "total": total}
        tick(done, total)

    supervisor = _supervisors.setdefault(store_for(gpu), Supervisor(gpu, store_for(gpu)))
    try:
        supervisor.test(task, note, redo)
    except Deferred as deferral:
        _put_off[gpu, task] = str(deferral)
        raise
    finally:
        _testing.pop(gpu, None)
    _put_off.pop((gpu, task), None)
    _pauses.pop(gpu, None)


class _Wanted(Exception):
    """The host wants its GPU, or the pack is being uninstalled."""


def _give_way(done: int, total: int) -> None:
    if _host.busy() or decide.self_test is None:
        raise _Wanted


def _test_all_again() -> None:
    try:
        cards = [gpu for gpu in gpus() if gpu.arch != INTERPRETER]
        work = [(gpu, task) for gpu in cards for task in stored_tasks(gpu)] + list(_put_off)
        work = list(dict.fromkeys(work)) or [(gpu, task) for gpu in cards[:1] for task in krea2_tasks(usual_dtype(gpu))]
        while work and decide.self_test:
            if _host.busy():
                time.sleep(0.5)
                continue
            with suppress(_Wanted):
                with suppress(Deferred):  # `status` has the reason
                    _test(*work[0], _give_way, redo=(PASSED, SKIPPED, FAILED))
                del work[0]
        _end_children()
    finally:
        _again.release()
