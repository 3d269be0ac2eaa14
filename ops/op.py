"""What a row of the table holds."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

from ..kernels.gpu import Gpu
from ..kernels.plan import Plan
from ..kernels.problems import Problem

Call = dict[str, Any]  # keyword arguments, named as the public op names them
Plans = Mapping[str, Callable[[Gpu, Any], Plan]]


@dataclass(frozen=True)
class Case:
    """A call that stands for others.

    `check` and `time` cases together reach every launch config, in little enough memory for the self-test, and a
    `time` case stands for its size class and for neighbours that have none. `bench` cases are full size. `compile`
    cases add rare variants.
    """

    name: str
    build: Callable[..., Call]  # takes a `Sample`, and optionally other sizes by name
    use: Literal["check", "time", "bench", "compile"] = "check"


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    family: str  # the node input that overrides it
    problem: Callable[..., Problem]
    plans: Plans  # our candidates, by name
    cases: tuple[Case, ...]
    # Until they are timed, the first plan goes first, except in these size classes.
    preferred: Mapping[str, str] = field(default_factory=dict)
    # For an op that is not comfy-kitchen's: what stock ComfyUI computes it with, given a backend's name and a call.
    stock: Callable[[str, Call], Callable[..., Any]] | None = None
    other_peers: tuple[str, ...] = ()  # more names that `stock` takes, for the benchmark alone
    needs: str | None = None  # the comfy-kitchen op that `stock` calls, if older releases lack it
    # Before each launch of ours: raises for what shapes and strides do not show, or else returns the problem.
    guard: Callable[[Any], Problem] | None = None
    eager_needs_int_mm: bool = False
    stock_levels: int = 0  # that stock's kernels round the rows to, if they are coarser than ours by design
    # Error allowed on top of the accuracy rule, relative to the result's RMS.
    tolerance: float = 0.0

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.problem).parameters


def timed(build: Callable[..., Call], fewest: int = 1, **options: Any) -> tuple[Case, ...]:
    """Three `time` cases, the last one large, from a `build(sample, rows, **options)`. None fills its tiles."""
    return tuple(case(f"{rows} rows", build, "time", rows=rows, **options) for rows in (fewest, 301, 2101))


def case(name: str, build: Callable[..., Call], use: Any = "check", **options: Any) -> Case:
    return Case(name, partial(build, **options), use)


def as_tuple(result: Any) -> tuple[Any, ...]:
    """A result that is one value or several."""
    return tuple(result) if isinstance(result, tuple | list) else (result,)
