"""`compile`: every binary that the table's cases lead to on AMD cards, compiled without one."""

import argparse
import os
import random
import re
from collections.abc import Hashable
from itertools import product
from typing import Any, NamedTuple

from ..dispatch.candidates import plan_of, triton_fault
from ..dispatch.store import dtype_name
from ..dispatch.table import OPS
from ..display import BadInput, format_table, progress, show
from ..kernels.plan import Declined, Launch
from ..kernels.problems import FLOATS
from ..ops.op import Op
from .compile_assembly import counted
from .compile_pool import Row, compile_all

TARGETS = ("gfx1030", "gfx1100", "gfx1103", "gfx1151", "gfx1200", "gfx1201", "gfx942")
DTYPES = tuple(map(dtype_name, FLOATS))
WORKER = ".cli.compile_worker"
UNSUPPORTED = "unsupported: eager"


class Job(NamedTuple):
    """A binary, named by the first launch that needs it."""

    arch: str
    op: str
    case: int
    dtype: str
    plan: str
    launch: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument("--arch", metavar="NAME", help=f"default: {' '.join(TARGETS)}", **many)
    parser.add_argument("--op", metavar="NAME", help="ops or families of ops; default: all", **many)
    parser.add_argument("--dtype", choices=DTYPES, help="default: all", **many)
    parser.add_argument("--quick", action="store_true", help="each kernel, tile and format once, not for every op")
    parser.add_argument("--peers", action="store_true", help="set Krea2's main kernels beside comfy-kitchen's")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="compilers at once")


def _ops(names: list[str] | None) -> list[Op]:
    known = sorted({name for op in OPS.values() for name in (op.name, op.family)})
    if unknown := [name for name in names or () if name not in known]:
        raise BadInput(f"{unknown[0]!r} is no op or family. Choose from: {', '.join(known)}")
    return [op for op in OPS.values() if not names or op.name in names or op.family in names]


def _binaries(arches: list[str], ops: list[Op], dtypes: list[str]) -> dict[Job, Launch]:
    from .compile_worker import binary_of, call_of, stand_in

    found: dict[Hashable, tuple[Job, Launch]] = {}
    for op, dtype in progress("Planning", list(product(ops, dtypes))):
        for case, arch, plan in product(range(len(op.cases)), arches, op.plans):
            try:
                launches = plan_of(op, plan, stand_in(arch), call_of(op.name, case, dtype)).launches
            except Declined:  # the server would not compile it either
                continue
            for at, launch in enumerate(launches):
                if binary := binary_of(launch):
                    found.setdefault((arch, binary), (Job(arch, op.name, case, dtype, plan, at), launch))
    return dict(found.values())


def _steps_and_tile(launch: Launch) -> tuple[str, str]:
    """The format counts as a step, and the warps as part of the tile."""
    _, _, _, constants, options = launch.variant
    steps = " ".join(value for _, value in constants if isinstance(value, str) and value)
    tile = "x".join(str(value) for name, value in constants if name in ("M", "N", "K") and value)
    return steps, f"{tile} w{dict(options)['num_warps']}".strip()


def _config(launch: Launch) -> str:
    return " ".join(_steps_and_tile(launch)).strip()


def _one_of_each(binaries: dict[Job, Launch]) -> dict[Job, Launch]:
    """Every kernel on each target, every tile on each generation, and every format and step once, in few binaries."""
    covers = {}
    for job, launch in binaries.items():
        name, (steps, tile) = launch.kernel.__name__, _steps_and_tile(launch)
        covers[job] = {(name, job.arch), (name, job.arch[:5], tile), *((name, step) for step in steps.split())}
    jobs = random.Random(0).sample(list(binaries), len(binaries))  # spreads the choice over the ops and the dtypes
    chosen, missing = {}, set().union(*covers.values())
    while missing:
        job = max(jobs, key=lambda job: len(covers[job] & missing))
        chosen[job] = binaries[job]
        missing -= covers[job]
    return chosen


def _compile(binaries: dict[Job, Launch], count: int) -> tuple[list[Row], set[str]]:
    """A row for each binary, and the targets that this Triton does not know."""
    jobs = sorted(binaries, key=lambda job: job.arch)
    results, unsupported = compile_all(WORKER, [job._asdict() for job in jobs], count)
    rows = [
        {"arch": job.arch, "op": job.op, "case": OPS[job.op].cases[job.case].name, "dtype": job.dtype}
        | {"kernel": binaries[job].kernel.__name__.removesuffix("_kernel"), "config": _config(binaries[job])}
        | result
        for job, result in zip(jobs, results, strict=True)
        if job.arch not in unsupported
    ]
    return rows, unsupported


def _verdict(rows: list[Row]) -> str:
    if not rows:
        return "nothing to compile: eager"
    failed, spilling = (sum(bool(row.get(key)) for row in rows) for key in ("faults", "spills"))
    return f"{'FAILED' if failed else 'ok'}: {len(rows)} binaries, {failed} faulty, {spilling} with spills"


def _format(rows: list[Row], targets: dict[str, str], version: str) -> str:
    names = ("arch", "op", "case", "dtype", "kernel", "config", "registers", "spills", "lds", "occupancy", "loop")
    cells = [
        (
            *map(row.get, names),
            *(counted(row.get(name)) for name in ("loads", "stores", "matrix")),
            f"FAILED: {'; '.join(row['faults'])}" if row["faults"] else "ok",
        )
        for row in sorted(rows, key=lambda row: bool(row["faults"]))
    ]
    table = format_table((*names, "loads (bits)", "stores", "matrix instructions", "result"), cells)
    return f"{table}\n\n{format_table(('arch', f'Triton {version}'), targets.items())}"


def main(args: argparse.Namespace) -> int:
    if fault := triton_fault():
        raise BadInput(fault)
    import triton

    arches = list(dict.fromkeys(arch.partition(":")[0] for arch in args.arch or TARGETS))
    if strange := [arch for arch in arches if not re.fullmatch(r"gfx\d{2,3}[\da-f]", arch)]:
        raise BadInput(f"{strange[0]!r} is not the name of an AMD architecture, such as gfx1151")
    if args.jobs < 1:
        raise BadInput("--jobs must be at least 1")
    if args.peers:
        from .compile_peers import compare

        if args.op or args.quick:
            raise BadInput("--peers takes neither --op nor --quick")
        show(args.json, *compare(arches, args.dtype or ["bfloat16"], args.jobs))
        return 0
    binaries = _binaries(arches, _ops(args.op), args.dtype or list(DTYPES))
    rows, unsupported = _compile(_one_of_each(binaries) if args.quick else binaries, args.jobs)
    targets = {
        arch: UNSUPPORTED if arch in unsupported else _verdict([row for row in rows if row["arch"] == arch])
        for arch in arches
    }
    data = {"triton": triton.__version__, "targets": targets, "binaries": rows}
    show(args.json, data, _format(rows, targets, triton.__version__))
    return int(any(row["faults"] for row in rows))
