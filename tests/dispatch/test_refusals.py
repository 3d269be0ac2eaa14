"""A call that is wrong gets a clear error. One that is right but not ours gets eager's result, and a reason."""

import copy
import inspect

import comfy_kitchen
import pytest
import torch

from comfyui_amd_kernels.dispatch import decide
from comfyui_amd_kernels.dispatch.candidates import plan_of
from comfyui_amd_kernels.dispatch.table import OPS, usable_ops
from comfyui_amd_kernels.formats import fp8
from comfyui_amd_kernels.kernels.plan import Declined
from comfyui_amd_kernels.ops.op import as_tuple
from comfyui_amd_kernels.ops.reference import hadamard
from harness import DEVICE, GPU, Draw, assert_same, eager, kitchen_takes, ours, public

pytestmark = pytest.mark.every_pair

draw = Draw(0, torch.bfloat16)
normal, codes, near = draw.normal, draw.codes, draw.near
E4M3 = torch.float8_e4m3fn

VALID = {
    "apply_rope": {"xq": normal(1, 4, 5, 16), "xk": normal(1, 2, 5, 16), "freqs_cis": near(1, 1, 1, 5, 8, 2, 2)},
    "apply_rope1": {"x": normal(1, 4, 5, 16), "freqs_cis": near(1, 1, 1, 5, 8, 2, 2)},
    "apply_rope_": {"xq": normal(1, 4, 5, 16), "xk": normal(1, 2, 5, 16), "freqs_cis": near(1, 1, 1, 5, 8, 2, 2)},
    "rms_rope1": {"x": normal(1, 4, 5, 16), "freqs_cis": near(1, 1, 1, 5, 8, 2, 2), "scale": normal(16)},
    "quantize_int8_rowwise": {"x": normal(3, 64)},
    "quantize_and_rotate_rowwise": {"x": normal(3, 64), "h": hadamard(16, DEVICE, draw.dtype), "group_size": 16},
    "quantize_int8_tensorwise": {"x": normal(3, 64)},
    "dequantize_int8_simple": {"q": codes(8, 64), "scale": near(1, 8, 1)},
    "int8_linear": {"x": normal(3, 64), "weight": codes(8, 64), "weight_scale": near(1, 8, 1)},
    "int8_linear_modulated": {
        "x": normal(3, 64),
        "modulation_scale": normal(64),
        "weight": codes(8, 64),
        "weight_scale": near(1),
    },
    "w4a8_int8_linear": {"x": normal(3, 256), "qdata": codes(8, 128), "s_rel": near(9, 8, 16), "s_channel": near(1, 8)},
    "convrot_w4a4_linear": {"x": normal(3, 256), "qweight": codes(8, 128), "wscales": near(1, 8)},
    "quantize_per_tensor_fp8": {"x": normal(3, 64), "scale": near(1)},
    "dequantize_per_tensor_fp8": {"x": normal(3, 64).to(E4M3), "scale": near(1)},
    "stochastic_rounding_fp8": {"x": normal(3, 64), "rng": draw.bytes(3, 64)},
    "quantize_nvfp4": {"x": normal(3, 64), "per_tensor_scale": near(1)},
    "dequantize_nvfp4": {
        "qx": draw.bytes(3, 32),
        "per_tensor_scale": near(1),
        "block_scales": near(1, 128, 4, dtype=E4M3),
    },
    "fp8_linear": {"input": normal(3, 64), "format": fp8.E4M3, "data": normal(8, 64).to(E4M3), "scale": near(1)},
    "adaln": {"x": normal(1, 3, 64), "scale": normal(1, 1, 64), "shift": normal(1, 1, 64)},
    "attention": {"q": normal(1, 4, 3, 16), "k": normal(1, 2, 5, 16), "v": normal(1, 2, 5, 16)},
}

# The op, what is changed, and what the error must say.
WRONG = [
    ("apply_rope", {"freqs_cis": near(1, 1, 1, 3, 8, 2, 2)}, r"\[1, 4, 5, 16\].*\[1, 1, 3, 8, 2, 2\]"),
    ("apply_rope", {"freqs_cis": near(1, 1, 1, 5, 4, 2, 2)}, r"\[1, 1, 5, 4, 2, 2\]"),
    ("apply_rope", {"freqs_cis": near(1, 1, 4, 5, 8, 2, 2)}, r"\[1, 2, 5, 16\]"),
    ("apply_rope", {"xk": normal(1, 2, 6, 16)}, r"\[1, 2, 6, 16\]"),
    ("apply_rope", {"xk": normal(1, 2, 5, 32)}, r"\[1, 2, 5, 32\]"),
    ("apply_rope1", {"x": normal(1, 4, 5, 15)}, r"\[1, 4, 5, 15\]"),
    ("apply_rope_", {"xk": VALID["apply_rope_"]["xq"]}, "overlap"),
    ("apply_rope_", {"xk": normal(1, 1, 5, 16).expand(1, 2, 5, 16)}, "overlap"),
    ("rms_rope1", {"scale": normal(8)}, r"\[8\].*\[1, 4, 5, 16\]"),
    ("int8_linear", {"x": normal(3, 48)}, r"\[3, 48\].*\[8, 64\]"),
    ("int8_linear", {"weight_scale": near(1, 7, 1)}, r"\[7, 1\].* 8"),
    ("int8_linear", {"bias": normal(7)}, r"bias.*\[7\].* 8"),
    ("int8_linear", {"convrot": True}, "256 does not divide 64"),
    ("int8_linear", {"convrot": True, "convrot_groupsize": 32}, "power of 4"),
    ("int8_linear", {"input_act": "swiglu"}, r"\[3, 32\].*\[8, 64\]"),
    ("int8_linear", {"input_act": "rms_norm", "input_act_weight": normal(48)}, r"\[48\].* 64"),
    ("int8_linear", {"residual": normal(2, 8), "residual_scale": normal(8)}, r"residual.*\[2, 8\].*\[3, 8\]"),
    ("int8_linear", {"residual": normal(3, 8)}, "residual_scale"),
    ("int8_linear_modulated", {"modulation_scale": normal(2, 64)}, r"\[2, 64\]"),
    ("w4a8_int8_linear", {"x": normal(3, 512)}, r"\[3, 512\].*\[8, 256\]"),
    ("w4a8_int8_linear", {"s_rel": near(9, 8, 15)}, r"\[8, 15\]"),
    ("w4a8_int8_linear", {"s_rel": near(9, 7, 16)}, r"\[7, 16\]"),
    ("w4a8_int8_linear", {"s_channel": near(1, 7)}, r"\[7\]"),
    ("w4a8_int8_linear", {"codebook": near(1, 8)}, r"codebook.*\[8\]"),
    ("w4a8_int8_linear", {"correction": normal(8, 16)}, r"correction.*\[8, 16\]"),
    ("convrot_w4a4_linear", {"wscales": near(1, 7)}, r"\[7\]"),
    ("quantize_nvfp4", {"x": normal(3, 24)}, r"\[3, 24\]"),
    ("dequantize_nvfp4", {"block_scales": near(1, 3, 4, dtype=E4M3)}, r"\[3, 4\].*\[3, 32\]"),
    ("fp8_linear", {"input": normal(3, 48)}, r"\[3, 48\].*\[8, 64\]"),
    ("adaln", {"shift": normal(1, 2, 64)}, r"shift.*\[1, 2, 64\].*\[1, 3, 64\]"),
    ("attention", {"v": normal(1, 2, 4, 16)}, r"\[1, 2, 4, 16\]"),
]


class Watched(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        return super().__torch_function__(*args, **kwargs)


# The op, what is changed, and what the reason must say.
NOT_OURS = [
    ("apply_rope1", {"x": normal(1, 4, 5, 16).double()}, "float64"),
    ("apply_rope1", {"x": normal(2, 1, 1, 5, 16)}, "axes"),
    ("apply_rope1", {"x": normal(1, 1, 5, 2048), "freqs_cis": near(1, 1, 1, 5, 1024, 2, 2)}, "1024 channels"),
    ("quantize_int8_rowwise", {"x": normal(1, 40000)}, "32768 columns"),
    ("quantize_int8_rowwise", {"x": normal(3, 64).as_subclass(Watched)}, "Watched"),
    ("quantize_and_rotate_rowwise", {"h": normal(16, 16)}, "Hadamard"),
    ("quantize_int8_tensorwise", {"scale": 0.5}, "not a tensor"),
    ("dequantize_int8_simple", {"scale": near(1, 64)}, "column"),
    (
        "int8_linear",
        {"x": normal(3, 4096), "weight": codes(8, 4096), "convrot": True, "convrot_groupsize": 4096},
        "1024",
    ),
    ("w4a8_int8_linear", {"qdata": codes(8, 256)[:, :128]}, "not contiguous"),
    ("quantize_per_tensor_fp8", {"scale": near(1, 3, 1)}, "one scale"),
    ("quantize_per_tensor_fp8", {"x": normal(2, 3, 64)[:, :2, :8]}, "dense"),
    ("quantize_per_tensor_fp8", {"x": normal(0, 64)}, "empty"),
    ("dequantize_per_tensor_fp8", {"x": normal(3, 64)}, "e4m3fn"),
    ("dequantize_per_tensor_fp8", {"x": normal(65).to(E4M3)[1:]}, "whole word"),
    ("stochastic_rounding_fp8", {"rng": draw.bytes(64)}, "noise"),
    ("quantize_nvfp4", {"epsilon": 0.5}, "epsilon"),
    ("adaln", {"scale": normal()}, "scalar"),
    ("adaln", {"scale": normal(2, 1, 64)}, ""),
    ("int8_linear", {"residual": normal(2, 3, 8), "residual_scale": normal(8)}, ""),
    ("attention", {"v": normal(1, 2, 5, 8)}, "head size"),
]


def _each(rows):
    return pytest.mark.parametrize(("name", "change", "words"), rows, ids=[f"{n}-{'-'.join(c)}" for n, c, _ in rows])


@pytest.mark.parametrize("name", VALID)
def test_the_calls_that_are_changed_below_are_ours(name):
    assert not as_tuple(ours(name, **copy.deepcopy(VALID[name])))[0].float().isnan().any()


@_each(WRONG)
def test_a_wrong_call_is_named_and_nothing_is_launched(name, change, words, launches):
    with pytest.raises(ValueError, match=words):
        public(name, **VALID[name] | change)
    assert not launches


@_each(NOT_OURS)
def test_a_call_that_is_not_ours_runs_eager_and_is_logged_once(name, change, words, launches, caplog):
    decide.log_once.cache_clear()
    call = VALID[name] | change
    for result in (public(name, **call), public(name, **call)):
        for got, want in zip(as_tuple(result), as_tuple(eager(name, **call)), strict=True):
            assert_same(got, want)
    assert not launches
    (message,) = (record.getMessage() for record in caplog.records if record.name == "comfyui_amd_kernels")
    assert name in message and words in message


def test_a_hadamard_matrix_is_not_taken_on_trust_from_an_earlier_call():
    name, call = "quantize_and_rotate_rowwise", VALID["quantize_and_rotate_rowwise"]
    ours(name, **call)
    other = call | {"h": call["h"].flip(0).contiguous()}
    assert_same(public(name, **other)[0], eager(name, **other)[0])
    with pytest.raises(ValueError, match="64"):
        public(name, **call | {"group_size": 64})


def test_a_negated_view_is_not_read_as_plain_memory():
    x = normal(3, 64)
    plain, _ = ours("quantize_int8_rowwise", x=x)
    negated, _ = public("quantize_int8_rowwise", x=torch._neg_view(x))
    assert (negated.int() + plain).abs().max() <= 1


def test_a_gradient_flows_through_eager(launches):
    call = VALID["fp8_linear"] | {"input": normal(3, 64).requires_grad_()}
    with torch.no_grad():
        ours("fp8_linear", **call)
    launches.clear()
    public("fp8_linear", **call).sum().backward()
    assert call["input"].grad.any() and not launches


def test_tensors_on_two_devices_are_declined():
    call = VALID["int8_linear"] | {"weight": VALID["int8_linear"]["weight"].to("meta")}
    with pytest.raises(Declined, match="different devices"):
        plan_of(OPS["int8_linear"], "triton", GPU, call)


def test_an_argument_of_a_later_kitchen_is_never_dropped(launches):
    call = VALID["int8_linear"] | {"activation_bits": 4}
    with pytest.raises(TypeError, match="activation_bits"):
        comfy_kitchen.registry.get_implementation("int8_linear", kwargs=call)(**call)
    assert not launches


def test_positional_arguments_reach_our_kernel(launches):
    call = VALID["int8_linear"]
    result = comfy_kitchen.registry.get_implementation("int8_linear")(*call.values())
    assert launches
    assert_same(result, ours("int8_linear", **call))


@pytest.mark.parametrize("op", [op for op in usable_ops() if not op.stock], ids=lambda op: op.name)
def test_arguments_have_the_names_and_defaults_of_eager(op):
    theirs = inspect.signature(comfy_kitchen.registry.get_implementation(op.name, "eager")).parameters
    for name, parameter in theirs.items():
        if name in op.parameters:
            assert op.parameters[name].default == parameter.default
        else:
            assert parameter.default is not parameter.empty
    assert all(kitchen_takes(op.name, name) for name, own in op.parameters.items() if own.default is own.empty)
