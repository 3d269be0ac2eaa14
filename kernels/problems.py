"""What the kernels compute, as plain values. Each public op is one of these with some fields filled in."""

from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ..formats.base import Format

NOMINAL_WIDTH = 4096


class Problem(Protocol):
    def workload(self) -> tuple[torch.dtype, int]:
        """The float type and the number of rows, which together decide what is fastest."""


def _nominal_rows(x: Tensor) -> int:
    """Streaming work goes by bytes, so it is counted in rows of a typical width."""
    return x.numel() // NOMINAL_WIDTH


class Rope(NamedTuple):
    """Each pair of a head's channels times its 2x2 matrix in `freqs`, after an RMS norm if there are `gains`."""

    xs: tuple[Tensor, ...]
    freqs: Tensor
    gains: tuple[Tensor, ...] = ()
    eps: float = 0.0
    split_half: bool = False  # channel i pairs with i + half, not with its neighbour
    rotated: int = 0  # how many leading channels turn; 0 for all
    in_place: bool = False
    outs: tuple[Tensor, ...] = ()  # where the results go, if not to new tensors
    carried: Tensor | None = None  # laid out like the last of `xs`, and moved unchanged to the last of `outs`
    gain_base: float = 0.0  # added to every gain
    # int64 [batch], for one token. The last two `outs` are then whole caches, and it goes to this place on axis 2.
    slots: Tensor | None = None

    def freqs_for(self, x: Tensor) -> Tensor:
        """Interleaved rope ignores positions beyond the end of axis 2, as comfy-kitchen does."""
        if not self.split_half and min(x.ndim, self.freqs.ndim) > 2 and x.shape[2] != 1:
            return self.freqs[:, :, : x.shape[2]] if self.freqs.shape[2] > x.shape[2] else self.freqs
        return self.freqs

    def workload(self) -> tuple[torch.dtype, int]:
        return self.xs[0].dtype, _nominal_rows(self.xs[0])


class Rows(NamedTuple):
    """A pass over the last axis. The steps run in the order of the fields, and each is optional."""

    x: Tensor
    activation: str | None = None  # "gelu_tanh", or with `other`: "swiglu", "situ", "sigmoid", "by_head"
    other: Tensor | None = None  # what a gated activation of x multiplies; for "by_head", one factor a head
    lead: Tensor | None = None  # columns that join the row in front of the activated ones
    finite: bool = False  # NaN becomes 0, and a value beyond fp16's range its largest
    norm: str | None = None  # "rms" or "layer"
    eps: float = 0.0
    gain: Tensor | None = None  # times (gain_base + gain)
    gain_base: float = 0.0
    scale: Tensor | None = None  # times (base + scale)
    base: float = 1.0
    shift: Tensor | None = None
    residual: Tensor | None = None  # in place of a shift, with a row for each token whatever `split` and `index` say
    split: int = 0  # a scale or shift of shape [batch, 2, columns] changes to its second vector at this token
    # int32 [tokens]: which vector each token takes, of a scale or shift of shape [..., vectors, columns]
    index: Tensor | None = None  # type: ignore[assignment]
    rotation: int = 0  # ConvRot group size
    levels: int = 0  # quantize to [-levels, levels] with one scale a row; the result is (codes, scales)
    seed: int = 0  # above 0, round stochastically
    in_place: bool = False  # with `levels`, each row's codes take the first bytes of that row
    out: Tensor | None = None  # where floats go otherwise, if not to a new tensor; it may be x or the residual

    @property
    def spread(self) -> int:
        """How many of x's columns share one of `other`'s."""
        if self.activation != "by_head" or self.other is None:
            return 1
        if not 0 < self.other.shape[-1] <= self.x.shape[-1] or self.x.shape[-1] % self.other.shape[-1]:
            raise ValueError(f"{self.other.shape[-1]} heads do not fit rows of {self.x.shape[-1]}")
        return self.x.shape[-1] // self.other.shape[-1]

    @property
    def addend(self) -> Tensor | None:
        return self.shift if self.residual is None else self.residual

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.x.shape[-1] + (0 if self.lead is None else self.lead.shape[-1]))

    @property
    def dtype(self) -> torch.dtype:
        """Of the result before any quantization, by torch's promotion."""
        return reduce(torch.promote_types, (t.dtype for t in (self.x, self.scale, self.addend) if t is not None))

    def workload(self) -> tuple[torch.dtype, int]:
        return self.x.dtype, _nominal_rows(self.x)


class Weight(NamedTuple):
    """A stored matrix. An element is `code * block scale * scale + offset`, then rotated back."""

    format: "Format"
    data: Tensor
    scale: Tensor | None = None  # one value, or one a row
    block_scales: Tensor | None = None
    block: int = 0  # columns that share a block scale and an offset
    codebook: Tensor | None = None
    offsets: Tensor | None = None  # [columns / block, rows]
    rotation: int = 0
    padding: int = 0  # stored columns at the end of each row that are no part of the matrix

    @property
    def columns(self) -> int:
        """As stored, padding included."""
        return self.format.columns_in(self.data.shape[-1])

    def in_use(self) -> dict[str, Any]:
        """Its fields, for a call. A decision takes time for each, so those that it does without are left out."""
        if self.block or self.padding:
            return self._asdict()
        fields = {"format": self.format, "data": self.data, "scale": self.scale}
        return {**fields, "rotation": self.rotation} if self.rotation else fields


class Epilogue(NamedTuple):
    """What becomes of a GEMM's sums `y`: `residual + gate * (y + low-rank terms + bias)`, rounded once to `dtype`."""

    dtype: torch.dtype
    bias: Tensor | None = None
    residual: Tensor | None = None
    gate: Tensor | None = None
    split: int = 0  # for the gate, as in `Rows`
    swiglu: bool = False  # the gate goes through SiLU, and the result takes its place
    out: Tensor | None = None  # where the result goes otherwise, if not to a new tensor; it may be the residual
    down: Tensor | None = None  # [rank, columns]: a LoRA adds `up @ down` to the weight, once that is rotated back
    up: Tensor | None = None  # [outputs, rank]

    @property
    def destination(self) -> Tensor | None:
        return self.gate if self.swiglu else self.out


class Linear(NamedTuple):
    """`rows @ weight.T`, then the epilogue. A rotated weight stays rotated: `rows` turns to meet it."""

    rows: Rows
    weight: Weight
    epilogue: Epilogue
    row_scales: Tensor | None = None  # with these, `rows.x` holds codes that are quantized already
    # For one row: one or two more weights, stored as the first is. Their outputs follow its own.
    others: tuple[Weight, ...] = ()
    gated: bool = False  # or the result is SiLU of the first weight's outputs, times the second's
    one_pass: bool = False  # fp32 rows are rounded to 16 bits, not split into two 16-bit parts

    @property
    def dtype(self) -> torch.dtype:
        return self.epilogue.dtype

    def workload(self) -> tuple[torch.dtype, int]:
        return self.rows.x.dtype if self.row_scales is None else self.dtype, self.rows.x.shape[:-1].numel()


class Decode(NamedTuple):
    """A weight, expanded."""

    weight: Weight
    dtype: torch.dtype

    def workload(self) -> tuple[torch.dtype, int]:
        return self.dtype, _nominal_rows(self.weight.data)


class Encode(NamedTuple):
    """`x / scale` in a storage format. A format with blocks also gives its block scales."""

    x: Tensor
    format: "Format"
    scale: Tensor | None = None
    noise: Tensor | None = None  # uint8, one an element: round stochastically with these, and write over them
    seed: int = 0  # above 0, round stochastically
    pad: bool = False  # pad both axes to whole blocks
    levels: int = 0  # the result is (codes, scale), and without `scale` the largest value lands on this code

    def workload(self) -> tuple[torch.dtype, int]:
        return self.x.dtype, _nominal_rows(self.x)


FLOATS = (torch.bfloat16, torch.float16, torch.float32)
