"""Compiling in children. Threads would gain little: Triton holds the interpreter lock for most of a compile."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ..kernels.gpu import INTERPRETED
from ..kernels.language import triton
from ..kernels.plan import Launch
from .blame import COMPILER_ERROR, shortage, trouble_in_text
from .child import Killed, Lost
from .compiler import packed
from .pool import Ask, Pool

MOST_COMPILERS = 14
RAM_EACH = 2**30  # bytes that must be free for each
RAM_TO_STAY = 16 * 2**30  # with less free, they end at once: a model may be about to load
IDLE_SECONDS = 60
SECONDS_A_BINARY = 300
FEWEST_BINARIES = 4  # that are worth starting children for

_pool = Pool(".children.compiler", SECONDS_A_BINARY)
_idle: threading.Timer | None = None

check_cancel: Callable[[], None] = lambda: None  # noqa: E731 - the host's, which raises to end a wait


class Failure(NamedTuple):
    reason: str
    trouble: str | None  # the machine's, if that explains it. Otherwise it would happen again.


def precompile(launches: Iterable[Launch], tick: Callable[[], None] | None = None) -> None:
    """Only saves time: a launch that fails here fails again in its own `compile`. `tick` may raise to cancel."""
    missing = _missing(launches)
    if len(missing) >= (2 if len(_pool) else FEWEST_BINARIES) and _most() > 1:
        _compile_all(missing, tick or check_cancel)


def failure_to_compile(launches: Iterable[Launch]) -> Failure | None:
    """For a card on which the compiler may abort. Without a failure, Triton's cache has every binary."""
    return next(filter(None, _compile_all(_missing(launches), check_cancel)), None)


def warm_up() -> None:
    """For when binaries will soon be wanted."""
    if not INTERPRETED and (spare := psutil.virtual_memory().available - RAM_TO_STAY) > 0:
        _pool.start(min(_most(), spare // RAM_EACH))
        _rest()


def close() -> None:
    _pool.close()


def _most() -> int:
    affordable = len(_pool) + psutil.virtual_memory().available // RAM_EACH - 2
    return max(1, min(MOST_COMPILERS, os.cpu_count() or 1, affordable))


def _missing(launches: Iterable[Launch]) -> list[tuple[Path, Launch]]:
    """Each with the file that will say that it has been compiled. Triton cannot be asked without compiling it."""
    if INTERPRETED:
        return []
    folder = Path(triton.knobs.cache.dir, f"amd_kernels-{triton.__version__}")
    binaries = ((launch.binary, launch) for launch in launches)
    files = {folder / hashlib.sha256(binary.encode()).hexdigest()[:24]: launch for binary, launch in binaries if binary}
    return [(file, launch) for file, launch in files.items() if not os.path.exists(file)]


def _compile_all(missing: list[tuple[Path, Launch]], tick: Callable[[], None]) -> list[Failure | None]:
    if not missing:
        return []
    try:
        return list(_pool.map(_compile, missing, min(_most(), len(missing)), tick))
    finally:
        _rest()


def _compile(ask: Ask, job: tuple[Path, Launch]) -> Failure | None:
    file, launch = job
    request = {"launch": packed(launch), "cache": str(file.parents[1])}
    try:
        reply, output = ask(request | {"step": "build"})
        complaint = COMPILER_ERROR.search(output)
        if "raised" not in reply:
            ask(request | {"step": "discard" if complaint else "finish"})  # from the cache, it would not complain again
    except Killed as lost:
        return Failure(f"the compiler {lost}", f"the compiler {lost}")
    except Lost as lost:
        return Failure(f"the compiler {lost}", trouble_in_text(str(lost)) or shortage())
    if reason := reply.get("raised") or (complaint and complaint[0]):
        return Failure(reason, reply.get("trouble") or trouble_in_text(output) or shortage())
    with suppress(OSError):
        file.parent.mkdir(exist_ok=True)
        file.touch()
    return None


def _rest() -> None:
    global _idle
    if _idle:
        _idle.cancel()
    _idle = threading.Timer(IDLE_SECONDS if psutil.virtual_memory().available > RAM_TO_STAY else 0, close)
    _idle.daemon = True
    _idle.start()
