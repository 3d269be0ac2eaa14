"""What every format must do, by its own description of itself."""

import copy
import json

import pytest
import torch
import triton

from comfyui_amd_kernels.dispatch.table import OPS
from comfyui_amd_kernels.formats.int8 import Int8
from comfyui_amd_kernels.formats.table import BY_QUANT_FORMAT, FORMATS
from comfyui_amd_kernels.kernels.problems import Decode
from comfyui_amd_kernels.ops.reference import formula
from harness import Draw, assert_rounded, eager, kitchen_reads, ours

each_format = pytest.mark.parametrize("format", FORMATS)


@pytest.mark.parametrize("format", [format for format in FORMATS if format.dequantizer])
def test_a_sample_decodes_as_comfy_kitchen_decodes_it(format):
    if format.dequantizer == "dequantize_w4a8_int8_weight" and not kitchen_reads(format.bits):
        pytest.skip("this comfy-kitchen has no storage of this width")
    weight = format.sample(Draw(0, torch.float32), max(16, format.rows_together), 256)
    name, call = format.dequantizer_for(weight), format.dequantizer_call(weight, torch.float32)
    (want,) = formula(Decode(weight, torch.float32))
    assert_rounded(eager(name, **call), want)
    assert_rounded(ours(name, **call), want)


@each_format
def test_it_names_only_ops_of_the_table(format):
    names = {format.float_linear, format.int8_linear, format.fused_gemm, format.input_quantizer}
    names |= {*format.merge_ops(), *format.merge_ops(rotated=True), *format.merge_ops(row_scales=True)}
    assert names - {None} <= set(OPS)
    assert copy.deepcopy(format) is format and json.loads(json.dumps(format)) == format


def test_a_binary_on_disk_does_not_outlive_a_change_of_its_format():
    def first():
        return 1

    def second():
        return 2

    a, b = map(triton.JITFunction, (first, second))

    def key(**members):
        members = {"load": a, "store": a} | members
        return type("Changed", (Int8,), members)("int8").cache_key

    assert " at 0x" not in key()  # an address would make every process compile afresh
    keys = [key(load=a), key(load=b), key(load=a, unit=2.0), key(load=a, bits=4)]
    assert len(set(keys)) == 4 and keys[0] == key(load=a)


@pytest.mark.parametrize(
    ("name", "width", "marker", "shapes", "described"),
    [
        ("float8_e4m3fn", 512, {}, {}, (512, 0, {})),
        ("nvfp4", 256, {}, {}, (512, 0, {})),
        ("int8_tensorwise", 512, {"convrot": True, "convrot_groupsize": 64}, {}, (512, 64, {"convrot": True})),
        ("int8_tensorwise", 512, {"convrot_groupsize": 64}, {}, (512, 0, {"convrot": False})),
        ("convrot_w4a4", 256, {"convrot_groupsize": "many"}, {}, (512, 256, {})),
        ("asym_w4a8_int8", 256, {"group_size": 32}, {"weight_s_rel": [8, 16]}, (512, 256, {"bits": 4})),
        ("w6a8_int8", 384, {}, {"weight_s_rel": [8, 32]}, (512, 256, {"bits": 6})),
        ("w6a8_int8", 384, {}, {}, (512, 256, {"bits": 6})),
    ],
)
def test_a_layer_is_described_from_a_header(name, width, marker, shapes, described):
    assert BY_QUANT_FORMAT[name].in_checkpoint(width, marker, shapes) == described
