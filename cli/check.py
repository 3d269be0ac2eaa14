"""`check`: run the self-test, and print what `auto` makes of it."""

import argparse
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from ..children import compilers
from ..dispatch.store import INTERPRETER, dtype_name, store_for
from ..dispatch.table import usable_ops
from ..dispatch.verdicts import OUTCOMES, PASSED, SKIPPED, Verdict
from ..display import BadInput, progress, show
from ..kernels.gpu import Gpu
from ..kernels.problems import FLOATS
from ..selftest.backlog import Backlog
from ..selftest.peers import follow_server
from ..selftest.results import (
    KREA2_OPS,
    choices,
    format_choices,
    format_shapes,
    gpus,
    krea2_tasks,
    shape_errors,
    stored_tasks,
    usual_dtype,
)
from ..selftest.schedule import schedule_for
from ..selftest.task import Task
from ..selftest.toolchain import Trouble, supply
from .checkpoint import Checkpoint, read_checkpoint
from .location import add_location_argument, use_location
from .public_calls import format_calls, krea2_calls

FAILURE, UNFINISHED = 1, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--model", type=Path, metavar="FILE", help="test the ops and shapes of this .safetensors file")
    what.add_argument(
        "--op", action="append", metavar="PATTERN", help="as in '*rope*'; default: all, or with no GPU Krea2's"
    )
    parser.add_argument("--dtype", action="append", choices=[dtype_name(dtype) for dtype in FLOATS])
    parser.add_argument("--device", type=int, default=0, metavar="INDEX", help="which GPU")
    parser.add_argument("--retry", action="store_true", help="also try what failed before, or froze the machine")
    add_location_argument(parser)


def main(args: argparse.Namespace) -> int:
    use_location(args)
    checkpoint = read_checkpoint(args.model) if args.model else None
    if not 0 <= args.device < len(gpus()):
        raise BadInput(f"there is no GPU {args.device}")
    gpu = gpus()[args.device]
    follow_server(gpu)
    tasks = _tasks(gpu, args, checkpoint)
    put_off, trouble = _run(gpu, tasks, OUTCOMES if args.retry else (PASSED, SKIPPED))

    rows, shapes = choices(gpu, tasks), shape_errors(gpu, tasks)
    decided = [t for t in tasks if str(t) not in put_off and "eager" in store_for(gpu).verdict(t.op, t.dtype).trials]
    calls = [] if checkpoint or trouble else krea2_calls(gpu, [task for task in decided if task.op.name in KREA2_OPS])
    failed = any(row["failures"] for row in rows) or any(call["wrong"] for call in calls)
    unknown = checkpoint.unknown.total() if checkpoint else 0
    status = FAILURE if failed or trouble else UNFINISHED if put_off or unknown else 0

    key = store_for(gpu).key
    where = "No GPU: Triton's interpreter, with rows cut to a few" if gpu.arch == INTERPRETER else key["gpu"]
    data: dict[str, Any] = {"machine": key, "model": checkpoint and checkpoint.summary(), "choices": rows}
    text = [f"{where} ({gpu.arch}); torch {key['torch']}; {key['triton']}; {key['kitchen']}"]
    text += [str(checkpoint)] * bool(checkpoint) + [format_choices(rows)]
    text += [format_shapes(shapes)] * bool(shapes) + [format_calls(calls)] * bool(calls)
    text += [f"Not finished: {task}: {reason}" for task, reason in put_off.items()] + [
        _conclusion(status, trouble, unknown)
    ]
    data["trouble"] = trouble and trouble._asdict()
    show(args.json, data | {"shapes": shapes, "calls": calls, "put_off": put_off, "ok": not status}, "\n\n".join(text))
    return status


def _tasks(gpu: Gpu, args: argparse.Namespace, checkpoint: Checkpoint | None) -> list[Task]:
    dtypes = [getattr(torch, name) for name in dict.fromkeys(args.dtype or ())] or [usual_dtype(gpu)]
    if checkpoint:
        return [task for dtype in dtypes for task in checkpoint.tasks(dtype)]
    if gpu.arch == INTERPRETER and not args.op:
        return [task for dtype in dtypes for task in krea2_tasks(dtype)]
    for pattern in args.op or ():
        if not any(fnmatchcase(op.name, pattern) for op in usable_ops()):
            raise BadInput(f"no op is named {pattern!r}. There are: {', '.join(op.name for op in usable_ops())}")
    ops = [op for op in usable_ops() if any(fnmatchcase(op.name, pattern) for pattern in args.op or "*")]
    # A failure in one dtype bars the candidate in all, so it is only cleared by passing in that one.
    earlier = [t for t in stored_tasks(gpu) if t.op in ops and _has_failures(store_for(gpu).verdict(t.op, t.dtype))]
    return list(dict.fromkeys(earlier * args.retry + [Task(op, dtype) for op in ops for dtype in dtypes]))


def _has_failures(verdict: Verdict) -> bool:
    return bool(verdict.failures or verdict.bars)


def _run(gpu: Gpu, tasks: list[Task], redo: tuple[str, ...]) -> tuple[dict[str, str], Trouble | None]:
    """Returns the tasks that could not be finished, with the reason, and what the preflight found."""
    schedule = schedule_for(gpu)
    supply()
    with closing(schedule), closing(compilers), progress("Self-test", total=len(tasks)) as bar:

        def show_progress(done: int, total: int) -> None:
            bar.set_postfix_str((schedule.testing or {}).get("task", ""), refresh=False)
            bar.update(0)

        schedule.run(tasks, show_progress, backlog := Backlog(), redo=redo, finished=lambda task: bar.update())
    busy = (task for task in tasks if schedule.store.is_provisional(task.subject("eager")))
    put_off = dict.fromkeys(map(str, busy), "another program was using the GPU, so the times are not stored")
    return {} if schedule.trouble else put_off | backlog.reasons(), schedule.trouble


def _conclusion(status: int, trouble: Trouble | None, unknown: int) -> str:
    if trouble:
        return f"None of our kernels can run. {trouble.cause} {trouble.remedy}"
    if status == FAILURE:
        return "Something failed. Nothing that failed runs while anything else can; `check --retry` tries it again."
    if unknown:
        return f"Nothing failed, but {unknown} of the model's layers are unknown, and were not tested."
    return "Nothing failed, but some tests are still to run." if status else "Everything passed."
