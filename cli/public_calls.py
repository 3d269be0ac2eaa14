"""Krea2-shaped calls the way ComfyUI makes them: through comfy-kitchen's public functions, with our backend in."""

from typing import Any

import comfy_kitchen
import torch

from ..dispatch import backend
from ..dispatch.candidates import bind, problem_of
from ..dispatch.scope import Scope
from ..dispatch.store import store_for
from ..dispatch.verdicts import PASSED
from ..display import format_table, progress
from ..kernels.gpu import Gpu
from ..ops.accuracy import Error, error_of
from ..ops.op import Case
from ..ops.reference import formula
from ..ops.sample import Sample
from ..selftest.judge import wrongness
from ..selftest.results import figure
from ..selftest.task import Task


def krea2_calls(gpu: Gpu, tasks: list[Task]) -> list[dict[str, Any]]:
    """For tasks that have their verdict, so that only what passed in the child is launched here."""
    backend.register()
    public = [task for task in tasks if hasattr(comfy_kitchen, task.op.name) and not task.op.stock]
    cases = [(task, case) for task in public for case in task.op.cases if case.name.startswith("Krea2")]
    rows = []
    for task, case in progress("Calls through comfy-kitchen", cases):
        row = {"op": task.op.name, "case": case.name, "ran": None, "error": None, "eager_error": None, "wrong": None}
        try:
            rows.append(row | _call(gpu, task, case))
        except torch.OutOfMemoryError:
            rows.append(row)
        except RuntimeError as error:
            rows.append(row | {"wrong": str(error)})
    return rows


def _call(gpu: Gpu, task: Task, case: Case) -> dict[str, Any]:
    op, call = task.op, case.build(Sample(gpu.device, task.dtype))
    problem = problem_of(op, call)
    exact = formula(problem)
    eager: Error | None = None
    if store_for(gpu).verdict(op, task.dtype).trials["eager"].outcome == PASSED:
        eager = error_of(problem, bind(op, "eager", gpu, call)(**call), exact)
    with Scope().active() as scope:
        error = error_of(problem, getattr(comfy_kitchen, op.name)(**call), exact)
    ran = next((name for served, name in scope.served if served == op.name), None)
    wrong = wrongness(op, ran, problem, error, eager) if ran else "the call did not reach our backend"
    return {"ran": ran, "error": None if wrong else error.rms, "eager_error": eager and eager.rms, "wrong": wrong}


def format_calls(rows: list[dict[str, Any]]) -> str:
    cells = [
        (row["op"], row["case"], row["ran"], figure(row["error"]), figure(row["eager_error"]), _result(row))
        for row in rows
    ]
    return format_table(("comfy_kitchen call", "shape", "ran", "error", "eager's", "result"), cells)


def _result(row: dict[str, Any]) -> str:
    return f"FAILED: {row['wrong']}" if row["wrong"] else "ok" if row["ran"] else "left out: not enough GPU memory"
