"""Strides as the kernels take them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .plan import Declined, placeholder


def broadcast(name: str, tensor: Tensor, shape: Sequence[int], may_grow: bool = False) -> Tensor:
    """`may_grow` says that torch would enlarge the result to fit the tensor. That is valid, so it is only declined."""
    misfits = [want for have, want in zip(tensor.shape[::-1], shape[::-1], strict=False) if have not in (1, want)]
    if misfits or tensor.ndim > len(shape):
        error = Declined if may_grow and set(misfits) <= {1} else ValueError
        raise error(f"{name} of shape {list(tensor.shape)} does not fit shape {list(shape)}")
    return tensor.expand(*shape)


def steps(tensor: Tensor) -> list[int]:
    """Strides, with 0 for an axis that is never stepped along."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def common_unit(channels: int, *tensors: Tensor) -> int:
    """What the strides of all but the last axis are multiples of. With `channels` in it, no length changes it."""
    return math.gcd(16, channels, *(stride for tensor in tensors for stride in steps(tensor)[:-1]))


def vector_stride(name: str, tensor: Tensor | None, length: int) -> int:
    """The stride of `length` values along any one axis, or 0 for a single value that stands for them all."""
    if tensor is None or tensor.numel() == 1:
        return 0
    if tensor.numel() != length:
        raise ValueError(f"{name} of shape {list(tensor.shape)} must hold one value or {length}")
    if length in tensor.shape:
        return tensor.stride(tensor.shape.index(length))
    if tensor.is_contiguous():
        return 1
    raise Declined(f"{name} is neither contiguous nor a vector")


def before_split(vectors: Tensor | None, split: int) -> tuple[Tensor | None, int]:
    """A modulation's first vectors, and how far on its second ones are. See `Rows.split`."""
    if vectors is None or not split or vectors.ndim != 3 or vectors.shape[1] != 2:
        return vectors, 0
    return vectors[:, :1], vectors.stride(1)


def first_of(vectors: Tensor | None) -> tuple[Tensor | None, int]:
    """The first of [..., vectors, columns], and how far apart they are. See `Rows.index`."""
    return (None, 0) if vectors is None else (vectors[..., :1, :], steps(vectors)[-2])


def count_indexed(index: Tensor, leading: Sequence[int], *tensors: Tensor | None) -> int:
    """How many vectors an index chooses from."""
    counts = {tensor.shape[-2] if tensor.ndim > 1 else 0 for tensor in tensors if tensor is not None}
    if index.shape != tuple(leading[-1:]) or index.ndim != 1 or len(counts) != 1 or 0 in counts:
        shapes = [list(tensor.shape) for tensor in tensors if tensor is not None]
        raise ValueError(
            f"an index of shape {list(index.shape)} does not fit rows {list(leading)} and vectors {shapes}"
        )
    if index.dtype != torch.int32 or not index.is_contiguous():
        raise Declined("an index that is not contiguous int32")
    return counts.pop()


class RowStrides:
    """Tensors with the same leading axes, addressed by row.

    Row `r` of each starts at `r // inner * stride_outer + r % inner * stride_inner`. Two levels cover slices and
    per-batch vectors in place. Anything more tangled sets `tangled`, and is copied by `untangle` before a launch.
    """

    def __init__(self, leading: Sequence[int], **tensors: tuple[Tensor | None, int]) -> None:
        """Each tensor comes with the length of its rows, and may broadcast."""
        self._shapes = [(*leading, columns) for _, columns in tensors.values()]
        views = [
            placeholder((), torch.int8).expand(shape)
            if tensor is None
            else broadcast(name, tensor, shape, may_grow=True)
            for (name, (tensor, _)), shape in zip(tensors.items(), self._shapes, strict=True)
        ]
        levels = _levels(leading, views)
        self.tangled = len(levels) > 2
        if self.tangled:
            views = [placeholder(view.shape, view.dtype) for view in views]
            levels = _levels(leading, views)
        still = (1, [0] * len(views))
        (_, outer), (inner_rows, inner) = [still, still, *levels][-2:]
        self.rows = math.prod(leading)
        self.values = {"rows": self.rows, "inner": inner_rows, "tokens": leading[-1] if leading else 1}
        for at, name in enumerate(tensors):
            self.values[f"stride_{name}_outer"] = outer[at]
            self.values[f"stride_{name}_inner"] = inner[at]
            self.values[f"STRIDE_{name.upper()}"] = views[at].stride(-1)

    def any_columns(self, *names: str) -> dict[str, int | None]:
        """`values`, for a kernel that takes these tensors' column strides at run time. One of each pair is None.

        A transposed tensor's is its length, so only 0 and 1 may be compiled in.
        """
        values: dict[str, int | None] = dict(self.values)
        for name in names:
            stride = self.values[fixed := f"STRIDE_{name.upper()}"]
            values[fixed], values[f"stride_{name}"] = (stride, None) if stride <= 1 else (None, stride)
        return values

    def planned(self, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        """What `untangle` will give, without copying anything."""
        return self.untangle(*(t if t is None or not self.tangled else t.to("meta") for t in tensors))

    def untangle(self, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        if not self.tangled:
            return tensors
        return tuple(
            None if t is None else t.new_empty(shape).copy_(t) for t, shape in zip(tensors, self._shapes, strict=False)
        )


def _levels(leading: Sequence[int], views: list[Tensor]) -> list[tuple[int, list[int]]]:
    """The leading axes as (size, each view's stride), neighbours merged wherever all the views allow it."""
    levels: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(leading):
        strides = [view.stride(axis) for view in views]
        if size > 1 and levels and levels[-1][1] == [stride * size for stride in strides]:
            levels[-1] = (levels[-1][0] * size, strides)
        elif size > 1:
            levels.append((size, strides))
    return levels


def as_matrix(x: Tensor, out: Tensor) -> Tensor:
    """For elementwise work: a view of `x` whose elements, row by row, follow the memory of `out = empty_like(x)`.

    Dense tensors of most shapes come out 256 wide, and so share one compiled kernel.
    """
    if x.stride() == out.stride() or (x.is_contiguous() and out.is_contiguous()):
        columns = math.gcd(256, x.shape[-1] if x.ndim and x.shape[-1] % 16 == 0 else x.numel())
        return x.as_strided((x.numel() // columns, columns), (columns, 1))
    if x.ndim == 2 and out.is_contiguous():
        return x
    raise Declined("a tensor that is neither dense nor a slice of a matrix")
