"""Single layers of ComfyUI's: which are multiplied from the stored weight, and that the rest stay as they were."""

import dataclasses
import gc
import weakref

import comfy_kitchen
import pytest
import torch

from .helpers import difference
from .layers import *  # noqa: F403
from .layers import rows, stock

pytestmark = pytest.mark.every_pair


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "nvfp4", "mxfp8", "int8", "int8_unrotated", "w4a8"])
def test_an_input_of_another_dtype_expands_nothing(make, device, launches, format, dtype):
    layer, input = make(format), rows(device, 2, 1, 256, dtype=dtype)
    output, want = layer(input), stock(layer, input.float())
    assert output.dtype == dtype and difference(output, want) < max(2 * torch.finfo(dtype).eps, 1e-5)
    assert {launch.kernel.__name__ for launch in launches} - {"rows_kernel", "parts_kernel"} == {"gemm_kernel"}


def test_an_offloaded_weight_is_moved_in_its_stored_form(make, device, triton):
    layer, input = make("nvfp4"), rows(device, 1, 256, dtype=torch.bfloat16)
    resident = layer(input)
    layer.to("cpu")
    assert torch.equal(layer(input), resident)
    assert list(triton.served) == [("nvfp4_linear", "triton")]


def test_the_input_is_scaled_first_where_a_checkpoint_asks(make, device, triton):
    layer, input = make("nvfp4"), rows(device, 1, 256)
    layer.pre_quant_scale = rows(device, 256)
    assert difference(layer(input), stock(layer, input)) < 1e-5
    assert list(triton.served) == [("nvfp4_linear", "triton")]


@pytest.mark.parametrize(("format", "outputs", "depth"), [("nvfp4", 40, 256), ("nvfp4", 64, 40), ("mxfp8", 64, 48)])
def test_a_padded_weight_is_not_expanded(make, device, triton, format, outputs, depth):
    layer, input = make(format, outputs, depth), rows(device, 1, depth)
    assert difference(layer(input), stock(layer, input)) < 1e-5
    assert list(triton.served) == [(f"{format}_linear", "triton")]


def test_a_weight_function_is_applied(make, device, triton):
    layer, input = make("fp8"), rows(device, 1, 256)
    plain = layer(input)
    layer.weight_function = [torch.neg]
    assert difference(layer(input), 2 * layer.bias - plain) < 1e-5


def test_layouts_of_a_newer_kitchen_are_left_alone(comfyui, make, device):
    from comfyui_amd_kernels.patches.borrow import borrow

    layer, input = make("fp8"), rows(device, 1, 256)
    known = layer.weight._params
    newer = dataclasses.make_dataclass("Params", [("shuffled", bool, False)], bases=(type(known),), frozen=True)
    layer.weight._params = newer(**vars(known))
    assert borrow(layer, input).expands
    layer.weight._params = newer(**vars(known), shuffled=True)
    assert "layout" in borrow(layer, input)


@pytest.mark.parametrize(("format", "name"), [("int8", "int8_linear"), ("w4a8", "w4a8_int8_linear")])
@torch.inference_mode()
def test_an_integer_layer_reaches_the_op_that_its_weight_would(make, device, triton, monkeypatch, format, name):
    layer, input = make(format, emulated=False), rows(device, 3, 256, dtype=torch.bfloat16)
    want = torch.nn.functional.linear(input, layer.weight, layer.bias)
    monkeypatch.setattr(type(layer.weight), "__torch_dispatch__", pytest.fail)
    assert torch.equal(layer(input), want)
    assert list(triton.served) == [(name, "triton")]


@pytest.mark.parametrize("where", [type, lambda layer: layer], ids=["class", "instance"])
@pytest.mark.parametrize(("format", "emulated"), [("fp8", True), ("int8", False)])
@torch.inference_mode()
def test_another_packs_gemm_is_kept(make, device, monkeypatch, format, emulated, where):
    layer, theirs = make(format, emulated=emulated), rows(device, 1, 64)
    monkeypatch.setattr(where(layer), "_forward", lambda *arguments: theirs)
    assert layer(rows(device, 1, 256, dtype=torch.bfloat16)) is theirs


def test_a_later_patch_of_the_base_class_reaches_the_loaders_fast_fp8(comfyui, device, monkeypatch):
    theirs = rows(device, 1, 64)
    monkeypatch.setattr(comfyui.ops.disable_weight_init.Linear, "forward", lambda *arguments: theirs)
    assert comfyui.ops.fp8_ops.Linear(256, 64, device=device)(rows(device, 1, 256)) is theirs


@pytest.mark.parametrize("decorator", [torch.no_grad(), torch.compiler.disable], ids=["no_grad", "disable"])
@pytest.mark.parametrize("method", ["_forward", "forward_comfy_cast_weights"])
@torch.inference_mode()
def test_a_decorator_does_not_hide_another_packs_method(make, device, installed, method, decorator):
    """It was there before us, so that our patch lies over it."""
    installed.uninstall()
    layer, theirs = make("fp8"), rows(device, 1, 64)
    setattr(type(layer), method, decorator(lambda *arguments, **options: theirs))
    installed.install()
    assert layer(rows(device, 1, 256)) is theirs


@pytest.mark.parametrize(("format", "emulated", "op"), [("fp8", True, "fp8_linear"), ("int8", False, "int8_linear")])
@torch.inference_mode()
def test_the_precision_may_be_set_on_the_class(make, device, format, emulated, op):
    from comfyui_amd_kernels.patches.borrow import borrow

    layer, input = make(format, emulated=emulated), rows(device, 3, 256, dtype=torch.bfloat16)
    type(layer)._full_precision_mm = vars(layer).pop("_full_precision_mm")
    with borrow(layer, input) as borrowed:
        assert borrowed.call(input)[0].name == op


class Tagged(torch.Tensor):
    """As ComfyUI-GGUF's tensors, which spread to the activations."""


@pytest.mark.parametrize(("format", "emulated", "op"), [("fp8", True, "fp8_linear"), ("int8", False, "int8_linear")])
@torch.inference_mode()
def test_an_input_that_is_only_tagged_is_served(make, device, triton, format, emulated, op):
    layer, input = make(format, emulated=emulated), rows(device, 3, 256, dtype=torch.bfloat16)
    result = layer(input.as_subclass(Tagged))
    assert list(triton.served) == [(op, "triton")] and torch.equal(result, layer(input))


def test_an_input_that_changes_torchs_functions_is_not(make, device, triton):
    class Negating(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return -result if function is torch.nn.functional.linear else result

    layer, input = make("fp8"), rows(device, 3, 256)
    assert difference(layer(input.as_subclass(Negating)), -stock(layer, input)) < 1e-5


@pytest.mark.parametrize(
    ("format", "emulated", "op"), [("fp8", True, "dequantize_per_tensor_fp8"), ("int8", False, "int8_linear")]
)
@torch.inference_mode()
def test_a_hook_on_the_registry_and_use_backend_are_obeyed(make, device, monkeypatch, launches, format, emulated, op):
    from comfyui_amd_kernels.patches.borrow import borrow

    layer, input = make(format, emulated=emulated), rows(device, 3, 256, dtype=torch.bfloat16)
    with comfy_kitchen.use_backend("eager"):
        assert op in borrow(layer, input) and torch.equal(layer(input), stock(layer, input))
    asked, find = [], comfy_kitchen.registry.get_implementation
    monkeypatch.setattr(
        comfy_kitchen.registry, "get_implementation", lambda name, **_: asked.append(name) or find(name, "eager")
    )
    layer(input)
    assert op in borrow(layer, input) and asked == [op] and not launches


def test_the_classes_of_a_dropped_model_are_freed(make, device, triton, installed):
    kinds = []
    for _ in range(50):
        layer = make("fp8", outputs=16, depth=16)
        layer(rows(device, 1, 16))
        kinds.append(weakref.ref(type(layer)))
    gc.collect()
    assert [kind() for kind in kinds if kind()] == [type(layer)] and ("fp8_linear", "triton") in triton.served
    assert hasattr(type(layer).forward_comfy_cast_weights, "__wrapped__")
    installed.uninstall()
    assert not hasattr(type(layer).forward_comfy_cast_weights, "__wrapped__")


@pytest.mark.parametrize("emulated", [True, False], ids=["emulated", "native"])
@pytest.mark.parametrize("format", ["fp8_native", "nvfp4", "mxfp8", "int8", "int8_unrotated", "w4a4", "w4a8"])
@torch.inference_mode()
def test_a_layer_calls_the_ops_that_it_is_expected_to(make, device, triton, format, emulated):
    from comfyui_amd_kernels.patches.layer_ops import linear_ops, merge_ops

    layer = make(format, emulated=emulated)
    if not emulated and format in ("fp8_native", "nvfp4", "mxfp8"):
        layer._forward = lambda input, weight, bias: input  # few machines multiply all three
        layer._full_precision_mm = False
    expected = linear_ops(layer, torch.float16), merge_ops(layer)
    layer(rows(device, 32, 256, dtype=torch.float16))
    assert set(dict(list(triton.served))) == expected[0]
    triton.served.clear(), triton.decisions.clear()
    layer.set_weight(layer.convert_weight(layer.weight.to(torch.float16)), seed=7)
    assert set(dict(list(triton.served))) == expected[1]
    assert not linear_ops(torch.nn.Linear(2, 2), torch.float16) and not merge_ops(torch.nn.ReLU())


def _new_weight(layer, input):
    layer.weight = torch.nn.Parameter(layer.weight.requantize_from_float(-layer.weight.dequantize()), False)
    return input


def _new_bias(layer, input):
    layer.bias = torch.nn.Parameter(layer.bias + 1, False)
    return input


def _patch_weight(layer, input):
    layer.weight_function = [torch.neg]
    return input


@pytest.mark.parametrize(
    "change", [_new_weight, _new_bias, _patch_weight, lambda layer, x: x.repeat(3, 1), lambda layer, x: x.half()]
)
def test_a_repeated_product_follows_its_layer_and_its_input(make, device, triton, change):
    from comfyui_amd_kernels.patches.linear import repeated_product

    layer, input = make("fp8"), rows(device, 1, 256)
    product, want = repeated_product(layer, input), layer(2 * input)
    triton.decisions.clear()
    assert torch.equal(product(2 * input), want) and not triton.decisions
    assert list(triton.served) == [("fp8_linear", "triton")]
    input = change(layer, input)
    assert torch.equal(product(input), layer(input))


def test_gradients_and_autocast_are_stock(make, device, triton):
    layer, input = make("fp8"), rows(device, 2, 256, dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.float16):
        assert layer(input.float()).dtype == torch.float16
    with torch.enable_grad():
        input = input.float().requires_grad_()
        got, want = (torch.autograd.grad(output.sum(), input)[0] for output in (layer(input), stock(layer, input)))
    assert difference(got, want) < 1e-5
    assert "fp8_linear" not in dict(list(triton.served))
