"""`bench`: our kernels through the public calls, beside their peers and a plain copy of the same bytes."""

import argparse
import importlib
import re
from typing import Any

import torch

from ..dispatch.table import usable_ops
from ..display import BadInput, format_table, progress, show
from ..kernels.gpu import INTERPRETED

# Modules of `benchmarks`.
MODELS = (
    "step",
    "encoding",
    "token",
    "vae",
    "sdxl",
    "template",
    "server",
    "workflows",
    "sweep",
    "clip_vae_sweep",
    "op_sweep",
    "leaks",
    "triton_backend",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", default="", metavar="PATTERN", help="only the ops, servers or workflows that match")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"))
    parser.add_argument(
        "--small", action="store_true", help="the self-test's sizes in wall time, not full size in GPU time"
    )
    parser.add_argument(
        "--kitchen-triton", action="store_true", help="time comfy-kitchen's Triton backend too; it can fault the GPU"
    )
    parser.add_argument("--model", choices=MODELS, help="a model with random weights, or a sweep; most need ComfyUI")


def _cell(value: Any) -> Any:
    return f"{value:.4g}" if isinstance(value, float) else value


def main(args: argparse.Namespace) -> int:
    if INTERPRETED or not torch.cuda.is_available():
        raise BadInput("bench needs a GPU, and TRITON_INTERPRET unset")
    from . import bench_ops

    result: dict[str, Any] = bench_ops.machine()
    try:
        ops = [op for op in usable_ops() if re.search(args.op, op.name)]
    except re.error as error:
        raise BadInput(f"--op {args.op!r} is not a pattern: {error}") from None
    if args.model:
        measure = importlib.import_module(f"..benchmarks.{args.model}", __package__).measure
        result["rows"] = measure(args.op) if args.model in ("server", "workflows") else measure()
    else:
        if not ops:
            raise BadInput(f"no op matches {args.op!r}")
        cases = [(op, case) for op in ops for case in op.cases if case.use == ("time" if args.small else "bench")]
        dtype = getattr(torch, args.dtype)
        result["rows"] = [
            bench_ops.measure(op, case, dtype, args.small, args.kitchen_triton) for op, case in progress("bench", cases)
        ]
    columns = [name for name in dict.fromkeys(name for row in result["rows"] for name in row) if name != "peers ms"]
    table = format_table(columns, ([_cell(row.get(name)) for name in columns] for row in result["rows"]))
    show(
        args.json,
        result,
        ", ".join(f"{name} {value}" for name, value in result.items() if name != "rows") + "\n" + table,
    )
    return int(any(row.get("faults") for row in result["rows"]))
