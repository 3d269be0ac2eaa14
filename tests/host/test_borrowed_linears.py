"""Single layers of ComfyUI's: which are multiplied from the stored weight, and that the rest stay as they were."""

import dataclasses

import pytest
import torch

from comfyui_amd_kernels.dispatch.scope import Scope, Setting

from .helpers import difference

pytestmark = pytest.mark.every_pair


@pytest.fixture(autouse=True)
def triton(installed):
    with Scope(Setting(kernel="triton")).active() as scope, torch.no_grad():
        yield scope


@pytest.fixture
def make(comfyui, tiny, device):
    def make(format, outputs=64, depth=256, emulated=True):
        tiny.require(format)
        generator = torch.Generator().manual_seed(0)
        weight, bias = (torch.randn(*shape, generator=generator) for shape in ((outputs, depth), (outputs,)))
        operations = comfyui.ops.mixed_precision_ops({}, torch.bfloat16, full_precision_mm=emulated)
        holder = torch.nn.ModuleDict({"layer": operations.Linear(depth, outputs)})
        holder.load_state_dict(tiny.models.quantized(weight * depth**-0.5, format, "layer") | {"layer.bias": bias})
        return holder["layer"].to(device)

    return make


def rows(device, *shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def stock(layer, input):
    with Scope(Setting(enabled=False)).active():
        return layer(input)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "nvfp4", "mxfp8", "int8", "int8_unrotated", "w4a8"])
def test_an_input_of_another_dtype_expands_nothing(make, device, launches, format, dtype):
    layer, input = make(format), rows(device, 2, 1, 256, dtype=dtype)
    output, want = layer(input), stock(layer, input.float())
    assert output.dtype == dtype and difference(output, want) < max(2 * torch.finfo(dtype).eps, 1e-5)
    assert {launch.kernel.__name__ for launch in launches} - {"rows_kernel"} == {"gemm_kernel"}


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
def test_a_padded_weight_is_only_dequantized(make, device, triton, format, outputs, depth):
    layer, input = make(format, outputs, depth), rows(device, 1, depth)
    assert difference(layer(input), stock(layer, input)) < 1e-5
    assert list(triton.served) == [(f"dequantize_{format}", "triton")]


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
def test_another_packs_product_is_kept(make, device, monkeypatch, format, emulated, where):
    layer, theirs = make(format, emulated=emulated), rows(device, 1, 64)
    monkeypatch.setattr(where(layer), "_forward", lambda *arguments: theirs)
    assert layer(rows(device, 1, 256, dtype=torch.bfloat16)) is theirs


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
