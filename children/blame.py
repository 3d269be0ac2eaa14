"""Telling the machine's trouble from a kernel's own. What is the machine's says nothing about the next try."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress

import psutil

LEAST_RAM, LEAST_DISK = 2**28, 2**25  # bytes, below which any failure may be the machine's

COMPILER_ERROR = re.compile(r"\berror:.{0,200}")  # Triton 3.8 and 3.9 can print one and still return a binary

_NO_MEMORY = re.compile(
    r"out of memory|OutOfMemory|MemoryError|ALLOC_FAILED|bad_alloc|not enough memory|(can't|cannot|unable to) alloc"
    r"|allocation (still )?failed|failed to map segment|paging file",
    re.IGNORECASE,
)
_NO_HANDLES = re.compile(r"Too many open files|Resource temporarily unavailable|can't start new thread")
_NO_MEANS = re.compile(
    rf"{_NO_HANDLES.pattern}|No space left|quota exceeded|File too large|Permission denied|Input/output error"
    r"|Failed to find C compiler|linker .* not found"
    r"|\[Errno \d+\]|\[WinError \d+\]|error code -(1|2|9|15)\b"
)
_GPU_FAULT = re.compile(
    r"memory access fault|illegal (memory access|address|instruction)|misaligned address", re.IGNORECASE
)
# A kernel's source can raise none of these. The C compiler, which builds only Triton's launcher, raises the last.
_MACHINES = (MemoryError, OSError, ImportError, subprocess.SubprocessError)


def causes(error: BaseException) -> Iterator[BaseException]:
    """From the error itself to the first one."""
    link: BaseException | None = error
    while link is not None:
        yield link
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)


def summary(error: BaseException) -> str:
    """One line. Triton puts its source first and the message last; torch puts advice after the message."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1 if hasattr(error, 'src') else 0][:200]}"


def trouble_in_text(text: str) -> str | None:
    """The machine's trouble that a message names, if any."""
    if _NO_MEMORY.search(text):
        return "out of memory"
    return next((line.strip()[:200] for line in text.splitlines() if _NO_MEANS.search(line)), None)


def trouble_in(error: BaseException) -> str | None:
    for cause in causes(error):
        if trouble := trouble_in_text(f"{type(cause).__name__}: {cause}"):
            return trouble
    return summary(error) if isinstance(error, _MACHINES) else None


def passes_by_itself(text: str) -> bool:
    """Whether it names trouble that needs no repair."""
    return bool(_NO_MEMORY.search(text) or _NO_HANDLES.search(text))


def shortage() -> str | None:
    """What the machine is short of at this moment. Programs that run out often die without saying why."""
    if psutil.virtual_memory().available < LEAST_RAM:
        return "out of memory"
    with suppress(OSError):
        if shutil.disk_usage(tempfile.gettempdir()).free < LEAST_DISK:
            return "the disk is full"
    return None


def names_a_fault(text: str) -> bool:
    return bool(_GPU_FAULT.search(text))
