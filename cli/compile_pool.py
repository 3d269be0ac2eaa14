"""Children that compile, and the rules that a binary must meet. LLVM ends its process on some errors."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from ..children.blame import COMPILER_ERROR
from ..children.child import Lost
from ..children.pool import Ask, Pool
from ..display import progress
from ..kernels.tuning import tuning_for

MOST_LDS = 65536
SECONDS_A_BINARY = 600

Row = dict[str, Any]


def _faults(arch: str, reply: Row, output: str) -> Iterator[str]:
    if printed := re.search(COMPILER_ERROR.pattern, output, re.IGNORECASE):
        yield printed[0].strip()
    if "raised" in reply:
        yield reply["raised"]
        return
    if reply["lds"] > MOST_LDS:
        yield f"{reply['lds']} bytes of LDS"
    if reply["spills_in_loop"]:
        yield "spills inside a loop"
    if reply["dot"] and not reply["matrix"] and tuning_for(arch).matrix_units:
        yield "a product without matrix instructions"


def compile_all(worker: str, jobs: Sequence[Row], count: int) -> tuple[list[Row], set[str]]:
    """Each job's reply from the module `worker`, with its faults, and the targets that this Triton does not know."""
    unsupported: set[str] = set()

    def compile(ask: Ask, job: Row) -> Row:
        if job["arch"] in unsupported:
            return {}
        try:
            reply, output = ask(job | {"cache": cache})
        except Lost as lost:
            return {"faults": [f"the compiler {lost}"]}
        # Triton 3.9 dropped these. The server gets an exception there, and runs eager.
        if "raised" in reply and job["arch"].startswith("gfx10") and "unsupported target" in output:
            unsupported.add(job["arch"])
        return reply | {"faults": list(_faults(job["arch"], reply, output))}

    # An empty cache: a binary from the disk would not print its errors again.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache,
        closing(Pool(worker, SECONDS_A_BINARY)) as pool,
        closing(pool.map(compile, jobs, count)) as results,
    ):
        return list(progress("Compiling", results, len(jobs))), unsupported
