"""Random weights in every storage format, as the arguments of its dequantizer and of its linear."""

from typing import NamedTuple

import torch

from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.formats.tiled_scales import tiled_shape
from harness import FP8

FORMATS = ["int8", "int4", "w3", "w4", "w4 centred", "w4 corrected", "w5", "w6", "e4m3", "e5m2", "nvfp4", "mxfp8"]


class Stored(NamedTuple):
    columns: int
    dequantizer: str
    for_dequantizer: dict
    linear: str
    for_linear: dict


def stored(draw, form, rows):
    group = draw.pick(4, 16, 64, 256)
    columns = max(group, 64) * draw.pick(1, 2, 3, 5)
    if form == "int8":
        return _int8(draw, rows, columns, group)
    if form == "int4":
        data, scales, rotation = (
            draw.codes(rows, columns // 2),
            draw.view(draw.near(0.05, rows)),
            {"convrot_groupsize": group},
        )
        for_linear = {"qweight": data, "wscales": scales, "linear_dtype": draw.pick("int4", "int8")} | rotation
        for_dequantizer = {"qdata": data, "scales": scales, "output_dtype": draw.dtype} | rotation
        return Stored(columns, "dequantize_convrot_w4a4_weight", for_dequantizer, "convrot_w4a4_linear", for_linear)
    if form.startswith("w"):
        call = _planes(draw, form, rows, columns) | {"convrot_groupsize": group}
        typed = call | {"output_dtype": draw.dtype}
        return Stored(
            columns, "dequantize_w4a8_int8_weight", typed, "w4a8_int8_linear", call | {"out_dtype": draw.dtype}
        )
    if form in FP8:
        columns = draw.pick(1, 7, 48, 100, 256, 600)
        data = draw.flat_view((draw.normal(rows, columns).float() * 50).to(FP8[form]))
        call, names = {"x": data, "scale": draw.near(0.002)}, ("dequantize_per_tensor_fp8", "fp8_linear")
    else:
        block = 16 if form == "nvfp4" else 32
        columns, names = block * draw.pick(1, 2, 5, 8, 19), (f"dequantize_{form}", f"{form}_linear")
        scales = draw.bytes(*tiled_shape(rows, columns // block), low=112, high=120)
        if form == "nvfp4":
            call = {"qx": draw.bytes(rows, columns // 2), "per_tensor_scale": draw.near(2e-4)}
            call |= {"block_scales": scales.view(FP8["e4m3"]), "hi_first": draw.chance()}
        else:
            data = draw.view((draw.normal(rows, columns).float() * 50).to(FP8["e4m3"]))
            call = {"qx": data, "block_scales": scales.view(torch.float8_e8m0fnu)}
    return Stored(columns, names[0], call | {"output_type": draw.dtype}, names[1], as_fields(names[0], call))


def as_fields(dequantizer, call):
    """The weight of a dequantizer's call, as our own linears take it."""
    return OPS[dequantizer].problem(**call).weight._asdict()


def _int8(draw, rows, columns, group):
    rotated = draw.chance()
    columns = columns if rotated else draw.pick(1, 7, 48, 100, 256, 600)
    data, scale = (
        (draw.view if rotated else draw.flat_view)(draw.codes(rows, columns)),
        draw.view(draw.near(0.002, *draw.pick((), (1,), (rows, 1)))),
    )
    for_linear = {"weight": data, "weight_scale": scale, "convrot": rotated, "convrot_groupsize": group}
    name, rotation = ("convrot_weight", {"group_size": group}) if rotated else ("simple", {})
    for_dequantizer = {"q": data, "scale": scale} | rotation
    for_linear["out_dtype"] = draw.pick(draw.dtype, torch.float32)
    return Stored(columns, f"dequantize_int8_{name}", for_dequantizer, "int8_linear", for_linear)


def _planes(draw, form, rows, columns):
    bits = int(form[1])
    block = draw.pick(16, 32, 64) if bits != 4 else draw.pick(4, 8, 16, 32)
    has_codebook = form in ("w3", "w4")
    size = 100 if has_codebook else 100 / 2 ** (bits - 1)
    return {
        "qdata": draw.codes(rows, columns * bits // 8),
        "s_rel": draw.near(size, rows, columns // block, dtype=draw.pick(FP8["e4m3"], torch.float32)),
        "s_channel": draw.view(draw.near(0.002, rows)),
        "codebook": draw.near(2.0, 2**bits).sub(2).sort().values if has_codebook else None,
        "correction": draw.normal(columns // block, rows) * 0.1 if form == "w4 corrected" else None,
        "group_size": block,
    }
