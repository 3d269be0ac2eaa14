"""The child process. It does one step at a time, so that the supervisor always knows what is in flight."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..children import serving
from ..children.blame import summary, trouble_in
from ..children.serving import Reply
from ..dispatch.bars import widths
from ..dispatch.candidates import Runner, Uncompilable, bind, problem_of
from ..dispatch.table import OPS
from ..kernels.gpu import gpu_of
from ..kernels.plan import Declined
from ..kernels.problems import Problem
from ..kernels.tuning import size_class
from ..ops.accuracy import Error, error_of
from ..ops.op import Call, as_tuple
from ..ops.reference import formula
from ..ops.sample import Sample
from . import toolchain
from .guards import Guards
from .judge import pooled, wrongness
from .peers import set_up_child
from .task import Check
from .timing import TURN, is_busy, synchronize, time_in_turns

# An error says little about a handful of numbers, so a small case is drawn again until it has given this many.
FEWEST_VALUES, MOST_DRAWS = 512, 48
TIMING_TRIES = 2


class _Draw(NamedTuple):
    call: Call
    problem: Problem
    exact: tuple[Tensor, ...]


class Worker:
    """Each public method is a step. A case takes `build`, each candidate's `compile` and `run`, and perhaps `time`."""

    def start(self, device: str, peers: dict[str, Any]) -> Reply:
        set_up_child(peers)
        gpu = gpu_of(torch.device(device))
        assert gpu is not None
        self._gpu = gpu
        if gpu.device.type == "cuda":
            torch.cuda.set_device(gpu.device)
        torch.zeros(1, device=gpu.device).item()
        return {}

    def preflight(self) -> Reply:
        toolchain.supply()
        toolchain.preflight(self._gpu)
        return {}

    def build(self, op: str, dtype: str, check: list[Any]) -> Reply:
        """With the fp64 reference, which then serves every candidate."""
        self.rest()
        self._op, case = OPS[op], Check(*check)
        self._runners: dict[str, Runner] = {}
        sample = partial(Sample, dtype=getattr(torch, dtype))

        def draw(seed: int) -> _Draw:
            call = case.build(self._op, sample(self._gpu.device, seed=seed))
            problem = problem_of(self._op, call)
            return _Draw(call, problem, formula(problem))

        first = draw(0)
        values = max(1, sum(tensor.numel() for tensor in first.exact))
        self._draws = [first, *map(draw, range(1, min(math.ceil(FEWEST_VALUES / values), MOST_DRAWS)))]
        reply: Reply = {"size": size_class(first.problem.workload()[1])}
        if case.options:
            lengths = (case._replace(options={**case.options, "rows": rows}) for rows in (2, 3))
            reply["sizes"] = widths(*(problem_of(self._op, each.build(self._op, sample("meta"))) for each in lengths))
        return reply

    def compile(self, name: str) -> Reply:
        try:
            self._runners[name] = bind(self._op, name, self._gpu, self._draws[0].call, risky=False)
        except Uncompilable as failure:
            return {"raised": str(failure), "trouble": failure.trouble, "faulted": False}
        return {}

    def run(self, name: str, eager: list[float] | None) -> Reply:
        errors = []
        for draw in self._draws:
            guards = Guards(self._gpu.device)
            call = guards.around(draw.call)
            with guards:
                result = self._runners[name](**call)
            synchronize(self._gpu.device)
            if not guards.intact():
                return {"wrong": "wrote outside its buffers"}
            if name in self._op.plans and (changed := _changed_input(draw.call, call, result)):
                return {"wrong": f"wrote into its input {changed}"}
            errors.append(error_of(draw.problem, result, draw.exact))
        error, values = pooled(errors, [draw.exact for draw in self._draws])
        wrong = wrongness(self._op, name, self._draws[0].problem, error, Error(*eager) if eager else None, values)
        return {"wrong": wrong, "in_numbers": True} if wrong else {"error": error}

    def time(self, names: list[str]) -> Reply:
        """The last step of a case: an op that works in place changes the call."""
        call, device = self._draws[0].call, self._gpu.device
        del self._draws
        calls = {name: partial(self._runners[name], **call) for name in names}
        for _ in range(TIMING_TRIES):
            busy = is_busy(device)
            times = time_in_turns(calls, device, announce=_announce)
            if not (busy := is_busy(device) or busy):
                break
        return {"times": times, "busy": busy}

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
            faulted = not self._gpu_answers()
            return {"raised": summary(error), "trouble": trouble_in(error), "faulted": faulted, "whole": str(error)}
        return reply

    def _gpu_answers(self) -> bool:
        """After a GPU fault, every later call fails too."""
        with suppress(Exception):
            synchronize(self._gpu.device)
            return True
        return False


def _announce(name: str) -> None:
    with suppress(OSError):
        os.write(2, f"\n{TURN}{name}\n".encode())


def _changed_input(before: Call, after: Call, result: Any) -> str | None:
    """An op that works in place returns the tensors that it may change."""
    returned = {tensor.data_ptr() for tensor in as_tuple(result)}
    for name, tensor in after.items():
        if isinstance(tensor, Tensor) and tensor.data_ptr() not in returned:
            bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
            if not torch.equal(tensor.view(bits), before[name].view(bits)):
                return name
    return None


def serve() -> None:
    serving.serve(Worker().answer)
