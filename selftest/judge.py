"""Whether a result is right."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.problems import Encode, Linear, Problem, Rows
from ..ops.accuracy import Error, acceptable
from ..ops.op import Op


def _sane(problem: Problem, levels: int = 0) -> Error:
    """Well above any honest rounding of this problem, and well below garbage."""
    rows = problem.rows if isinstance(problem, Linear) else problem
    levels = levels or (rows.levels if isinstance(rows, Rows) else 0)
    rms = 0.15 if isinstance(problem, Encode) else max(0.02, 2 / levels if levels else 0)
    return Error(rms, 8 * rms, 0.0)


def pooled(errors: Sequence[Error], exacts: Sequence[tuple[Tensor, ...]]) -> tuple[Error, int]:
    """The error of several draws of one case as if they were one result, and the number of its values."""
    values = sum(tensor.numel() for exact in exacts for tensor in exact)
    if len(errors) == 1:
        return errors[0], values
    sizes = [math.hypot(*(float(tensor.norm()) for tensor in exact)) for exact in exacts]
    typical = math.hypot(*sizes) / math.sqrt(len(sizes)) or 1.0
    scaled = [Error(*(each * size / typical for each in error)) for error, size in zip(errors, sizes, strict=True)]
    rms, worst, peak = zip(*scaled, strict=True)
    if not all(math.isfinite(error.worst) for error in errors):
        return Error(math.inf, math.inf, 0.0), values
    return Error(math.hypot(*rms) / math.sqrt(len(rms)), max(worst), max(peak)), values


def wrongness(
    op: Op, name: str, problem: Problem, error: Error, eager: Error | None, values: float = math.inf
) -> str | None:
    """Ours must meet the accuracy rule. The others need only be sane, as must ours where eager sets no bar.

    Two honest errors over few `values` differ by chance, so the bar rises by four times that spread.
    """
    if name not in op.plans:
        bar = _sane(problem, op.stock_levels)
    else:
        bar = eager if eager and not op.stock_levels else _sane(problem)
    chance = 1 + 4 / math.sqrt(max(values, 1))
    bar = Error(bar.rms * chance, bar.worst * chance, bar.peak)
    if acceptable(error, bar, problem.workload()[0], op.tolerance):
        return None
    if error.worst == torch.inf:
        return "returned NaN, or the wrong shape"
    return f"returned wrong numbers (error {error.rms:.1e} and at worst {error.worst:.1e}, for a bar of {bar.rms:.1e})"
