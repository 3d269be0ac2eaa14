"""The one decision: which implementation runs a call, and why."""

import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.gpu import Gpu, gpu_of
from ..kernels.plan import Declined
from ..kernels.problems import FLOATS, Problem
from ..kernels.tuning import size_class
from ..ops.op import Call, Op
from .bars import Bar, applies
from .candidates import FALLBACKS, NATIVE, PLAIN_TENSORS, bind, is_plain, plan_of, problem_of
from .scope import Decision, Scope, current_scope
from .store import INTERPRETER, store_for
from .verdicts import Ranking, Verdict

log = logging.getLogger("comfyui_amd_kernels")

MOST_DECISIONS = 4096  # a scope forgets them all at this many, so that changing sizes leak nothing

_VALUES = frozenset({bool, int, float, str, tuple, torch.dtype})


class _Known(NamedTuple):
    """What outlasts a run, for one call signature. Planning again would take longer than a VAE's whole decode."""

    dtype: torch.dtype
    rows: int
    ours: dict[Hashable, Decision]  # by the setting and the ranking that led to it


_known: dict[Hashable, _Known] = {}

# Runs the self-test for an op and waits. Returns why it did not finish, if it did not. `selftest.service` sets it.
self_test: Callable[[Gpu, Op, torch.dtype], str | None] | None = None


@lru_cache(maxsize=1024)
def log_once(message: str) -> None:
    log.warning("AMD Kernels: %s", message)


def gpu_for(call: Call) -> Gpu | None:
    """The device of the call's first tensor, if it is one of ours."""
    for value in call.values():
        if isinstance(value, Tensor):
            return gpu_of(value.device)
    return None


def traits_of(x: Tensor) -> tuple[Hashable, ...]:
    """All that a decision depends on in a plain tensor."""
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.requires_grad, x.is_neg()


def _signature(op: Op, call: Call) -> Hashable:
    key: list[Any] = [op, torch.is_grad_enabled(), *call]
    for value in call.values():
        if value is None or (kind := type(value)) in _VALUES:
            key.append(value)
        elif kind in PLAIN_TENSORS:
            key += traits_of(value)
        elif isinstance(value, str):
            key.append(value)
        elif is_plain(value):
            key += (kind, *traits_of(value.as_subclass(Tensor)))
        else:
            key.append(kind if isinstance(value, Tensor) else repr(value))
    return tuple(key)


def decision_for(op: Op, call: Call) -> Decision:
    """The scope's decision for calls like this one. This is on every call's path: `bench` times it."""
    scope, signature = current_scope(), _signature(op, call)
    decision = scope.decisions.get(signature)
    if decision is None:
        if len(scope.decisions) >= MOST_DECISIONS:
            scope.decisions.clear()
        decision = scope.decisions[signature] = decide(op, call, scope, signature)
        scope.served.setdefault((op.name, decision.implementation), decision.reason)
    return decision


def run(op: Op, call: Call) -> Any:
    """For a call on a device of ours, under a setting that is enabled."""
    try:
        return decision_for(op, call).run(**call)
    except Declined as refusal:  # for a value, which a signature does not show; nothing has been launched
        return _without_ours(op, call, current_scope(), refusal).run(**call)


def decide(op: Op, call: Call, scope: Scope, signature: Hashable = None) -> Decision:
    """Raises `ValueError` for shapes that do not fit."""
    gpu, signature = _gpu(call), signature or _signature(op, call)
    kernel = _kernel(op, gpu, scope)
    if part := _part_set_to_eager(op, call, scope):
        return _first_willing(op, call, "eager", Ranking(FALLBACKS, f"{part} is set to eager"))
    if kernel == "eager":
        return _first_willing(op, call, kernel, Ranking(FALLBACKS, "set to eager"))
    try:
        known = _known.get(signature) or _learn(op, gpu, call, signature)
    except Declined as refusal:
        return _without_ours(op, call, scope, refusal)
    ranked = ranking(op, gpu, known.dtype, known.rows, scope)
    if bars := scope.verdicts[op, gpu, known.dtype].bars:
        ranked = _without_barred(ranked, bars, problem_of(op, call))
    if scope.withheld is not None:
        return _first_willing(op, call, kernel, ranked)
    decision = known.ours.get(key := (gpu, kernel, ranked)) or _first_willing(op, call, kernel, ranked)
    if decision.implementation in op.plans:
        known.ours[key] = decision
    return decision


def _without_barred(ranked: Ranking, bars: tuple[tuple[str, Bar], ...], problem: Problem) -> Ranking:
    barred = {name: str(bar.get("reason")) for name, bar in bars if applies(bar, problem)}
    names = tuple(name for name in ranked.names if name not in barred)
    if names[:1] == ranked.names[:1]:
        return ranked._replace(names=names)
    return Ranking(names, f"{ranked.names[0]} failed on this shape: {barred[ranked.names[0]]}")


def _learn(op: Op, gpu: Gpu, call: Call, signature: Hashable) -> _Known:
    known = _Known(*problem_of(op, call).workload(), {})
    with suppress(Declined):  # only for its checks: a native kernel would read past the end of a misfit
        plan_of(op, next(iter(op.plans)), gpu, call)
    if len(_known) >= MOST_DECISIONS:
        _known.clear()
    return _known.setdefault(signature, known)


def ranking(op: Op, gpu: Gpu, dtype: torch.dtype, rows: int, scope: Scope | None = None) -> Ranking:
    """What may run the op at this size in this run, best first. Under `auto` it may wait for the self-test."""
    scope = scope or current_scope()
    key = op, gpu, dtype, size_class(rows)
    return scope.rankings.get(key) or scope.rankings.setdefault(key, _rank(*key, scope))


def ours_leads(op: Op, x: Tensor, rows: int) -> bool:
    """Whether this run prefers one of our plans, for this many rows of x's type on x's device."""
    gpu = gpu_of(x.device)
    return gpu is not None and next(iter(ranking(op, gpu, x.dtype, rows).names), None) in op.plans


def _rank(op: Op, gpu: Gpu, dtype: torch.dtype, size: str, scope: Scope) -> Ranking:
    kernel, reason = _kernel(op, gpu, scope), f"set to {scope.setting.kernel_for(op.family)}"
    if part := _part_set_to_eager(op, {}, scope):
        return Ranking(FALLBACKS, f"{part} is set to eager")
    if kernel == "eager":
        return Ranking(FALLBACKS, reason)
    verdict = _pinned_verdict(op, gpu, dtype, scope)
    return verdict.fastest_first(size) if kernel == "auto" else verdict.ours_first(size, reason)


def _gpu(call: Call) -> Gpu:
    gpu = gpu_for(call)
    assert gpu is not None
    return gpu


def _kernel(op: Op, gpu: Gpu, scope: Scope) -> str:
    kernel = scope.setting.kernel_for(op.family)
    return "triton" if kernel == "auto" and gpu.arch == INTERPRETER else kernel


def _part_set_to_eager(op: Op, call: Call, scope: Scope) -> str | None:
    """A fused step does the work of another family too, and a node's override for that family holds for it."""
    is_adaptive_norm = op.name == "fused_rows" and call.get("norm") and call.get("scale") is not None
    part = "rope" if op.name.startswith("fused_rope") else "adaln" if is_adaptive_norm else ""
    return part if scope.setting.overrides.get(part) == "eager" else None


def stored_verdict(op: Op, gpu: Gpu, dtype: torch.dtype | None, scope: Scope) -> Verdict:
    """Starts no test. A run looks at the disk once, and again only for a verdict that was not complete."""
    store = store_for(gpu)
    if (trials := scope.trials.get(gpu)) and not (verdict := store.verdict(op, dtype, trials)).untested:
        return verdict
    trials = scope.trials[gpu] = store.trials()
    return store.verdict(op, dtype, trials)


def _pinned_verdict(op: Op, gpu: Gpu, dtype: torch.dtype | None, scope: Scope) -> Verdict:
    if (op, gpu, dtype) not in scope.verdicts:
        verdict = stored_verdict(op, gpu, dtype, scope)
        if dtype not in FLOATS:
            verdict = replace(verdict, delay=f"{dtype} is not fp32, fp16 or bf16")
        elif dtype and verdict.untested and self_test and _kernel(op, gpu, scope) == "auto":
            delay = self_test(gpu, op, dtype)
            scope.trials.pop(gpu, None)  # a failure just found holds for the other dtypes too
            verdict = replace(stored_verdict(op, gpu, dtype, scope), delay=f"not tested yet: {delay}")
        for name, reason in verdict.failures.items():
            log_once(f"{name} is not used for {op.name} on this GPU: {reason}")
        scope.verdicts.setdefault((op, gpu, dtype), verdict)
    return scope.verdicts[op, gpu, dtype]


def _without_ours(op: Op, call: Call, scope: Scope, refusal: Declined) -> Decision:
    gpu = _gpu(call)
    kernel = _kernel(op, gpu, scope)
    names = _pinned_verdict(op, gpu, None, scope).fallbacks(native=kernel == "auto")
    decision = _first_willing(op, call, kernel, Ranking(names, str(refusal)))
    log_once(f"{op.name} falls back to {decision.implementation}: {refusal}")
    return decision


def _first_willing(op: Op, call: Call, kernel: str, ranked: Ranking) -> Decision:
    """The first candidate to take the call. If that is not the very first, the first refusal is the reason.

    Stock is the floor: when nothing in the ranking takes it, stock's kernels do, whatever their verdicts.
    """
    refusals = []
    last_resorts = FALLBACKS if kernel == "eager" else (NATIVE, *FALLBACKS)
    for name in dict.fromkeys((*ranked.names, *last_resorts)):
        try:
            runner = bind(op, name, _gpu(call), call, kernel == "triton", current_scope().withheld)
        except Declined as refusal:
            refusals.append(str(refusal))
            continue
        if name not in ranked.names:
            log_once(f"{op.name} runs on {name}, as in stock ComfyUI, because nothing that passed its test takes it")
            return Decision(name, f"nothing else can run it ({ranked.reason})", runner)
        # A native backend declines many calls, and stock passes over it without a word.
        if refusals and name not in op.plans and ranked.names[0] != NATIVE:
            log_once(f"{op.name} falls back to {name}: {refusals[0]}")
            return Decision(name, refusals[0], runner)
        return Decision(name, ranked.reason, runner)
    raise Declined(f"stock cannot run {op.name} either: {'; '.join(refusals)}")
