"""Each public op under `auto` beside stock, by the wall clock, at lengths that no self-test times. Worst first."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import install, uninstall
from ..dispatch import backend
from ..dispatch.candidates import kitchen_runner
from ..dispatch.scope import Scope
from ..dispatch.table import usable_ops
from ..display import progress
from ..kernels.plan import Declined
from ..ops.op import Call, Op
from ..ops.sample import Sample
from ..selftest.timing import time_call
from .choices import in_turns, stock_backends

LENGTHS = (3, 45, 900, 13001)  # rows or tokens


def _stock_call(op: Op, call: Call) -> Callable[[], Any]:
    if not op.stock:
        return backend.public_call(op, call)
    try:
        return partial(kitchen_runner(op, stock_backends()[0], call), **call)
    except Declined:
        return partial(kitchen_runner(op, "eager", call), **call)


def measure_op(op: Op, length: int) -> dict[str, Any] | None:
    """None for an op that has no length, or that stock has no call for."""
    device = torch.device("cuda", torch.cuda.current_device())
    build: Any = [case for case in op.cases if case.use == "time"][2].build  # the large one
    axis = {"rows", "queries"} & set(build.keywords)
    if not axis or op.family == "fusion":
        return None
    call, scope = build(Sample(device, torch.bfloat16), **dict.fromkeys(axis, length)), Scope()

    def ours() -> float:
        backend.register()
        with scope.active():
            return time_call(backend.public_call(op, call), device, 0.01).seconds

    def theirs() -> float:
        backend.unregister()
        return time_call(_stock_call(op, call), device, 0.01).seconds

    seconds, stock_seconds = map(min, in_turns([ours, theirs], 0.08))
    chosen = ", ".join(name for served, name in scope.served if served == op.name)
    return {"op": op.name, "length": length, "auto": chosen, "µs": seconds * 1e6, "speed-up": stock_seconds / seconds}


def measure() -> list[dict[str, Any]]:
    install()
    with torch.inference_mode():
        rows = [measure_op(op, length) for op in progress("Timing", usable_ops()) for length in LENGTHS]
    uninstall()
    return sorted(filter(None, rows), key=lambda row: row["speed-up"])
