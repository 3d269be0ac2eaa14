"""The smallest kernel that needs all of Triton: its compiler, its C helpers, and the GPU's runtime."""

from torch import Tensor

from .gpu import Gpu
from .language import tl, triton
from .plan import Launch


@triton.jit
def double_kernel(x_ptr: tl.tensor, out_ptr: tl.tensor, SIZE: tl.constexpr) -> None:
    at = tl.arange(0, SIZE)
    tl.store(out_ptr + at, tl.load(x_ptr + at) * 2)


def doubling(gpu: Gpu, x: Tensor, out: Tensor) -> Launch:
    """For contiguous vectors whose length is a power of 2."""
    return Launch(gpu, double_kernel, 1, (x, out), warps=1, SIZE=len(x))
