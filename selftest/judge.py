"""Whether a result is right."""

import torch

from ..kernels.problems import Encode, Linear, Problem, Rows
from ..ops.accuracy import Error, acceptable
from ..ops.op import Op


def _sane(problem: Problem, levels: int = 0) -> Error:
    """Well above any honest rounding of this problem, and well below garbage."""
    rows = problem.rows if isinstance(problem, Linear) else problem
    levels = levels or (rows.levels if isinstance(rows, Rows) else 0)
    rms = 0.15 if isinstance(problem, Encode) else max(0.02, 2 / levels if levels else 0)
    return Error(rms, 8 * rms, 0.0)


def wrongness(op: Op, name: str, problem: Problem, error: Error, eager: Error | None) -> str | None:
    """Ours must meet the accuracy rule. The others need only be sane, as must ours where eager sets no bar."""
    if name not in op.plans:
        bar = _sane(problem, op.stock_levels)
    else:
        bar = eager if eager and not op.stock_levels else _sane(problem)
    if acceptable(error, bar, problem.workload()[0], op.tolerance):
        return None
    if error.worst == torch.inf:
        return "returned NaN, or the wrong shape"
    return f"returned wrong numbers (error {error.rms:.1e} and at worst {error.worst:.1e}, for a bar of {bar.rms:.1e})"
