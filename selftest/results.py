"""The stored verdicts, as `check`, `report` and the panel show them."""

from collections.abc import Iterable
from typing import Any

import torch

from ..dispatch.store import INTERPRETER, dtype_name, store_for
from ..dispatch.table import usable_ops
from ..dispatch.verdicts import PASSED, SIZES, Ranking
from ..display import format_table
from ..kernels.gpu import INTERPRETED, Gpu, gpu_of
from ..kernels.problems import FLOATS
from .task import Task

KREA2_OPS = (
    "apply_rope",
    "rms_rope",
    "quantize_int8_rowwise",
    "quantize_and_rotate_rowwise",
    "int8_linear",
    "fp8_linear",
)


def gpus() -> list[Gpu]:
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [gpu for device in devices or [torch.device("cpu")] * INTERPRETED if (gpu := gpu_of(device))]


def usual_dtype(gpu: Gpu) -> torch.dtype:
    """ComfyUI's choice. Its list of older cards lacks the smaller RDNA2 ones."""
    older = not gpu.tuning.bf16_dot and gpu.arch not in ("gfx1032", "gfx1033", "gfx1034", "gfx1036")
    return torch.float16 if older else torch.bfloat16


def krea2_tasks(dtype: torch.dtype) -> list[Task]:
    return [Task(op, dtype) for op in usable_ops() if op.name in KREA2_OPS]


def stored_tasks(gpu: Gpu) -> list[Task]:
    stored = {subject[:2] for subject in store_for(gpu).trials()}
    return [Task(op, dtype) for op in usable_ops() for dtype in FLOATS if (op.name, dtype_name(dtype)) in stored]


def choices(gpu: Gpu, tasks: Iterable[Task] | None = None) -> list[dict[str, Any]]:
    """What `auto` picks for each op, dtype and size class, as JSON. By default, for all that has been tested."""
    rows = []
    for task in stored_tasks(gpu) if tasks is None else tasks:
        verdict = store_for(gpu).verdict(task.op, task.dtype)
        timed = {size for trial in verdict.trials.values() for size in trial.times}
        for size in [size for size in SIZES if size in timed] or ["any"]:
            ranked = verdict.fastest_first(size if timed else SIZES[0])
            ours = tuple(name for name, t in verdict.trials.items() if name in task.op.plans and t.outcome == PASSED)
            if gpu.arch == INTERPRETER and ours:
                ranked = Ranking(ours, "passed; the interpreter is not timed")
            choice = ranked.names[0] if ranked.names else None
            errors = verdict.trials[choice].errors.values() if choice and choice in verdict.trials else ()
            rows.append(
                {
                    "op": task.op.name,
                    "dtype": dtype_name(task.dtype),
                    "size": size,
                    "choice": choice,
                    "reason": ranked.reason,
                    "error": max((error[0] for error in errors), default=None),
                    "speedup": ranked.speedup,
                    "seconds": {name: t.times[size][0] for name, t in verdict.trials.items() if size in t.times},
                    "failures": verdict.failures
                    | {name: str(bar.get("reason")) for name, bar in verdict.bars if name not in verdict.failures},
                }
            )
    return rows


def shape_errors(gpu: Gpu, tasks: Iterable[Task]) -> list[dict[str, Any]]:
    """For each of a checkpoint's shapes, the error of every candidate that took it and passed."""
    rows = []
    for task in tasks:
        trials = store_for(gpu).verdict(task.op, task.dtype).trials
        for check in task.shapes:
            errors = {name: t.errors[check.name][0] for name, t in trials.items() if check.name in t.errors}
            rows.append({"op": task.op.name, "dtype": dtype_name(task.dtype), "shape": check.name, "errors": errors})
    return rows


def format_shapes(rows: list[dict[str, Any]]) -> str:
    def passed(row: dict[str, Any]) -> str:
        return ", ".join(f"{name} {figure(error)}" for name, error in row["errors"].items()) or "nothing"

    cells = [(row["op"], row["dtype"], row["shape"], passed(row)) for row in rows]
    return format_table(("op", "dtype", "the model's shape", "passed, with its error"), cells)


def format_choices(rows: list[dict[str, Any]]) -> str:
    cells = [
        (*(row[key] for key in ("op", "dtype", "size", "choice")), figure(row["error"]), _times(row), row["reason"])
        for row in rows
    ]
    failures = {f"FAILED {row['op']}, {name}: {why}": None for row in rows for name, why in row["failures"].items()}
    return "\n".join([format_table(("op", "dtype", "size", "choice", "error", "speed-up", "reason"), cells), *failures])


def figure(error: float | None) -> str | None:
    return None if error is None else f"{error:.1e}"


def _times(row: dict[str, Any]) -> str | None:
    return row["speedup"] and f"{row['speedup']:.2f}x"
