"""Compiling the binaries that some work will need, all at once and before it runs."""

from collections.abc import Callable
from contextlib import suppress

from ..children.compilers import precompile
from ..kernels.gpu import INTERPRETED
from .scope import current_scope


def compile_ahead(work: Callable[[], object]) -> None:
    """Calls `work` with our launches left out, and then compiles them side by side.

    Our results are uninitialised memory meanwhile, so `work` must change nothing that outlasts it, and must call no
    other pack's code. It may raise: what it had reached by then is compiled.
    """
    if INTERPRETED:
        return
    dry = current_scope().dry_run()
    with suppress(Exception), dry.active():
        work()
    with suppress(Exception):  # each is compiled at its first call then
        precompile(dry.withheld or ())
