"""Timing one case of one op."""

import statistics
import timeit
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

import comfy_kitchen
import torch
import triton
from torch import Tensor

from ..dispatch import backend
from ..dispatch.candidates import NATIVE, bind, kitchen_runner, plan_of
from ..dispatch.decide import decision_for
from ..dispatch.scope import Scope, Setting
from ..kernels.gpu import Gpu, gpu_of
from ..kernels.plan import Declined
from ..ops.op import Call, Case, Op, as_tuple
from ..ops.sample import Sample
from ..selftest.timing import time_call

REPEATS = 15


def machine() -> dict[str, str]:
    versions = {"torch": torch.__version__, "Triton": triton.__version__, "comfy-kitchen": version("comfy-kitchen")}
    return {"GPU": torch.cuda.get_device_name(), **versions}


def _milliseconds(call: Callable[[], object], wall: bool) -> float:
    """GPU time is the median between two events, with the cache flushed before each call."""
    if wall:
        return time_call(call, torch.device("cuda")).seconds * 1e3
    call()
    cache = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    for start, end in events:
        # One flush, as in `triton.testing.do_bench`, is too short to hide a slow CPU's time to make the call.
        for _ in range(12):
            cache.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events)


def _tensors(result: Any) -> Iterable[Tensor]:
    return (x for x in as_tuple(result) if isinstance(x, Tensor))


def _peer(op: Op, name: str, call: Call, wall: bool) -> float | None:
    try:
        # "triton" is comfy-kitchen's here. For the others, `bind` also knows what must not be tried on this GPU.
        runner = kitchen_runner(op, name, call) if name == "triton" else bind(op, name, _gpu(), call)
        if op.stock:
            return _milliseconds(lambda: runner(**call), wall)
        with comfy_kitchen.use_backend(name):
            return _milliseconds(backend.public_call(op, call), wall)
    except (Declined, torch.OutOfMemoryError, triton.TritonError):  # a peer may not compile for this GPU
        return None


def _gpu() -> Gpu:
    gpu = gpu_of(torch.device("cuda", torch.cuda.current_device()))
    assert gpu is not None
    return gpu


def measure(op: Op, case: Case, dtype: torch.dtype, wall: bool, kitchen_triton: bool) -> dict[str, Any]:
    call = case.build(Sample(_gpu().device, dtype))
    row: dict[str, Any] = {"op": op.name, "case": case.name}
    backend.unregister()
    if kitchen_triton:
        comfy_kitchen.enable_backend("triton")
    names = (NATIVE, "eager", *op.other_peers, *["triton"] * kitchen_triton)
    peers = {name: ms for name in names if (ms := _peer(op, name, call, wall)) is not None}
    backend.register()

    with Scope(Setting(kernel="triton")).active():
        try:
            risk = plan_of(op, next(iter(op.plans)), _gpu(), call).risk
        except Declined:
            risk = None
        if risk or (decision := decision_for(op, call)).implementation not in op.plans:
            return row | {"skipped": risk or decision.reason}
        public = backend.public_call(op, call)
        row["ms"] = _milliseconds(public, wall)
        decision_seconds = min(timeit.repeat(lambda: decision_for(op, call), number=100, repeat=30)) / 100
        torch.cuda.reset_peak_memory_stats()
        result = public()
        temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    if peers:
        best = min(peers, key=peers.__getitem__)
        row |= {"best peer": best, "peer ms": peers[best], "speed-up": peers[best] / row["ms"], "peers ms": peers}
    inputs = [value for name, value in call.items() if not name.endswith("_out")]
    moved = sum(x.nbytes for x in (*_tensors(inputs), *_tensors(result)))
    source = torch.empty(moved // 32 * 16, dtype=torch.uint8, device="cuda")  # read and written, so half the bytes
    target = torch.empty_like(source)
    row["over a copy"] = row["ms"] / _milliseconds(lambda: target.copy_(source), wall)
    return row | {"temporary MiB": temporary / 2**20, "decision µs": decision_seconds * 1e6}
