"""The child process. It does one step at a time, so that the supervisor always knows what is in flight."""

import json
import os
import sys
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..dispatch.candidates import bind, plan_of, problem_of
from ..dispatch.table import OPS
from ..kernels.gpu import gpu_of
from ..kernels.plan import Declined, Launch
from ..kernels.tuning import size_class
from ..ops.accuracy import Error, error_of
from ..ops.op import Call, as_tuple
from ..ops.reference import formula
from ..ops.sample import Sample
from .guards import Guards
from .judge import wrongness
from .timing import Timing, synchronize, time_call

COMPILERS = 8  # threads
BUDGET = 0.03  # seconds for one timing
MOST_TIMINGS = 6
STEADY = 0.05

Reply = dict[str, Any]


class Worker:
    """Each public method is a step. A case takes `build`, `compile`, `reference`, `run` and perhaps `time`."""

    def start(self, device: str) -> Reply:
        gpu = gpu_of(torch.device(device))
        assert gpu is not None
        self._gpu = gpu
        if gpu.device.type == "cuda":
            torch.cuda.set_device(gpu.device)
        torch.zeros(1, device=gpu.device).item()
        return {}

    def precompile(self, name: str, calls: list[dict[str, Any]]) -> Reply:
        """Fills Triton's cache on several threads. Whatever fails here is left for `compile` to find and report."""
        launches: dict[Hashable, Launch] = {}
        for call in calls:
            with suppress(Exception):
                plan = plan_of(OPS[call["op"]], name, self._gpu, self._call_for(**call))
                launches |= {launch.variant: launch for launch in plan.launches if not plan.risk}
        with ThreadPoolExecutor(min(COMPILERS, os.cpu_count() or 1)) as pool:
            for launch in launches.values():
                pool.submit(launch.compile)
        return {}

    def build(self, op: str, dtype: str, case: int, options: Call) -> Reply:
        self.rest()
        self._op, self._guards = OPS[op], Guards(self._gpu.device)
        self._pristine = self._call_for(op, dtype, case, options)
        self._call = self._guards.around(self._pristine)
        self._problem = problem_of(self._op, self._pristine)
        return {"size": size_class(self._problem.workload()[1])}

    def compile(self, name: str) -> Reply:
        self._name = name
        if name in self._op.plans and (risk := plan_of(self._op, name, self._gpu, self._call).risk):
            raise Declined(risk)
        try:
            self._runner = bind(self._op, name, self._gpu, self._call)
        except Declined as refusal:
            if name in self._op.plans:  # it had a plan, so this is the compiler's doing
                return {"wrong": str(refusal)}
            raise
        return {}

    def reference(self) -> Reply:
        self._exact = formula(self._problem)
        return {}

    def run(self, eager: list[float] | None) -> Reply:
        with self._guards:
            result = self._runner(**self._call)
        synchronize(self._gpu.device)
        if not self._guards.intact():
            return {"wrong": "wrote outside its buffers"}
        if self._name in self._op.plans and (changed := _changed_input(self._pristine, self._call, result)):
            return {"wrong": f"wrote into its input {changed}"}
        error = error_of(self._problem, result, self._exact)
        wrong = wrongness(self._op, self._name, self._problem, error, Error(*eager) if eager else None)
        return {"wrong": wrong} if wrong else {"error": error}

    def time(self) -> Reply:
        del self._exact
        # Whatever else uses the GPU only ever adds time, and one unlucky figure would be kept for good.
        timings = [time_call(lambda: self._runner(**self._call), self._gpu.device, BUDGET)]
        while len(timings) < MOST_TIMINGS and timings[-1].seconds < BUDGET and not _agree(timings):
            timings.append(time_call(lambda: self._runner(**self._call), self._gpu.device, BUDGET))
        timing = min(timings, key=lambda timing: timing.seconds * (1 + timing.noise))
        return {"time": timing} if self._guards.intact() else {"wrong": "wrote outside its buffers"}

    def rest(self) -> Reply:
        """Gives the GPU's memory back."""
        self.__dict__ = {"_gpu": self._gpu}
        torch.cuda.empty_cache()
        return {}

    def answer(self, step: str, **arguments: Any) -> Reply:
        do: Callable[..., Reply] = getattr(self, step)
        try:
            reply = do(**arguments)
            synchronize(self._gpu.device)
        except Declined as refusal:
            return {"declined": str(refusal)}
        except Exception as error:
            first_line = (str(error).strip().splitlines() or [""])[0]
            return {"raised": f"{type(error).__name__}: {first_line[:200]}", "faulted": not self._gpu_answers()}
        return reply

    def _call_for(self, op: str, dtype: str, case: int, options: Call) -> Call:
        """`options` go to the case's builder, except `arguments`, which go into the call that it builds."""
        arguments, sample = options.pop("arguments", {}), Sample(self._gpu.device, getattr(torch, dtype))
        return OPS[op].cases[case].build(sample, **options) | arguments

    def _gpu_answers(self) -> bool:
        """After a GPU fault, every later call fails too."""
        with suppress(Exception):
            synchronize(self._gpu.device)
            return True
        return False


def _agree(timings: list[Timing]) -> bool:
    best, *others = sorted(timings)
    return bool(others) and best.noise < STEADY and others[0].seconds < best.seconds * (1 + STEADY)


def _changed_input(before: Call, after: Call, result: Any) -> str | None:
    """An op that works in place returns the tensors that it may change."""
    returned = {tensor.data_ptr() for tensor in as_tuple(result)}
    for name, tensor in after.items():
        if isinstance(tensor, Tensor) and tensor.data_ptr() not in returned:
            bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
            if not torch.equal(tensor.view(bits), before[name].view(bits)):
                return name
    return None


def _die_quietly() -> None:
    """A crash dialog would hold the process open, and a core dump would take gigabytes."""
    if sys.platform == "win32":
        import ctypes

        ctypes.windll.kernel32.SetErrorMode(3)  # SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def serve(answer: Callable[..., Reply] | None = None) -> None:
    _die_quietly()
    replies = os.dup(1)
    os.dup2(2, 1)  # what compilers print must not pass for a reply
    answer = answer or Worker().answer
    with torch.no_grad():
        for line in sys.stdin.buffer:
            reply = answer(**json.loads(line))
            os.write(replies, b"\n" + json.dumps(reply).encode() + b"\n")
