"""The table of ops. Registration, the self-test, the benchmark, AMD compilation and the tests all loop over it."""

from comfy_kitchen import registry

from ..internals.of_kitchen import REGISTRY
from ..ops import adaln, attention, conv, float_linears, fused, int8, low_bit_floats, low_bit_ints, rope
from ..ops.op import Op

_ROWS = (rope, int8, low_bit_ints, low_bit_floats, float_linears, adaln, attention, fused, conv)
OPS = {op.name: op for module in _ROWS for op in module.OPS}
FAMILIES = tuple(dict.fromkeys(op.family for op in OPS.values()))


def usable_ops() -> list[Op]:
    """All but those that the installed comfy-kitchen is too old to have, or has changed too much to serve."""
    known = () if REGISTRY.misfit else registry.list_backends()["eager"]["capabilities"]
    return [op for op in OPS.values() if op.name in known or (op.stock and op.needs in (None, *known))]
