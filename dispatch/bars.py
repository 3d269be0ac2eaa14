"""A shape that a candidate failed on, which bars it from calls of that shape and from no others."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from ..kernels.problems import Problem

# "sizes" has those of each of the problem's tensors, with None for a length. Also "reason", and the case's "options".
Bar = Mapping[str, Any]


def _shapes(value: Any, path: str = "") -> Iterator[tuple[str, list[int]]]:
    if isinstance(value, Tensor):
        yield path, list(value.shape)
    elif isinstance(value, tuple):
        for name, part in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
            yield from _shapes(part, f"{path}.{name}")


def widths(problem: Problem, longer: Problem) -> dict[str, list[int | None]]:
    """The sizes that two problems of different lengths have in common, but for a leading batch of one."""
    sizes = {}
    for (path, shape), (_, other) in zip(_shapes(problem), _shapes(longer), strict=True):
        common = [size if size == again else None for size, again in zip(shape, other, strict=True)]
        sizes[path] = common[1:] if None in common and common[0] == 1 else common
    return sizes


def applies(bar: Bar, problem: Problem) -> bool:
    shapes = dict(_shapes(problem))
    with suppress(TypeError, AttributeError):  # a damaged entry
        return all(
            path in shapes
            and all(size in (None, has) for size, has in zip(sizes[::-1], shapes[path][::-1], strict=False))
            for path, sizes in bar["sizes"].items()
        )
    return False
