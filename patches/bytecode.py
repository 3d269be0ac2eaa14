"""The names in a function's bytecode, with those of its lambdas and comprehensions."""

import dis
from collections.abc import Iterator
from functools import cache
from types import CodeType


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def names_in(code: CodeType) -> set[str]:
    """Its globals and attributes."""
    return {name for part in _with_nested(code) for name in part.co_names}


@cache
def strings_in(code: CodeType) -> set[str]:
    """Any of them may be a name for `getattr`."""
    return {text for part in _with_nested(code) for text in part.co_consts if isinstance(text, str)}


@cache
def global_paths(code: CodeType) -> list[list[str]]:
    """Its dotted global names, such as `F.silu`."""
    paths: list[list[str]] = []
    for part in _with_nested(code):
        path: list[str] = []
        for step in dis.get_instructions(part):
            if step.opname == "LOAD_GLOBAL":
                paths.append(path := [step.argval])
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                path = []
    return paths
