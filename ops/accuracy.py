"""The accuracy rule: against the fp64 formula, an error of at most eager's own, plus 5% and one rounding."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.problems import Problem
from .reference import meaning

MARGIN = 1.05
IN_PARTS = 1e-5  # the tolerance of an op that takes fp32 to the matrix units, as 16-bit parts


class Error(NamedTuple):
    """Relative to the exact result's RMS. Infinite for a wrong shape, or for a NaN where there should be none."""

    rms: float
    worst: float
    peak: float  # the largest exact value, which sets the size of a rounding there


def error_of(problem: Problem, result: Any, exact: tuple[Tensor, ...]) -> Error:
    """`exact` is the problem's `formula`, taken before any implementation that works in place has run."""
    got = meaning(problem, result)
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in exact]:
        return Error(math.inf, math.inf, 0.0)
    errors = [_error(have, want) for have, want in zip(got, exact, strict=True) if want.numel()]
    return Error(*(max(column) for column in zip(Error(0.0, 0.0, 0.0), *errors, strict=True)))


def _error(have: Tensor, want: Tensor) -> Error:
    difference = (want - have).abs_().nan_to_num_(math.inf, math.inf)
    size = float(want.norm()) or 1.0
    unit = size / math.sqrt(want.numel())
    return Error(float(difference.norm()) / size, float(difference.max()) / unit, float(want.norm(math.inf)) / unit)


def acceptable(error: Error, eager: Error, dtype: torch.dtype, tolerance: float = 0.0) -> bool:
    """The RMS holds the rule. The worst element, which varies more by chance, catches a few stray values."""
    allowed = torch.finfo(dtype).eps / 2 + tolerance
    return (
        error.rms <= MARGIN * eager.rms + allowed
        and error.worst <= 2 * (MARGIN * eager.worst + allowed * error.peak)
        and math.isfinite(error.worst)
    )
