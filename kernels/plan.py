"""A problem's launches, worked out once for its shapes, strides and dtypes and then repeated cheaply.

Making a plan checks the problem and touches no GPU. `compile` is the only step that runs Triton's compiler, so
whatever can fail short of a GPU fault does so before anything is launched.
"""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .gpu import INTERPRETED, Gpu
from .language import source_key
from .problems import FLOATS

_BYTE_FLOATS = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu)


class Declined(Exception):
    """A call that may be valid, but that this implementation does not take. The message says why."""


def require_floats(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.dtype not in FLOATS:
            raise Declined(f"{tensor.dtype} is not fp32, fp16 or bf16")


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Stands for a tensor that the plan allocates when it runs."""
    return torch.empty(shape, dtype=dtype, device="meta")


def allocate(like: Tensor, device: torch.device) -> Tensor:
    """The real tensor for a placeholder. `empty_like` of a meta tensor would take a slow path through Python."""
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2(n: int) -> int:
    """The smallest that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


class _Pointer:
    """All that Triton specialises a tensor argument on, without keeping the tensor alive."""

    def __init__(self, tensor: Tensor) -> None:
        # Triton refuses fp8 pointers on some cards, so kernels take those as bytes.
        self.dtype = torch.uint8 if tensor.dtype in _BYTE_FLOATS else tensor.dtype
        self._misalignment = tensor.data_ptr() % 16
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self._span = (last + 1) * tensor.element_size()

    def data_ptr(self) -> int:
        return self._misalignment

    def ptr_range(self) -> int:
        """Under 2 GiB, AMD uses buffer instructions. A view counts for its own span, not its storage's."""
        return self._span


class Launch:
    """One kernel with everything fixed but its tensors, which are its leading parameters.

    Two parameters are filled in for a kernel that has them: `WIDE`, true when an offset may not fit 32 bits, and
    `first_program`, for a grid that `at_once` cuts into several launches.
    """

    def __init__(
        self,
        gpu: Gpu,
        kernel: Any,
        programs: int,
        tensors: Sequence[Tensor | None],
        *,
        warps: int,
        stages: int = 1,
        waves_per_eu: int = 0,
        at_once: int = 2**31 - 1,
        **values: Any,
    ) -> None:
        self.gpu, self.kernel = gpu, kernel
        self.compiled: Any = None
        self.withheld = False
        self._index = gpu.device.index if gpu.device.type == "cuda" else None
        self._pointers = [None if tensor is None else _Pointer(tensor) for tensor in tensors]
        # Fused multiply-adds are asked for by name: Triton 3.9 announces the end of that default.
        self._options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        if waves_per_eu and gpu.amd:
            self._options["waves_per_eu"] = waves_per_eu
        values["WIDE"] = any(pointer and pointer.ptr_range() >= 2**31 for pointer in self._pointers)
        constants = tuple((name, value) for name, value in values.items() if name.isupper())
        dtypes = tuple(pointer and pointer.dtype for pointer in self._pointers)
        self.variant = (kernel.__name__, gpu, dtypes, constants, tuple(self._options.items()))  # one binary, roughly
        self._parts = []
        for first in range(0, programs, at_once):
            values["first_program"] = first
            rest = tuple(values[name] for name in kernel.arg_names[len(tensors) :])
            self._parts.append(((min(at_once, programs - first), 1, 1), rest))

    @property
    def binary(self) -> str | None:
        """Equal for launches that share a binary, in any process. None for one with nothing to do."""
        if not self._parts:
            return None
        name, _, _, *constants = self.variant
        pointers = [p and (p.dtype, p.data_ptr() == 0, p.ptr_range() < 2**31) for p in self._pointers]
        # What Triton specialises an integer on.
        integers = [
            (value >= 2**31, parameter.do_not_specialize or (value == 1, value % 16 == 0))
            for parameter, value in zip(self.kernel.params[len(pointers) :], self._parts[0][1], strict=True)
            if type(value) is int and not parameter.is_constexpr
        ]
        sources = [source_key(self.kernel), *(getattr(value, "cache_key", None) for value in self._parts[0][1])]
        return repr((name, sources, self.gpu.arch, constants, pointers, integers))

    def build(self) -> Any:
        """Compiles it into Triton's cache, which needs no GPU."""
        grid, rest = self._parts[0]
        source_key(self.kernel)
        return self.kernel.warmup(*self._pointers, *rest, grid=grid, **self._options)

    def compile(self) -> None:
        if INTERPRETED or not self._parts:
            return
        from triton.runtime import driver

        with nullcontext() if self._index is None else torch.cuda.device(self._index):
            self.compiled = self.build()
            self.compiled[1, 1, 1]  # loads the binary, which `run` would not try again after a load that failed
            # Triton's launcher is called as torch.compile calls it: with addresses, and with no profiler hooks. Its
            # inspection of the arguments, and its query to the driver for each tensor, are most of a small launch.
            self._run, self._stream = self.compiled.run, driver.active.get_current_stream
            self._binary = (self.compiled.function, self.compiled.packed_metadata, None, None, None)

    def withhold(self) -> "Launch":
        """From now on, calling it does nothing. Returns a copy that can still be compiled."""
        whole, self._parts, self.withheld = copy.copy(self), [], True
        return whole

    def __call__(self, *tensors: Tensor | None) -> None:
        if INTERPRETED:
            views = [t.view(torch.uint8) if t is not None and t.dtype in _BYTE_FLOATS else t for t in tensors]
            for grid, rest in self._parts:
                self.kernel[grid](*views, *rest)
        elif self._index == torch.cuda.current_device():
            addresses = [t if t is None else t.data_ptr() for t in tensors]
            for grid, rest in self._parts:
                self._run(*grid, self._stream(self._index), *self._binary, *addresses, *rest)
        else:
            with torch.cuda.device(self._index):
                self(*tensors)


class Plan:
    """One that the table names takes `(gpu, problem)`, raising `ValueError` for shapes that do not fit and `Declined`
    for what it does not take. Once compiled, it is called with any problem of the same shapes, strides and dtypes.
    It outlasts the run, so it keeps none of the problem's tensors.
    """

    launches: Sequence[Launch]
    risk: str | None = None  # why it must not run unless the user asks for it

    def compile(self) -> None:
        for launch in self.launches:
            launch.compile()

    def __call__(self, problem: Any) -> Any:
        raise NotImplementedError
