"""The sixteen rope ops: with or without a norm, one or two tensors, either pairing, in place or not."""

from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor

from ..internals.of_kitchen import ROPE_CHECK, check_rope_in_place
from ..kernels.plan import Declined
from ..kernels.problems import Rope
from .op import Call, Op, case, timed
from .sample import KREA2_TOKENS, Sample
from .shared import ROPE


def _problem(norm: bool, single: bool, split_half: bool, in_place: bool) -> Callable[..., Rope]:
    def rope(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Rope:
        return Rope((xq, xk), freqs_cis, (), 0.0, split_half, 0, in_place)

    def rope1(x: Tensor, freqs_cis: Tensor) -> Rope:
        return Rope((x,), freqs_cis, (), 0.0, split_half, 0, in_place)

    def rms_rope(
        q: Tensor,
        k: Tensor,
        freqs_cis: Tensor,
        q_scale: Tensor,
        k_scale: Tensor | None = None,
        epsilon: float = 1e-6,
        rot_dim: int = 0,
    ) -> Rope:
        gains = (q_scale, q_scale if k_scale is None else k_scale)
        return Rope((q, k), freqs_cis, gains, epsilon, split_half, rot_dim, in_place)

    def rms_rope1(x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6) -> Rope:
        return Rope((x,), freqs_cis, (scale,), epsilon, split_half, 0, in_place)

    if norm:
        return rms_rope1 if single else rms_rope
    return rope1 if single else rope


def _refuse_overlap(p: Rope) -> Rope:
    if ROPE_CHECK.misfit:
        raise Declined(ROPE_CHECK.misfit)
    check_rope_in_place(*p.xs, readonly=(p.freqs, *p.gains))
    return p


def rope_call(
    s: Sample,
    rows: int,
    norm: bool,
    single: bool,
    heads: tuple[int, int] = (48, 12),
    packed: bool = False,
    apart: bool = False,
) -> Call:
    """`packed` gives views of one projection, as Flux has them. comfy-kitchen writes to them only if k is `apart`."""
    tokens = s.rows(rows)
    if packed:
        q, k = s.normal(1, tokens, sum(heads) + heads[1], 128).transpose(1, 2).split([*heads, heads[1]], 1)[:2]
        if apart:
            k = k.contiguous()
    else:
        q, k = (s.normal(1, count, tokens, 128) for count in heads)
    angle = s.normal(1, 1, tokens, 64, dtype=torch.float32) * 3
    freqs = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).unflatten(-1, (2, 2))
    q_scale, k_scale = (s.near(1.0, 128, dtype=s.dtype) for _ in heads)
    if single:
        return {"x": q, "freqs_cis": freqs} | ({"scale": q_scale} if norm else {})
    if norm:
        return {"q": q, "k": k, "freqs_cis": freqs, "q_scale": q_scale, "k_scale": k_scale}
    return {"xq": q, "xk": k, "freqs_cis": freqs}


def _rows() -> Iterator[Op]:
    for norm, split_half, single, in_place in product((False, True), repeat=4):
        name = f"{'rms' if norm else 'apply'}_rope{'_split_half' * split_half}{'1' * single}{'_' * in_place}"
        form = {"norm": norm, "single": single}
        cases = (
            *timed(rope_call, **form),
            case("views of a projection", rope_call, rows=77, heads=(24, 24), packed=True, apart=in_place, **form),
        )
        if not (single or in_place):
            cases += (
                case("Krea2", rope_call, "bench", rows=KREA2_TOKENS, **form),
                case("Flux", rope_call, "bench", rows=KREA2_TOKENS, heads=(24, 24), packed=True, **form),
            )
        if name == "apply_rope":
            cases += (case("past 2 GiB", rope_call, "compile", rows=151200, heads=(40, 40), packed=True, **form),)
        problem = _problem(norm, single, split_half, in_place)
        yield Op(name, "rope", problem, ROPE, cases, guard=_refuse_overlap if in_place else None)


OPS = tuple(_rows())
