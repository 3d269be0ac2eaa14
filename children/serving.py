"""The child's end: it answers each line of its input with one line."""

import gc
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

Reply = dict[str, Any]


def _die_quietly() -> None:
    """A crash dialog would hold the process open, and a core dump would take gigabytes."""
    if sys.platform == "win32":
        import ctypes

        ctypes.windll.kernel32.SetErrorMode(3)  # SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def serve(answer: Callable[..., Reply]) -> None:
    """`answer` takes a request's fields as keyword arguments."""
    gc.freeze()
    gc.enable()
    _die_quietly()
    replies = os.dup(1)
    os.dup2(2, 1)  # what compilers print must not pass for a reply

    def say(reply: Reply) -> None:
        os.write(replies, b"\n" + json.dumps(reply).encode() + b"\n")

    say({"pid": os.getpid()})  # behind a virtual environment's launcher, it is not the process that was started
    with torch.no_grad():
        for line in sys.stdin.buffer:
            say(answer(**json.loads(line)))
