"""Tiny real models against stock, in the situations that users put them in. Each test says which path must run."""

import threading

import pytest
import torch
from fusing import BLOCKS, OFF, OURS, assert_close, both, difference, paths, sample
from host.server import Graph

from comfyui_amd_kernels.dispatch.scope import Setting

pytestmark = pytest.mark.usefixtures("installed")
models = pytest.mark.parametrize("name", BLOCKS)


def assert_fused(name, ours, stock, served, quantized=False):
    assert paths(served) == (BLOCKS[name], set())
    assert_close(ours, stock, quantized)


def assert_aside(why, ours, stock, served):
    fused, reasons = paths(served)
    assert not fused and reasons and all(why in reason for reason in reasons), served
    assert_close(ours, stock)


@models
@pytest.mark.parametrize(
    ("format", "gemm"),
    [("bf16", None), ("fp8", "fp8_linear"), ("int8", "fused_int8_product"), ("w4a8", "fused_w4a8_product")],
)
def test_each_format_fuses(tiny, name, format, gemm):
    ours, stock, served = both(tiny.model(name, format))
    assert_fused(name, ours, stock, served, quantized=format != "bf16")
    kernels = {op for op, implementation in served if implementation.startswith("triton")}
    assert {"fused_rows", "fused_rope", gemm} - {None} <= kernels


def test_an_input_is_quantized_once_for_all_its_projections(tiny, launches):
    sample(tiny.model("krea2", "int8"), OURS)
    last_block = [launch.kernel.__name__.removesuffix("_kernel") for launch in launches][-14:]
    steps = [kernel for kernel in last_block if kernel != "attention"][-13:]
    assert " ".join(steps) == "rows gemm gemm gemm rope gemm rows gemm rows gemm gemm rows gemm"


def test_native_fp8_keeps_its_own_gemm(tiny):
    ours, stock, served = both(tiny.model("krea2", "fp8_native"))
    assert paths(served)[0] == BLOCKS["krea2"]
    assert difference(ours, stock) < 0.06


@models
def test_batches_with_cfg(tiny, name):
    assert_fused(name, *both(tiny.model(name, "int8"), cfg=1.5, batch=2), quantized=True)


@pytest.mark.parametrize("format", ["bf16", "int8"])
def test_style_reference(tiny, format):
    model = tiny.model("krea2", format)
    if not hasattr(model.model.diffusion_model, "default_ref_method"):
        pytest.skip("this ComfyUI has no style reference")
    reference = torch.randn(1, 16, 1, 4, 6, generator=torch.Generator().manual_seed(3))
    cond = {"reference_latents": [reference], "reference_latents_method": "index_timestep_zero"}
    ours, stock, served = both(model, cond=cond, batch=2)
    assert_fused("krea2", ours, stock, served, quantized=format == "int8")
    unsplit = sample(model, OFF, cond=cond | {"reference_latents_method": "index"}, batch=2)[0]
    assert difference(ours, stock) < difference(unsplit, stock) / 2


@pytest.mark.parametrize(
    ("name", "format"), [("flux", "bf16"), pytest.param("krea2", "int8", marks=pytest.mark.every_pair)]
)
def test_a_merged_lora_stays_fused(tiny, name, format):
    model = tiny.model(name, format)
    ours, stock, served = both(tiny.with_lora(model, name))
    assert paths(served) == (BLOCKS[name], set())
    assert difference(ours, stock) < difference(sample(model, OFF)[0], stock) / 5


@pytest.mark.parametrize("format", ["bf16", "int8"])
def test_bypass_loras_stay_fused(comfyui, tiny, launches, format):
    with torch.inference_mode():
        model = plain = tiny.model("krea2", format)
        model = comfyui.sd.load_bypass_lora_for_models(model, None, tiny.lora("krea2"), 0.7, 0.0)[0]
    ours, stock, served = both(model)
    assert_fused("krea2", ours, stock, served, quantized=format == "int8")
    assert format == "bf16" or any(dict(launch.variant[3]).get("RANK") for launch in launches)
    assert difference(sample(plain, OFF)[0], stock) > 0.1


@pytest.mark.parametrize("format", ["bf16", "int8"])
def test_a_low_vram_lora_is_applied(comfyui, tiny, monkeypatch, format):
    plain = tiny.model("krea2", format)
    model = tiny.with_lora(plain)
    without = sample(plain, OFF)[0]
    load = type(model).load
    # Nothing is short of memory here, so tell the loader that it is.
    monkeypatch.setattr(type(model), "load", lambda self, device, **_: load(self, device, lowvram_model_memory=1))
    ours, served = sample(model, OURS)
    assert any(getattr(module, "weight_function", None) for module in model.model.modules())
    stock = sample(model, OFF)[0]
    assert_fused("krea2", ours, stock, served, quantized=format == "int8")
    assert difference(without, stock) > 0.1


def test_a_hook_lora_stays_fused(comfyui, tiny):
    import comfy.hooks

    model, hooks = tiny.model("flux"), comfy.hooks.create_hook_lora(tiny.lora("flux"), 1.0, 0.0)
    ours, stock, served = both(model, cond={"hooks": hooks})
    assert_fused("flux", ours, stock, served)
    assert difference(sample(model, OFF)[0], stock) > 0.1


def test_a_torch_hook_sees_every_call(tiny):
    model, seen = tiny.model("krea2"), []
    for block in model.model.diffusion_model.blocks:
        block.mlp.register_forward_hook(lambda module, args, output: seen.append(module) or output * 2)
    assert_aside("hooked", *both(model))
    assert len(seen) == 4 * len(model.model.diffusion_model.blocks)


def test_controlnet_stays_fused(comfyui, tiny):
    import comfy.controlnet

    class Constant(comfy.controlnet.ControlBase):
        def get_control(self, x, *args):
            push = torch.linspace(-2, 2, 256, device=x.device).expand(len(x), 16, 256)
            return {"input": [push], "output": [push]}

    model = tiny.model("flux")
    ours, stock, served = both(model, cond={"control": Constant()})
    assert_fused("flux", ours, stock, served)
    assert difference(sample(model, OFF)[0], stock) > 0.1


def test_a_block_patch_wraps_the_fused_block(tiny):
    def halve(args, extra):
        return {name: stream / 2 for name, stream in extra["original_block"](args).items()}

    model = tiny.model("flux").clone()
    model.set_model_patch_replace(halve, "dit", "double_block", 0)
    assert_fused("flux", *both(model))


@models
def test_an_attention_patch_steps_aside(tiny, name):
    model = tiny.model(name).clone()
    model.set_model_attn1_patch(lambda q, k, v, **_: {"v": -v})
    assert_aside("attn1_patch", *both(model))


def test_a_mask_stays_fused(tiny):
    model, mask = tiny.model("flux"), torch.ones(1, 21, 21).tril().log()
    ours, stock, served = both(model, cond={"attention_mask": mask, "attention_mask_img_shape": (4, 4)})
    assert_fused("flux", ours, stock, served)
    assert difference(ours, stock) < difference(sample(model, OFF)[0], stock) / 10


def test_another_packs_attention_is_called_as_stock_calls_it(tiny):
    shapes = []

    def theirs(host, q, k, v, *args, **kwargs):
        shapes.append((q.shape, k.shape))
        return host(q, k, v * 2, *args, **kwargs)

    model = tiny.model("krea2").clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = theirs
    ours, stock, served = both(model)
    assert_fused("krea2", ours, stock, served)
    assert all(q == k for q, k in shapes) and ("attention", "triton") not in served


def test_steps_on_another_thread_fuse(comfyui, tiny):
    """As ComfyUI runs a second GPU's."""

    def elsewhere(apply_model, args):
        results = []

        def step():
            with torch.inference_mode():
                results.append(apply_model(args["input"], args["timestep"], **args["c"]))

        thread = threading.Thread(target=step)
        thread.start()
        thread.join()
        return results[0]

    model = tiny.model("krea2").clone()
    model.set_model_unet_function_wrapper(elsewhere)
    assert_fused("krea2", *both(model))


def test_torch_compile_steps_aside(comfyui, tiny):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    model = tiny.model("flux")
    compiled = model.clone()
    set_torch_compile_wrapper(compiled, backend="eager")
    ours, served = sample(compiled, OURS)
    assert_aside("torch.compile", ours, sample(model, OFF)[0], served)


def test_the_node_turns_fusion_off(tiny):
    model = tiny.model("krea2")
    ours, served = sample(model, Setting(kernel="triton", overrides={"fusion": "eager"}))
    assert_aside("set to eager", ours, sample(model, OFF)[0], served)
    assert ("apply_rope", "triton") in served


@pytest.mark.parametrize("format", ["bf16", "int8"])
def test_cancel_stops_within_a_block(comfyui, tiny, launches, format):
    management, model = comfyui.model_management, tiny.model("krea2", format)
    steps, last = [], model.model.diffusion_model.blocks[-1]
    last.register_forward_pre_hook(lambda *_: launches.clear() or management.interrupt_current_processing(bool(steps)))
    with pytest.raises(management.InterruptProcessingException):
        sample(model, OURS, callback=lambda *_: steps.append(1))
    assert len(launches) <= 1


def test_the_server_fuses_with_its_own_memory_management(tiny, server):
    """On a GPU that is dynamic VRAM."""
    graph = Graph()
    file = server.add("diffusion_models", "krea2_int8", tiny.weights("krea2", "int8"))
    model = graph.add("UNETLoader", unet_name=file, weight_dtype="default")
    for name, enabled in (("ours", True), ("stock", False)):
        node = graph.add("AMDKernelsModel", model=model, enabled=enabled, kernel="triton")
        graph.report(name, graph.sample(node, steps=2, seed=11))
    reports = server.run(graph)
    assert "'implementation': 'fused'" in str(reports["ours"]["nodes"])
    assert_close(reports["ours"]["value"], reports["stock"]["value"], quantized=True)
