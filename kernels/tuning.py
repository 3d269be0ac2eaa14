"""Every number that depends on the architecture."""

import math
from typing import NamedTuple

import torch

# Row counts that end the "small" and "medium" size classes. Verdicts change only here, and after one row.
SMALL_ROWS = 16
MEDIUM_ROWS = 768
LONG_TOKENS = 8192


class Tokens(int):
    """Attention's length. It has one more size class, "long": a video's keys no longer fit the caches."""


def size_class(rows: int) -> str:
    if rows == 1:
        return "single"
    if isinstance(rows, Tokens) and rows > LONG_TOKENS:
        return "long"
    return "small" if rows <= SMALL_ROWS else "medium" if rows <= MEDIUM_ROWS else "large"


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int = 2  # 4 crashes the pipeliner on RDNA
    waves_per_eu: int = 0
    # gfx11 stores a WMMA result 16 bits at a time, unless a transpose regroups it through shared memory first.
    regroup: bool = False
    unroll: int = 1  # a loop without `tl.dot` is not pipelined, so this is what keeps several loads in flight
    transposed: bool = False  # large attention first copies v, with its tiles transposed
    since: tuple[int, int] = (3, 4)  # for a tile among the `other`s: an older Triton fails, or spills in its loop


class Tiles(NamedTuple):
    """A matrix product's tile for each size class but the single row."""

    small: Tile
    medium: Tile
    large: Tile
    # The small tile serves this many. A short prompt is one row of medium tiles: too few programs, and mostly padding.
    few_rows: int = SMALL_ROWS

    def for_rows(self, rows: int) -> Tile:
        tile: Tile = self.small if rows <= self.few_rows else getattr(self, size_class(rows))
        return tile


class RopeTile(NamedTuple):
    """Sized for heads of 128 channels. A program reuses its tokens' matrices for `heads * steps` heads."""

    tokens: int
    heads: int
    steps: int
    warps: int


class ConvTile(NamedTuple):
    m: int
    n: int
    tail: int  # a second, narrower tile beside the first: 96 outputs are 64 and 32, not three quarters of 128
    k: int
    warps: int
    stages: int = 1


class Tuning(NamedTuple):
    """The defaults are the safe ones, for a card that is not listed."""

    name: str = "default"
    lanes: int = 32
    matrix_units: bool = True
    rope: RopeTile = RopeTile(2, 4, 1, 1)
    row_values: int = 48  # fp32 values of a row that one thread keeps in registers
    stream_warps: int = 2  # for encoding and decoding
    stream_values: int = 32  # elements a thread encodes or decodes
    one_row: Tile = Tile(1, 1, 512, 1, 1, unroll=5)  # multiply-adds: matrix units would idle 15 rows of 16
    codebook_unroll: int = 3  # at most, for a weight with a codebook: more spills inside the loop on gfx11 and gfx12
    normed_unroll: int = 1  # with a norm, whose step has twice the loads: 5 take all of RDNA's registers
    int8: Tiles = Tiles(Tile(16, 32, 128, 2), Tile(64, 64, 64, 4), Tile(64, 64, 64, 4))
    other_int8: tuple[Tile, ...] = ()  # for large products, the self-test times the first two that Triton suits
    packed: Tiles = Tiles(Tile(16, 32, 64, 2, 1), Tile(64, 32, 32, 4, 1), Tile(64, 32, 32, 4, 1))
    two_parts: Tiles = packed  # for fp32 rows, whose GEMM holds two sets of sums
    attention: Tile = Tile(32, 16, 0, 8, 1)  # queries by keys, for heads of up to 128 channels
    other_attention: tuple[Tile, ...] = ()
    other_fp16_attention: tuple[Tile, ...] = ()  # fp16 rescales its sums for each tile of keys, so longer ones can win
    attention_widened: Tile = Tile(64, 16, 16, 8, 1)  # k channels at a time: see `widens`. Larger tiles spill
    attention_in_parts: Tile | None = None  # for rows as fp16 parts: fp32 on matrix units, or bf16 without them
    most_masked_keys: int = 16  # in a tile, where each query has its own mask. On AMD, more spill
    conv: tuple[ConvTile, ...] = (ConvTile(64, 64, 0, 32, 4), ConvTile(64, 32, 0, 32, 4))  # fastest first
    other_conv: ConvTile | None = None  # for large layers whose outputs fill it
    conv_fp32: ConvTile = ConvTile(64, 32, 0, 16, 4)
    conv_halves: ConvTile = conv_fp32  # for fp32 on matrix units
    vae_attention: Tile = Tile(64, 64, 32, 4, 1)
    band: int = 8  # row tiles that sweep the weight together
    launch_work: int = 2**38  # multiply-adds in one launch; Windows resets a GPU after 2 s in one kernel
    dot: bool = True  # whether `tl.dot` compiles at all
    bf16_dot: bool = True
    torch_int_mm: bool = True
    int8_gemm_risk: str | None = None

    def can_dot(self, dtype: torch.dtype) -> bool:
        """Whether `tl.dot` on this type is more than scalar multiply-adds."""
        return self.dot and dtype != torch.float32 and (self.bf16_dot or dtype != torch.bfloat16)

    def widens(self, dtype: torch.dtype) -> bool:
        """Whether convolutions and attention multiply this type as fp32, which is exact and keeps its range.

        Without bf16 instructions, a bf16 `tl.dot` converts each operand again in every thread that uses it, and spills.
        """
        return self.dot and dtype == torch.bfloat16 and not self.bf16_dot

    def programs_at_once(self, dtype: torch.dtype, work: int) -> int:
        """For programs of this many multiply-adds. In fp32 each takes several times as long."""
        return math.ceil(self.launch_work / (work * (1 if self.can_dot(dtype) else 8)))


DEFAULT = Tuning()
_SMALL_TILES = Tiles(Tile(16, 32, 32, 4, 1), Tile(32, 32, 32, 4, 1), Tile(32, 32, 32, 4, 1))
RDNA2 = Tuning(
    "rdna2",
    matrix_units=False,
    int8=Tiles(Tile(16, 32, 32, 2), Tile(64, 64, 32, 4), Tile(64, 64, 32, 4)),
    packed=_SMALL_TILES,
    two_parts=_SMALL_TILES,
    attention_in_parts=DEFAULT.attention,
    bf16_dot=False,
    torch_int_mm=False,
    int8_gemm_risk="int8 Triton GEMMs have frozen RDNA2 machines",
)
RDNA1 = RDNA2._replace(name="rdna1", dot=False)
# Few rows keep many workgroups on a WGP, so that one's first loads and last stores hide behind the others' products.
_RDNA_CONV = (
    ConvTile(64, 128, 0, 32, 4), ConvTile(64, 64, 32, 32, 4), ConvTile(64, 64, 0, 64, 4), ConvTile(128, 32, 0, 32, 4),
)  # fmt: skip
RDNA4 = Tuning(
    "rdna4",
    int8=Tiles(Tile(16, 32, 128, 2), Tile(64, 128, 64, 4), Tile(128, 128, 64, 8), few_rows=64),
    other_int8=(Tile(128, 128, 64, 4, since=(3, 6)), Tile(128, 256, 64, 8, since=(3, 6))),
    # With one stage, every wave decodes the weight's tile again. With two, it is decoded once, into shared memory.
    packed=Tiles(DEFAULT.packed.small, Tile(128, 64, 32, 8, 2), Tile(256, 64, 32, 8, 2), few_rows=32),
    two_parts=Tiles(DEFAULT.packed.small, Tile(128, 64, 32, 8, 2), Tile(128, 64, 32, 8, 2), few_rows=64),
    attention=Tile(128, 32, 0, 8, 1, transposed=True),
    other_attention=(Tile(128, 32, 0, 8, 2, transposed=True, since=(3, 7)),),
    other_fp16_attention=(Tile(128, 64, 0, 8, 1, transposed=True, since=(3, 6)),),
    attention_in_parts=Tile(32, 32, 64, 4, 1),
    conv=_RDNA_CONV,
    other_conv=ConvTile(128, 128, 0, 64, 8),  # reported as the best on gfx1201
    conv_halves=ConvTile(128, 32, 0, 16, 4),
    vae_attention=Tile(64, 128, 32, 8, 1),
    launch_work=2**40,
)
RDNA3 = RDNA4._replace(
    name="rdna3",
    int8=RDNA4.int8._replace(
        medium=RDNA4.int8.medium._replace(regroup=True), large=RDNA4.int8.large._replace(regroup=True)
    ),
    other_int8=(
        Tile(128, 128, 64, 4, regroup=True, since=(3, 8)),
        Tile(128, 256, 64, 8, regroup=True, since=(3, 8)),
        Tile(128, 64, 64, 4, regroup=True, since=(3, 6)),
    ),
    attention=Tile(64, 16, 0, 4, 1, transposed=True),
    other_attention=(Tile(64, 16, 0, 4, 2, transposed=True, since=(3, 7)),),
    other_fp16_attention=(Tile(64, 32, 0, 4, 1, transposed=True, since=(3, 8)),),
    attention_in_parts=Tile(32, 16, 64, 4, 1),
    other_conv=ConvTile(128, 128, 0, 32, 8),
)
RDNA3_INTEGRATED = RDNA3._replace(
    name="rdna3-integrated",
    int8=RDNA3.int8._replace(medium=Tile(64, 64, 64, 4, regroup=True)),
    other_int8=(Tile(64, 64, 128, 2, waves_per_eu=1, regroup=True, since=(3, 6)), *RDNA3.other_int8[::2]),
    launch_work=DEFAULT.launch_work,
)
RDNA3_5 = RDNA3._replace(name="rdna3.5", launch_work=2**39)
CDNA = RDNA4._replace(name="cdna", lanes=64, launch_work=2**44)
NVIDIA = Tuning(
    "nvidia",
    int8=Tiles(Tile(16, 32, 512, 4, 3), Tile(64, 64, 128, 4, 4), Tile(128, 128, 128, 4, 3), few_rows=32),
    other_int8=(Tile(128, 128, 128, 8, 3),),
    packed=Tiles(Tile(16, 32, 256, 4, 4), Tile(128, 32, 128, 4, 3), Tile(128, 64, 64, 4, 3)),
    two_parts=Tiles(Tile(16, 32, 128, 4, 3), Tile(64, 64, 64, 4, 3), Tile(64, 64, 64, 4, 3)),
    attention=Tile(64, 64, 0, 4, 3),
    attention_in_parts=Tile(64, 32, 64, 4, 2),
    most_masked_keys=64,
    conv=(
        ConvTile(64, 128, 32, 64, 4, 3),  # a UNet's 320, 640 and 1280 channels have few pixels
        ConvTile(128, 128, 0, 64, 8, 3),
        ConvTile(64, 128, 64, 64, 4, 3),
        ConvTile(128, 64, 32, 32, 4, 4),
        ConvTile(128, 64, 0, 64, 4, 3),
        ConvTile(128, 32, 0, 32, 4, 4),
    ),
    conv_fp32=ConvTile(128, 64, 0, 32, 8, 2),
    conv_halves=ConvTile(128, 64, 0, 32, 4, 3),
    vae_attention=Tile(128, 128, 64, 4, 3),
    band=16,
    codebook_unroll=5,
    normed_unroll=5,
    launch_work=2**44,
)
# These tiles take more shared memory than other NVIDIA cards have.
HOPPER = NVIDIA._replace(
    name="hopper",
    two_parts=NVIDIA.two_parts._replace(large=Tile(64, 128, 64, 4, 3)),
    other_attention=(Tile(128, 128, 0, 8, 3),),
    attention_in_parts=Tile(64, 64, 64, 4, 2),
    conv=(NVIDIA.conv[0], ConvTile(128, 256, 0, 64, 8, 3), *NVIDIA.conv[1:]),
)

# The interpreter's time goes by the number of tiles, not by their size.
_HUGE_TILE = Tile(32, 128, 1024, 4)
_HUGE = Tiles(_HUGE_TILE, _HUGE_TILE, _HUGE_TILE)
_HUGE_CONV = ConvTile(256, 128, 0, 1024, 4)
INTERPRETER = Tuning(
    "interpreter",
    rope=RopeTile(8, 16, 1, 4),
    stream_warps=16,
    one_row=Tile(1, 64, 2048, 4),
    int8=_HUGE,
    packed=_HUGE,
    two_parts=_HUGE,
    attention=Tile(128, 128, 0, 4),
    attention_widened=Tile(128, 128, 128, 4),
    most_masked_keys=128,
    conv=(_HUGE_CONV,),
    conv_fp32=_HUGE_CONV,
    conv_halves=_HUGE_CONV,
)

# The first prefix that matches wins.
BY_PREFIX = {
    "gfx101": RDNA1,
    "gfx103": RDNA2,
    "gfx1103": RDNA3_INTEGRATED,
    "gfx110": RDNA3,
    "gfx115": RDNA3_5,
    "gfx120": RDNA4,
    "gfx908": CDNA,
    "gfx90a": CDNA,
    "gfx94": CDNA,
    "gfx95": CDNA,
    "gfx9": RDNA1._replace(name="gcn", lanes=64),
    "sm_7": DEFAULT,
    "sm_90": HOPPER,
    "sm_": NVIDIA,
    "interpreter": INTERPRETER,
}

# By whole names: a new member of a known family gets its tiles, but an older compiler may abort on it.
LISTED = frozenset(
    [f"gfx{number}" for number in (*range(1030, 1037), *range(1100, 1104), *range(1150, 1154), 1200, 1201)]
    + ["gfx908", "gfx90a", "gfx942", "gfx950"]
)
# For a driver that does not say so.
INTEGRATED = frozenset(["gfx90c", *(f"gfx{number}" for number in (1033, 1035, 1036, 1103, *range(1150, 1154)))])


def tuning_for(arch: str) -> Tuning:
    return next((tuning for prefix, tuning in BY_PREFIX.items() if arch.startswith(prefix)), DEFAULT)
