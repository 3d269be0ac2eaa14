"""What a weight format says about itself."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..kernels.language import source_key, triton
from ..kernels.problems import Weight
from ..kernels.stored import strided_pointers


class Draws(Protocol):
    """Seeded random tensors; see `ops.sample.Sample`."""

    device: torch.device

    def normal(self, *shape: int) -> Tensor: ...
    def near(self, value: float, *shape: int, dtype: torch.dtype = ...) -> Tensor: ...
    def bytes(self, *shape: int, low: int = ..., high: int = ...) -> Tensor: ...
    def codes(self, *shape: int) -> Tensor: ...


class Described(NamedTuple):
    """A layer, by a checkpoint's header."""

    depth: int
    rotation: int = 0  # ConvRot's group size
    options: Mapping[str, Any] = {}  # for the builder of its linear's cases


class Format(str):
    """One way to store a matrix. Kernels take it as a constant, and call its `load` and `store`.

    It is its own name, because Triton prints and serializes a kernel's constants.
    """

    # Storage

    dtypes: tuple[torch.dtype, ...]  # that `Weight.data` may have; a quantizer writes the first
    bits = 8  # of `Weight.data` for each column
    plain = False  # `load` only reads each column's element, so a kernel may do that itself
    rows_together = 1  # whose bytes are mingled, so that a weight can be cut only between such groups
    block = 0  # columns that share a block scale, where the format fixes that
    block_dtype: torch.dtype  # of the block scales that a quantizer writes
    unit = 1.0  # what `load` gives is this many times too small, which the epilogue makes up for
    exact_in_bf16 = True  # whether what `load` gives needs no rounding
    part_dtype = torch.float16  # what rows are split into to meet it: see `kernels.parts`

    # A Triton function that gives a [rows, COUNT] tile before the weight's own scale: int8 or floats. `row` is a
    # column of rows that exist, and `row_ptrs` their starts. Past `COLUMNS`, any finite value.
    load: Any
    # For a `plain` format, a Triton function that gives the address of each row's and column's element.
    pointers: Any = strided_pointers
    # A Triton function that quantizes and stores a tile, for a format that `kernels.encode` writes.
    store: Any

    @property
    def packed(self) -> bool:
        """Whether an element of `Weight.data` is anything but one column."""
        return self.bits != 8

    def columns_in(self, width: int) -> int:
        """How many a row has whose `Weight.data` is this wide."""
        return width * 8 // self.bits

    def check(self, w: Weight) -> None:
        """Raises `ValueError` for shapes that do not fit, and `Declined` for what `load` cannot read."""

    def codes(self, w: Weight) -> Tensor:
        """What `load` stands for, in plain torch: the reference that kernels are judged against."""
        raise NotImplementedError

    def sample(self, s: Draws, rows: int, columns: int) -> Weight:
        """A random weight that keeps the size of the rows it multiplies."""
        raise NotImplementedError

    # Recognising it

    quant_formats: tuple[str, ...] = ()  # ComfyUI's names for it, in a checkpoint and on a layer
    layouts: tuple[str, ...] = ()  # comfy-kitchen's names for it, on a loaded weight
    parameters: tuple[str, ...] = ()  # the fields of the layout's `Params` that `of_layer` reads

    def in_checkpoint(self, width: int, marker: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> Described:
        """From the stored weight's width, the layer's `comfy_quant` settings, and its tensors' shapes by last name."""
        return Described(self.columns_in(width))

    def of_layer(self, data: Tensor, params: Any) -> Weight:
        """From a `QuantizedTensor`'s data and parameters."""
        raise NotImplementedError

    # The ops that a layer calls, by name. The table makes `float_linear` and `fused_gemm` from the format.

    float_linear: str | None = None  # float rows by the stored weight, where stock would dequantize it
    int8_linear: str | None = None  # comfy-kitchen's linear that quantizes the rows to int8
    fused_gemm: str | None = None  # the same for rows that are quantized already, with a fused block's epilogue
    input_quantizer: str | None = None  # what stock rounds the rows with, on a card that multiplies the format itself
    dequantizer: str | None = None  # comfy-kitchen's. Without one, stock's way is `expanded`
    requantizer: str | None = None  # what ComfyUI stores a weight with after merging a LoRA, if the table has it

    def merge_ops(self, rotated: bool = False, row_scales: bool = False) -> tuple[str, ...]:
        """What merging a LoRA calls, the dequantizer first. `row_scales` is for a weight with a scale for each row."""
        return tuple(filter(None, (self.dequantizer, self.requantizer)))

    def dequantizer_for(self, w: Weight) -> str:
        assert self.dequantizer
        return self.dequantizer

    def expanded(self, w: Weight, dtype: torch.dtype) -> Tensor:
        """As stock makes it, for a format that is not comfy-kitchen's."""
        raise NotImplementedError

    def dequantizer_call(self, w: Weight, dtype: torch.dtype) -> dict[str, Any]:
        raise NotImplementedError

    def int8_call(self, input: Tensor, w: Weight, bias: Tensor | None) -> dict[str, Any]:
        """The arguments of `int8_linear`."""
        raise NotImplementedError

    @property
    def cache_key(self) -> str:
        """Triton files a binary on disk under this, so it covers all that a kernel can read from the format."""
        members = (getattr(self, name) for name in dir(self) if name != "cache_key" and not name.startswith("_"))
        read = [member for member in members if isinstance(member, int | float | tuple | triton.JITFunction)]
        return str([self, *(source_key(each) if isinstance(each, triton.JITFunction) else each for each in read)])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Format":
        return self


def size_in(marker: Mapping[str, Any], name: str, default: int) -> int:
    return int(marker[name]) if str(marker.get(name)).isdecimal() else default


def unpack(data: Tensor, bits: int, high_first: bool = False) -> Tensor:
    """Each byte's unsigned fields of `bits` bits, lowest first."""
    shifts = list(range(0, 8, bits))
    if high_first:
        shifts.reverse()
    return torch.stack([data.view(torch.uint8) >> shift & (2**bits - 1) for shift in shifts], -1).flatten(-2)


def block_scales_of(w: Weight) -> Tensor:
    """Raises `ValueError` unless the weight has block scales, and whole blocks."""
    if w.block_scales is None or w.block <= 0 or w.columns % w.block:
        raise ValueError(f"blocks of {w.block} do not divide the {w.columns} columns of {list(w.data.shape)}")
    return w.block_scales


def scale_blocks(values: Tensor, scales: Tensor) -> Tensor:
    """[rows, columns] times [rows, blocks], in place."""
    return values.unflatten(1, (scales.shape[1], -1)).mul_(scales.float()[:, :, None]).flatten(1)
