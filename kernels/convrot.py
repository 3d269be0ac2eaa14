"""ConvRot: each group of 4^n columns times the normalised Kronecker power of

    [ 1  1  1 -1]
    [ 1  1 -1  1]
    [ 1 -1  1  1]
    [-1  1  1  1]

which is its own inverse. On one base-4 digit of the column index that is `sum - 2 * x`, read backwards. So a group
takes n sums and one reversal, in fp32 and without matrix units. Most of the reversal is left to the store's address.
"""

from .language import tl, triton
from .plan import Declined

LARGEST_GROUP = 1024


@triton.jit
def _reverse(x: tl.tensor) -> tl.tensor:
    """Reverses a last axis of 4. It lies in one thread, so this only renames registers."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], 2, 2)))
    x0, x2 = tl.split(even)
    x1, x3 = tl.split(odd)
    return tl.reshape(tl.join(tl.join(x3, x1), tl.join(x2, x0)), x.shape)


@triton.jit
def rotate(x: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Rotates a [rows, columns] tile, leaving it `sqrt(GROUP)` times too large and in `rotated_columns` order."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    for digit in tl.static_range(5):
        if 4**digit < GROUP:
            x = tl.reshape(x, (ROWS * COLUMNS // 4 ** (digit + 1), 4, 4**digit))
            x = tl.sum(x, 1, keep_dims=True) - 2.0 * x
    if GROUP == 4:
        x = _reverse(tl.reshape(x, (ROWS * COLUMNS // 4, 1, 4)))
    elif GROUP > 4:
        x = _reverse(tl.reshape(x, (ROWS * COLUMNS // 16, 4, 4)))
        x = tl.permute(_reverse(tl.permute(x, (0, 2, 1))), (0, 2, 1))
    return tl.reshape(x, (ROWS, COLUMNS))


@triton.jit
def rotated_columns(COLUMNS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """Where each column of `rotate`'s result belongs."""
    columns = tl.arange(0, COLUMNS)
    if GROUP > 16:
        columns = tl.max_contiguous(tl.multiple_of(columns ^ (GROUP - 16), 16), 16)
    return columns


def check_group(group: int, columns: int) -> None:
    if not group:
        return
    if group < 4 or 4 ** (group.bit_length() // 2) != group:
        raise ValueError(f"the ConvRot group size must be a power of 4, not {group}")
    if columns % group:
        raise ValueError(f"the ConvRot group size {group} does not divide {columns} columns")
    if group > LARGEST_GROUP:
        raise Declined(f"ConvRot groups of more than {LARGEST_GROUP}")
