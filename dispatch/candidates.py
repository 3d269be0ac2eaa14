"""The implementations that could run a call, by name.

    triton, triton-...   ours, one for each of the op's plans
    hip, cuda            comfy-kitchen's native backends
    eager                comfy-kitchen's plain torch kernels
    torch                the formula itself, for linears whose eager kernel needs `torch._int_mm`

comfy-kitchen's own Triton backend is never one of them.
"""

import inspect
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from comfy_kitchen import BackendError, registry
from torch import Tensor

from ..children.blame import shortage, summary, trouble_in
from ..children.compilers import Failure, failure_to_compile
from ..internals.of_kitchen import implementation
from ..internals.of_torch import INT_MM, int_mm
from ..kernels.gpu import Gpu, triton_version
from ..kernels.plan import Declined, Launch, Plan
from ..kernels.problems import Problem
from ..ops.op import Call, Op
from ..ops.reference import formula

Runner = Callable[..., Any]  # takes a call's keyword arguments

NATIVE = "hip" if torch.version.hip else "cuda"
FALLBACKS = ("eager", "torch")
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

_uncompilable: dict[Hashable, Failure] = {}


class Uncompilable(Declined):
    def __init__(self, failure: Failure) -> None:
        super().__init__(
            f"Triton cannot compile it{' just now' if failure.trouble else ''} ({failure.trouble or failure.reason})"
        )
        self.trouble = failure.trouble


@cache
def triton_fault() -> str | None:
    """Why Triton cannot be used, if it cannot."""
    try:
        version = triton_version()
    except Exception as error:  # a broken install raises whatever its loader does
        return f"Triton does not load ({type(error).__name__}: {error})"
    return f"Triton {version[0]}.{version[1]} is older than 3.4" if version < (3, 4) else None


def names_of(op: Op) -> tuple[str, ...]:
    """The op's candidates in this process, in the order they are tested: eager sets the bar for accuracy."""
    native = op.stock is not None or registry.is_available(NATIVE)
    return ("eager", *("torch",) * op.eager_needs_int_mm, *(NATIVE,) * native, *op.plans)


@cache
def _kitchen_parameters(op: Op) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(implementation(op.name, "eager")).parameters)


def name_arguments(op: Op, args: tuple[Any, ...]) -> Call:
    return dict(zip(list(_kitchen_parameters(op))[: len(args)], args, strict=True))


def _describer(op: Op, call: Call) -> Callable[..., Problem]:
    """`op.problem`, made to pass over those arguments of a newer comfy-kitchen that are at their defaults."""
    unknown = [] if op.stock else [name for name in call if name not in op.parameters]
    for name in unknown:
        parameter = _kitchen_parameters(op).get(name)
        if parameter is None or isinstance(call[name], Tensor) or call[name] != parameter.default:
            raise Declined(f"the argument {name} is not one that we know")
    if not unknown:
        return op.problem
    return lambda **call: op.problem(**{name: value for name, value in call.items() if name not in unknown})


def problem_of(op: Op, call: Call) -> Problem:
    return _describer(op, call)(**call)


@cache
def _only_tags(kind: type) -> bool:
    """Whether torch's functions treat a subclass as they treat any tensor."""
    hooks = ("__torch_function__", "__torch_dispatch__")
    return issubclass(kind, Tensor) and all(
        inspect.getattr_static(kind, hook) in [inspect.getattr_static(plain, hook) for plain in PLAIN_TENSORS]
        for hook in hooks
    )


def is_plain(value: Any) -> bool:
    """Whether it is a tensor whose memory holds just what it says. ComfyUI-GGUF's subclass spreads to activations."""
    kind: type = type(value)
    return kind in PLAIN_TENSORS or (_only_tags(kind) and value.shape == value.size())


def _is_tagged(value: Any) -> bool:
    return type(value) not in PLAIN_TENSORS and is_plain(value)


def untagged(call: Call) -> Call:
    """A subclass makes each of its methods slow, and may change some."""
    return {name: value.as_subclass(Tensor) if _is_tagged(value) else value for name, value in call.items()}


def _needs_gradient(call: Call) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in call.values())


def plan_of(op: Op, name: str, gpu: Gpu, call: Call) -> Plan:
    """Checks the call and works out its launches. Nothing is compiled or launched."""
    if fault := triton_fault():
        raise Declined(fault)
    for tensor in call.values():
        if not isinstance(tensor, Tensor):
            continue
        if not is_plain(tensor) or tensor.layout != torch.strided or tensor.is_neg():
            raise Declined(f"a {type(tensor).__name__} that is not plain memory")
        if tensor.device != gpu.device:
            raise Declined("tensors on different devices")
    if _needs_gradient(call):
        raise Declined("our kernels have no gradient")
    return op.plans[name](gpu, problem_of(op, untagged(call)))


def _compile(gpu: Gpu, plan: Plan) -> None:
    """Turns a failure into a refusal. The kernel's own is remembered: trying again would take seconds in every run."""
    variant = tuple(launch.variant for launch in plan.launches)
    failure = _uncompilable.get(variant) or (None if gpu.listed else failure_to_compile(plan.launches))
    if failure is None:
        try:
            return plan.compile()
        except Exception as error:  # Triton's errors have no common base
            failure = Failure(summary(error), trouble_in(error) or shortage())
    if not failure.trouble:
        _uncompilable[variant] = failure
    raise Uncompilable(failure)


def _has_int_mm(gpu: Gpu) -> bool:
    if INT_MM.misfit or not gpu.tuning.torch_int_mm:  # there it can crash the process, so it is not even tried
        return False
    square = torch.zeros(32, 32, dtype=torch.int8, device=gpu.device)
    try:
        int_mm(square, square)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


def kitchen_runner(op: Op, backend: str, call: Call) -> Runner:
    """Any of comfy-kitchen's backends. Eager takes every call, so that its own errors reach the caller."""
    if op.stock:
        try:
            return op.stock(backend, call)
        except BackendError as error:
            raise Declined(str(error)) from None
    if backend != "eager" and not (fit := registry.validate_backend_for_call(backend, op.name, call)).success:
        raise Declined(f"{backend} does not take it ({fit.failed_param}: {fit.failure_reason})")
    return implementation(op.name, backend)


def bind(op: Op, name: str, gpu: Gpu, call: Call, risky: bool = True, withheld: list[Launch] | None = None) -> Runner:
    """The named implementation, ready for calls with these shapes, strides and dtypes.

    Ours is compiled here, unless its launches are to be `withheld`.
    """
    if name in op.plans and any(map(_is_tagged, call.values())):
        runner = bind(op, name, gpu, untagged(call), risky, withheld)
        return lambda **call: runner(**untagged(call))
    if name in op.plans:
        plan, describe = plan_of(op, name, gpu, call), _describer(op, call)
        if plan.risk and not risky:
            raise Declined(plan.risk)
        if withheld is None:
            _compile(gpu, plan)
        else:
            withheld += [launch.withhold() for launch in plan.launches]
        if guard := op.guard:
            return lambda **call: plan(guard(describe(**call)))
        return lambda **call: plan(describe(**call))
    if name == "torch":
        if not op.eager_needs_int_mm:
            raise Declined("eager needs no stand-in")
        describe = _describer(op, call)

        def plain(**call: Any) -> Tensor:
            problem: Any = describe(**call)
            return formula(problem, problem.workload()[0])[0].to(problem.dtype)

        return plain
    if name == NATIVE and _needs_gradient(call):
        raise Declined(f"{NATIVE} has no gradient")
    if name == "eager" and op.eager_needs_int_mm and not _has_int_mm(gpu):
        raise Declined("torch._int_mm does not work on this GPU")
    return kitchen_runner(op, name, call)
