"""The command line. A command is a module of this package with `add_arguments(parser)` and `main(args) -> int`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from ..display import BadInput

COMMANDS = {
    "check": "run the self-test and print what `auto` picks for each op",
    "report": "print what a bug report needs",
    "compile": "compile every kernel for AMD cards, with no card",
    "bench": "time our kernels beside comfy-kitchen's",
}
BAD_INPUT = 2  # as argparse has it
INTERRUPTED = 130


def _set_interpreter(command: str) -> None:
    """Triton and our kernels read this when they are imported."""
    if command == "compile":
        os.environ.pop("TRITON_INTERPRET", None)
    elif command == "check":
        import torch

        if not torch.cuda.is_available():
            os.environ["TRITON_INTERPRET"] = "1"


def _load(command: str) -> ModuleType:
    try:
        _set_interpreter(command)
        return importlib.import_module(f".{command}", __package__)
    except OSError as error:  # torch imports Triton, and survives only its absence
        raise BadInput(f"torch, Triton or comfy-kitchen is broken, and does not load: {error}") from None


def _run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("comfyui_amd_kernels", description="ComfyUI AMD Kernels")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        if argv and argv[0] == name:
            module = _load(name)
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    args = parser.parse_args(argv)
    return int(args.main(args))


def main(argv: Sequence[str]) -> int:
    try:
        return _run(argv)
    except BadInput as error:
        print(error, file=sys.stderr)
        return BAD_INPUT
    except ModuleNotFoundError as error:
        print(f"{error}: run this with the Python that runs ComfyUI", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
