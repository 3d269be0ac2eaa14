"""A convolution's weight as the product reads it: [outputs, taps, channels]. It is borrowed, so each call does this.

A 3x3 kernel on an image upsampled 2x2 meets only 2x2 different pixels. Each of the four positions in a repeated
pixel is therefore a 2x2 convolution of the small image, with its own sums of weights, rounded once: 4/9 of the work.
Such a weight is folded to [2, 2, outputs, 2, 2, channels].
"""

from torch import Tensor

from ..gpu import INTERPRETED, Gpu
from ..language import tl, triton
from ..numerics import index, load, store
from ..plan import Launch, Plan, allocate, cdiv, placeholder
from .layout import aligned, pixel_stride

ROWS, CHUNK = (128, 128) if INTERPRETED else (2, 128)  # outputs and channels of a program


@triton.jit(do_not_specialize=["outputs", "stride_output", "stride_channel"])
def reorder_kernel(
    weight_ptr: tl.tensor, out_ptr: tl.tensor, outputs: tl.tensor, channels: tl.tensor,
    stride_output: tl.tensor, stride_channel: tl.tensor,
    STRIDE_TAP: tl.constexpr, TAPS: tl.constexpr, FOLD: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:  # fmt: skip
    program, chunks = index(tl.program_id(0), WIDE), tl.cdiv(channels, CHUNK)
    output = program // chunks * ROWS + tl.arange(0, ROWS)[:, None]
    channel = program % chunks * CHUNK + tl.arange(0, CHUNK)[None, :]
    live = (output < outputs) & (channel < channels)
    weight_ptr += output * stride_output + channel * stride_channel
    if FOLD:
        taps = ()
        for tap in tl.static_range(9):
            taps = taps + (load(weight_ptr + tap * STRIDE_TAP, live),)  # type: ignore[assignment]
        for phase in tl.static_range(4):
            for folded in tl.static_range(4):
                total = tl.zeros((ROWS, CHUNK), tl.float32)
                for tap in tl.static_range(9):
                    if (tap // 3 + 1 - phase // 2) // 2 * 2 + (tap % 3 + 1 - phase % 2) // 2 == folded:
                        total += taps[tap]
                store(out_ptr + ((phase * outputs + output) * 4 + folded) * channels + channel, total, live)
    else:
        for tap in tl.range(TAPS, loop_unroll_factor=9):
            value = tl.load(weight_ptr + tap * STRIDE_TAP, live)
            tl.store(out_ptr + (output * TAPS + tap) * channels + channel, value, live)


class ReorderPlan(Plan):
    def __init__(self, gpu: Gpu, weight: Tensor, fold: bool) -> None:
        (outputs, channels), taps = weight.shape[:2], weight.shape[2:].numel()
        self.out = placeholder((4 * outputs, 4 * channels) if fold else (outputs, taps * channels), weight.dtype)
        self._tangled, self.launches = pixel_stride(weight) is None, []
        if fold or not (weight.movedim(1, -1).is_contiguous() and weight.data_ptr() % 16 == 0):
            source = placeholder(weight.shape, weight.dtype) if self._tangled else weight
            self.launches = [
                Launch(
                    gpu, reorder_kernel, cdiv(outputs, ROWS) * cdiv(channels, CHUNK), (source, self.out), warps=4,
                    outputs=outputs, channels=channels, stride_output=source.stride(0), stride_channel=source.stride(1),
                    STRIDE_TAP=pixel_stride(source), TAPS=taps, FOLD=fold, ROWS=ROWS, CHUNK=CHUNK,
                )
            ]  # fmt: skip

    def __call__(self, weight: Tensor) -> Tensor:
        if not self.launches:
            return weight
        out = allocate(self.out, weight.device)
        self.launches[0](aligned(weight) if self._tangled else weight, out)
        return out
