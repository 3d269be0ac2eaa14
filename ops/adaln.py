"""A norm without weights, then `* (1 + scale) + shift`."""

from torch import Tensor

from ..kernels.plan import Declined
from ..kernels.problems import Rows
from .op import Call, Op, case, timed
from .sample import KREA2_TOKENS, Sample
from .shared import ROWS


def _row(name: str, norm: str) -> Op:
    def problem(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Rows:
        if 0 in (scale.ndim, shift.ndim):
            raise Declined("a scalar modulation")
        return Rows(x, norm=norm, eps=eps, scale=scale, shift=shift)

    cases = (
        *timed(_call),
        case("two images", _call, rows=77, batch=2),
        case("Flux", _call, "bench", rows=KREA2_TOKENS),
    )
    return Op(name, "adaln", problem, ROWS, cases)


def _call(s: Sample, rows: int, batch: int = 1) -> Call:
    scale, shift = s.normal(batch, 1, 2 * 3072).chunk(2, -1)
    return {"x": s.normal(batch, s.rows(rows), 3072), "scale": scale, "shift": shift}


OPS = (_row("adaln", "layer"), _row("rms_adaln", "rms"))
