"""`compile --peers`: the machine code of Krea2's main kernels, ours beside that of comfy-kitchen's Triton backend."""

import importlib
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
import triton
from triton.runtime import Autotuner, JITFunction

from ..dispatch.candidates import plan_of
from ..dispatch.table import OPS
from ..display import format_table
from ..kernels.gpu import Gpu
from ..kernels.plan import Declined
from ..ops.op import Call
from ..ops.sample import KREA2_TOKENS, Sample
from .compile_assembly import counted
from .compile_pool import Row, compile_all
from .compile_worker import described, serve_compiler, stand_in

KITCHEN = "kitchen"
# Each op's sizes, beside the length. Rope takes one tensor here, so that every wave runs all of its binary.
SUBJECTS: dict[str, tuple[dict[str, int], ...]] = {
    "apply_rope1": ({},),
    "rms_rope1": ({},),
    "quantize_int8_rowwise": ({"columns": 6144}, {"columns": 16384}),
    "int8_linear": ({"outputs": 6144, "depth": 6144},),
}

Compilation = Callable[[], Any]


def _call(op: str, dtype: str, sizes: dict[str, int]) -> Call:
    return OPS[op].cases[0].build(Sample("meta", getattr(torch, dtype)), rows=KREA2_TOKENS, **sizes)


def _last_kernel(gpu: Gpu, op: str, by: str, call: Call) -> list[tuple[Compilation, Any, dict[str, Any]]]:
    """How to compile the call's last launch, its grid and its options: once for each config of an autotuner."""
    found: list[Any] = []
    compile = JITFunction.run

    def note(kernel: Any, *args: Any, grid: Any, warmup: bool, **named: Any) -> Any:
        tuned = isinstance(kernel, Autotuner)
        function, choices = (kernel.fn, [each.all_kwargs() for each in kernel.configs]) if tuned else (kernel, [{}])
        options = [dict(zip(function.arg_names, args, strict=False)) | named | choice for choice in choices]
        found[:] = [(partial(compile, function, grid=grid, warmup=True, **each), grid, each) for each in options]
        return mock.MagicMock()

    with mock.patch.object(JITFunction, "run", note), mock.patch.object(Autotuner, "run", note):
        if by == KITCHEN:
            backend = importlib.import_module("comfy_kitchen.backends.triton")
            if not hasattr(backend, op):
                raise Declined("this comfy-kitchen has no such Triton kernel")
            getattr(backend, op)(**call)
        else:
            plan_of(OPS[op], by, gpu, call).compile()
    return found


def _compile(gpu: Gpu, op: str, dtype: str, sizes: dict[str, int], by: str, choice: int) -> Row:
    call = _call(op, dtype, sizes)
    compilation, grid, _ = _last_kernel(gpu, op, by, call)[choice]
    compiled = compilation()
    row = described(compiled)
    if row["dot"]:
        return row | {"cost": row["loop"] / row["matrix_in_loop"] if row["matrix_in_loop"] else None}
    threads = math.prod(grid) * compiled.metadata.num_warps * gpu.tuning.lanes
    return row | {"cost": row["instructions"] * threads / call["x"].numel()}


def serve() -> None:
    serve_compiler(_compile)


def _jobs(arches: list[str], dtypes: list[str]) -> Iterator[tuple[Row, str]]:
    """Each with its tile, warps and stages."""
    for arch, dtype, op in product(arches, dtypes, SUBJECTS):
        for sizes, by in product(SUBJECTS[op], (*OPS[op].plans, KITCHEN)):
            with suppress(Declined):
                for choice, (_, _, named) in enumerate(_last_kernel(stand_in(arch), op, by, _call(op, dtype, sizes))):
                    tile = "x".join(
                        str(named[key]) for key in ("M", "N", "K", "block_m", "block_n", "block_k") if key in named
                    )
                    stages = f" s{named['num_stages']}" if tile else ""
                    job = {"arch": arch, "op": op, "dtype": dtype, "sizes": sizes, "by": by, "choice": choice}
                    yield job, f"{tile} w{named.get('num_warps', 4)}{stages}".strip()


def compare(arches: list[str], dtypes: list[str], count: int) -> tuple[Row, str]:
    """As data and as text. The cost is instructions an element, or for a product, loop instructions a matrix op."""
    jobs, configs = zip(*_jobs(arches, dtypes), strict=True)
    results, unsupported = compile_all(".cli.compile_peers", jobs, count)
    rows = [
        job | {"config": config} | result
        for job, config, result in zip(jobs, configs, results, strict=True)
        if job["arch"] not in unsupported
    ]
    names = ("by", "config", "registers", "spills", "occupancy")
    cells = [
        (
            *(row[name] for name in ("arch", "op", "dtype")),
            "x".join(map(str, row["sizes"].values())) or None,
            *map(row.get, names),
            *(counted(row.get(name)) for name in ("loads", "stores")),
            row.get("cost") and f"{row['cost']:.1f}",
            "; ".join(row["faults"]) or None,
        )
        for row in rows
    ]
    header = ("arch", "op", "dtype", "sizes", *names, "loads (bits)", "stores", "cost", "faults")
    return {"triton": triton.__version__, "binaries": rows}, format_table(header, cells)
