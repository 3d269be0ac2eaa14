"""The self-test inside a running program: before a model loads, on an op's first use, and while the host is idle."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..children import compilers
from ..children.blame import summary
from ..dispatch import decide
from ..kernels.gpu import Gpu
from ..ops import peers as stock
from ..ops.op import Op
from . import peers, room, toolchain
from .background import Background
from .host import Host
from .schedule import SCHEDULES, Schedule, schedule_for
from .task import Task

log = logging.getLogger("comfyui_amd_kernels")

WAIT_SECONDS = 180  # in one prompt, and then the rest of the case that is under way

_host = Host()
_claims: list[object] = []  # one for each thread that wants the GPU to itself
_loads: list[object] = []
_waited: dict[object, float] = {}  # seconds, in the latest prompt
_background = Background(_host, lambda: bool(_claims))


def start() -> None:
    """From now on `auto` tests an op when it first meets it. This itself starts nothing."""
    toolchain.supply()
    if decide.self_test is None:
        stock.current = peers.of_this_process()
    decide.self_test = _first_use


def stop() -> None:
    decide.self_test = None
    set_host(Host())
    clear_the_gpu()
    SCHEDULES.clear()
    compilers.close()
    stock.current = stock.Peers()


def set_host(host: Host) -> None:
    global _host, _background
    _background.stop()
    compilers.check_cancel = host.check_cancel
    _host, _background = host, Background(host, lambda: bool(_claims))


def status() -> dict[str, Any]:
    """As JSON. It touches neither the GPU nor the disk."""
    schedules = list(SCHEDULES.values())
    return {
        "testing": [testing for each in schedules if (testing := each.testing)],
        "testing_again": bool((again := _background.again) and again.state == "running"),
        "again": again and again.status(),
        "put_off": [
            {"device": str(each.gpu.device), "task": name, "reason": reason}
            for each in schedules
            for name, reason in (each.for_idle_times.reasons() | each.for_runs.reasons()).items()
            if not each.trouble
        ],
        "trouble": [
            {"device": str(each.gpu.device), **trouble._asdict()} for each in schedules if (trouble := each.trouble)
        ],
    }


def test_again() -> bool:
    """Repeats every test in the background, while the host is idle. False if that is under way already.

    A candidate that stopped the machine is not repeated.
    """
    return _background.test_again()


def stop_testing_again() -> bool:
    """The verdicts that it has reached stay. False if it was not under way."""
    return _background.stop_testing_again()


def lacks_verdicts(gpu: Gpu, tasks: Iterable[Task]) -> bool:
    return bool(schedule_for(gpu).untested(tasks))


def test_before_load(
    gpu: Gpu, needed: Iterable[Task], make_room: Callable[[], None], likely: Callable[[Gpu], list[Task]] | None = None
) -> None:
    """For a moment when models may be unloaded: tests what a model needs, and what was put off.

    If that takes a child, it also tests what will `likely` be needed next, which saves starting another.
    """
    schedule = schedule_for(gpu)
    if tasks := _worth_waiting_for(schedule, [*needed, *schedule.for_runs]):
        with _holding(_claims):
            make_room()
            _wait_for(schedule, _worth_waiting_for(schedule, [*tasks, *(likely(gpu) if likely else ())]))
    if schedule.has_tested:  # so its binaries are new too
        schedule.has_tested = False
        compilers.warm_up()


@contextmanager
def loading() -> Iterator[None]:
    """Around a load, which counts on all the memory that is free: no child is alive inside."""
    with _holding(_loads), _holding(_claims):
        clear_the_gpu()
        yield


def clear_the_gpu() -> None:
    """Returns once no child holds any of its memory."""
    with _holding(_claims):
        for schedule in list(SCHEDULES.values()):
            schedule.close()


@contextmanager
def _holding(tokens: list[object]) -> Iterator[None]:
    tokens.append(token := object())
    try:
        yield
    finally:
        tokens.remove(token)


def _worth_waiting_for(schedule: Schedule, tasks: list[Task]) -> list[Task]:
    """After a failed preflight, nothing is: it is tried again while the host is idle."""
    if not (untested := schedule.untested(tasks)) or schedule.trouble or toolchain.known_trouble():
        return []
    due = schedule.worth_testing(schedule.for_runs.due(untested))
    if _waited.get(_host.prompt(), -1) < WAIT_SECONDS:
        return due
    for task in due:
        schedule.for_runs.add(task, f"the tests have taken {WAIT_SECONDS:g} s of this prompt")
    return []


def _first_use(gpu: Gpu, op: Op, dtype: torch.dtype) -> str | None:
    """Returns why the op has no verdict yet, if it has none."""
    schedule, task = schedule_for(gpu), Task(op, dtype)
    if trouble := schedule.trouble or toolchain.known_trouble():
        return trouble.cause
    if gpu.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        schedule.for_runs.add(task, "a graph is being captured")
    elif _loads:
        schedule.for_runs.add(task, "a model is loading")
    elif _worth_waiting_for(schedule, [task]):
        with _holding(_claims):
            if schedule.supervisor.has_child or room.has_room(gpu, _host.promised(gpu)):
                _wait_for(schedule, [task])
            else:
                schedule.for_runs.add(task, "the model leaves no GPU memory to spare")
    return schedule.for_runs.reasons().get(str(task))


def _wait_for(schedule: Schedule, tasks: list[Task]) -> None:
    log.info("AMD Kernels: testing %s on this GPU, once", ", ".join(map(str, tasks)))
    peers.publish(schedule.gpu)
    prompt, start = _host.prompt(), time.monotonic()
    before = _waited.get(prompt, 0)
    try:
        schedule.run(tasks, _host.new_progress(), schedule.for_runs, round(WAIT_SECONDS - before))
    except Exception as error:  # a run that stock completes must not end here. ComfyUI's cancel is no `Exception`.
        schedule.for_runs.defer(schedule.untested(tasks), summary(error))
    finally:
        _host.end_progress()
    _waited.clear()
    _waited[prompt] = before + time.monotonic() - start
    for task in () if schedule.trouble else tasks:
        if reason := schedule.for_runs.reasons().get(str(task)):
            log.warning("AMD Kernels: the test of %s is put off (%s). Stock's kernel runs for now.", task, reason)
    if room.has_room(schedule.gpu, _host.promised(schedule.gpu)):
        schedule.let_child_wait()
    else:
        schedule.close()
