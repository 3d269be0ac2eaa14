"""The guard's contract, beside other packs and on other ComfyUIs."""

import copy
import gc
import weakref
from contextlib import nullcontext

import comfy_kitchen
import pytest
import torch
from fusing import OFF, OURS, assert_close, assert_left_alone, both, build, call, difference, joined, paths, sample
from host.helpers import written_in

from comfyui_amd_kernels import models, patches
from comfyui_amd_kernels.dispatch.scope import Scope

pytestmark = pytest.mark.usefixtures("installed")
OVERRIDE = "optimized_attention_override"
decorators = pytest.mark.parametrize("decorator", [torch.no_grad(), torch.compiler.disable], ids=["no_grad", "disable"])


@decorators
def test_a_decorator_does_not_hide_who_wrote_a_convolution(comfyui, device, monkeypatch, decorator):
    layer = comfyui.ops.disable_weight_init.Conv2d(4, 4, 1, device=device)
    monkeypatch.setattr(torch.nn.Conv2d, "_conv_forward", decorator(lambda self, x, weight, bias: -x))
    x = torch.randn(1, 4, 3, 3, device=device)
    assert torch.equal(call(layer, OURS, lambda: {"input": x})[0], -x)


@decorators
def test_a_decorator_does_not_hide_who_wrote_a_quantized_linear(tiny, monkeypatch, decorator):
    model = tiny.model("krea2", "int8")
    kind = type(model.model.diffusion_model.blocks[0].attn.wq)
    stock = kind._forward
    monkeypatch.setattr(kind, "_forward", decorator(lambda *args, **kwargs: -stock(*args, **kwargs)))
    ours, expected, served = both(model)
    assert_close(ours, expected, quantized=True)
    assert paths(served) == (set(), {"another pack has replaced Linear._forward"})


def test_a_function_that_is_replaced_in_mid_run_is_noticed(comfyui, device, monkeypatch):
    from comfy.ldm.flux import layers

    block, arguments = build(comfyui, device, "single")
    attention = layers.attention
    with torch.inference_mode(), Scope(OURS).active() as scope:
        before = block(**arguments())
        monkeypatch.setattr(layers, "attention", lambda *args, **kwargs: -attention(*args, **kwargs))
        after = block(**arguments())
    assert paths(scope.served) == ({"flux_single_block"}, {"another pack has replaced comfy.ldm.flux.layers.attention"})
    assert difference(after, call(block, OFF, arguments)[0]) < 1e-5 < 0.05 < difference(before, after)


@pytest.mark.parametrize("kind", ["krea2", "double", "single"])
def test_a_models_attention_function_may_be_another_packs(comfyui, device, monkeypatch, kind):
    from comfy.ldm.flux import math
    from comfy.ldm.krea2 import model

    block, arguments = build(comfyui, device, kind)
    owner, name = (model, "optimized_attention_masked") if kind == "krea2" else (math, "optimized_attention")
    stock, calls = getattr(owner, name), []

    def theirs(q, *args, **kwargs):
        calls.append((type(q), (q if isinstance(q, torch.Tensor) else q.peek()).shape))
        return -stock(q, *args, **kwargs)

    monkeypatch.setattr(owner, name, theirs)
    (ours, served), (expected, _) = (call(block, setting, arguments) for setting in (OURS, OFF))
    assert paths(served)[0] and not paths(served)[1] and calls == [calls[0]] * 4
    assert difference(joined(ours), joined(expected)) < 1e-4


def test_a_pack_that_lends_the_weights_is_not_skipped(tiny, comfyui, monkeypatch):
    lend = comfyui.ops.cast_bias_weight

    def doubling(layer, *args, **kwargs):
        weight, *rest = lend(layer, *args, **kwargs)
        return weight.dequantize() * 2 if hasattr(layer, "quant_format") else weight, *rest

    monkeypatch.setattr(comfyui.ops, "cast_bias_weight", doubling)
    ours, expected, _ = both(tiny.model("krea2", "fp8"))
    assert_close(ours, expected, quantized=True)


@pytest.mark.parametrize("axes", [2, 3])
def test_a_vaes_attention_is_ours_in_video_and_beside_a_memory_manager(comfyui, device, monkeypatch, launches, axes):
    from comfy.ldm.modules.diffusionmodules import model

    for name in ("get_free_memory", "soft_empty_cache"):
        helper = getattr(comfyui.model_management, name)
        monkeypatch.setattr(comfyui.model_management, name, lambda *args, helper=helper: helper(*args))
    block = model.AttnBlock(64, conv_op=getattr(comfyui.ops.disable_weight_init, f"Conv{axes}d")).to(device)
    block.optimized_attention = model.normal_attention  # as on AMD
    for parameter in block.parameters():
        parameter.data.normal_(0, 0.2)
    x = torch.randn(1, 64, *[2] * (axes - 2), 4, 6, device=device)
    ours, served = call(block, OURS, lambda: {"x": x})
    assert paths(served) == ({"VAE attention"}, set()) and "mix_kernel" in {each.kernel.__name__ for each in launches}
    assert difference(ours, call(block, OFF, lambda: {"x": x})[0]) < 1e-3


def described(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, round(float(value.float().square().mean()), 2)
    return sorted(value) if isinstance(value, dict) else value


@pytest.mark.every_pair
@pytest.mark.parametrize(
    ("kind", "declines"), [("krea2", False), ("double", False), ("single", False), ("single", True)]
)
def test_foreign_code_is_called_as_stock_calls_it(comfyui, device, kind, declines):
    """An attention override, and layers like ComfyUI-GGUF's. The comparison and the dry run count too."""
    block, arguments = build(comfyui, device, kind)
    calls, changes = [], {}
    if declines:  # after its first linear, for having more positions than tokens
        changes["pe"] = arguments()["pe"].repeat(1, 1, 2, 1, 1, 1)

    def override(host, *args, **kwargs):
        calls.append(repr([*map(described, args), {name: described(kwargs[name]) for name in sorted(kwargs)}]))
        return host(*args, **kwargs)

    for name, layer in block.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.LayerNorm):

            def counted(self, x, name=name):
                calls.append(repr([name, described(x)]))
                return super(type(self), self).forward_comfy_cast_weights(x)

            members = {"comfy_cast_weights": True, "forward_comfy_cast_weights": counted}
            layer.__class__ = type("Theirs", (type(layer),), members)

    def run(setting):
        calls.clear()
        changes["transformer_options"] = {OVERRIDE: override}
        return *call(block, setting, lambda: arguments() | changes), sorted(calls)

    (ours, served, our_calls), (stock, _, stock_calls) = run(OURS), run(OFF)
    assert our_calls == stock_calls and len(calls) > 6
    assert [len(found) for found in paths(served)] == [not declines, declines]
    assert difference(joined(ours), joined(stock)) < 1e-4


def test_a_foreign_norm_that_a_newer_flux_skips_is_skipped(comfyui, device, installed, monkeypatch):
    from host import newer

    installed.uninstall()
    with monkeypatch.context() as patch:
        newer.flux_norms(patch)
        installed.install()
        block, arguments = build(comfyui, device, "single")
        block.pre_norm.__class__ = type("Theirs", (torch.nn.LayerNorm,), {"forward": lambda self, x: -x})
        ours, served = call(block, OURS, arguments)
        assert paths(served) == ({"flux_single_block"}, set())
        assert difference(ours, call(block, OFF, arguments)[0]) < 1e-4
        installed.uninstall()


def test_an_error_in_foreign_code_is_raised_once(comfyui, device):
    block, arguments = build(comfyui, device, "krea2")
    calls = []

    def override(*args, **kwargs):
        calls.append(1)
        raise KeyError("theirs")

    with pytest.raises(KeyError, match="theirs"):
        call(block, OURS, lambda: arguments() | {"transformer_options": {OVERRIDE: override}})
    assert calls == [1]


@pytest.mark.every_pair
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kind", ["double", "single"])
def test_a_fused_block_updates_its_input_as_stock_does(comfyui, device, kind, dtype):
    block, arguments = build(comfyui, device, kind, dtype)

    def effects(setting):
        given = arguments()
        with torch.inference_mode(), Scope(setting).active() as scope:
            result = block(**given)
        streams = [given[name] for name in ("img", "txt", "x") if name in given]
        same = [new is old for new, old in zip(result if kind == "double" else [result], streams, strict=True)]
        return torch.cat(streams, 1), same, scope.served

    (ours, same, served), (stock, stock_same, _) = effects(OURS), effects(OFF)
    assert paths(served)[0] and same == stock_same
    assert difference(ours, stock) < 5e-3


def test_the_comparison_sees_through_massive_activations(comfyui, device, monkeypatch):
    from comfy.ldm.flux import layers

    stock = layers.apply_mod

    def negated(tensor, factor, shift=None, modulation_dims=None):
        return stock(tensor, factor if shift is not None else -factor, shift, modulation_dims)

    monkeypatch.setattr(layers, "apply_mod", written_in(layers, negated))
    block, arguments = build(comfyui, device, "single", torch.bfloat16)

    def massive():
        given = arguments()
        given["x"][..., :2] = 1e4
        return given

    fused, reasons = paths(call(block, OURS, massive)[1])
    assert not fused and reasons == {"the fused block did not match the stock one"}


def test_an_unknown_argument_means_the_stock_block(comfyui, device, installed, monkeypatch):
    from comfy.ldm.krea2 import model

    installed.uninstall()
    stock = model.SingleStreamBlock.forward

    def forward(self, *args, strength=1.0, **kwargs):
        return stock(self, *args, **kwargs) * strength

    with monkeypatch.context() as patch:
        patch.setattr(model.SingleStreamBlock, "forward", written_in(model, forward))
        installed.install()
        block, arguments = build(comfyui, device, "krea2")
        assert_left_alone(block, lambda: arguments() | {"strength": 2.0}, "'strength'")
        assert paths(call(block, OURS, arguments)[1]) == ({"krea2_block"}, set())
        installed.uninstall()


def test_an_error_of_ours_means_the_stock_block_and_keeps_no_tensor(comfyui, device, no_dry_runs, monkeypatch):
    from comfyui_amd_kernels.kernels.plan import Launch

    seen = []

    def fail(self, *tensors):
        if self.kernel.__name__ == "rows_kernel":
            seen.append(weakref.ref(tensors[-2]))
            raise RuntimeError("a fault of ours")
        launch(self, *tensors)

    launch = Launch.__call__
    monkeypatch.setattr(Launch, "__call__", fail)
    gc.disable()
    try:
        assert_left_alone(*build(comfyui, device, "krea2"), "a fault of ours")
        assert [result() for result in seen] == [None]  # nor is it tried again in this run
    finally:
        gc.enable()


@pytest.mark.every_pair
@pytest.mark.parametrize("how", ["use_backend", "hook"])
def test_a_fused_rope_gives_way_to_the_registry(comfyui, device, launches, monkeypatch, how):
    block, arguments = build(comfyui, device, "krea2")
    find, asked = comfy_kitchen.registry.get_implementation, []

    def hook(op, *args, **kwargs):
        asked.append(op)
        return find(op, "eager")

    if how == "hook":
        monkeypatch.setitem(vars(comfy_kitchen.registry), "get_implementation", hook)
    with comfy_kitchen.use_backend("eager") if how == "use_backend" else nullcontext():
        assert_left_alone(block, arguments, "has a say in apply_rope")
    assert {launch.kernel.__name__ for launch in launches} == {"attention_kernel"}
    assert asked == ["apply_rope"] * 4 * (how == "hook")


@pytest.mark.every_pair
def test_a_bypass_lora_that_is_gone_leaves_nothing_behind(comfyui, tiny):
    model = tiny.model("krea2")
    with torch.inference_mode():
        bypassed = comfyui.sd.load_bypass_lora_for_models(model, None, tiny.lora("krea2"), 1.0, 0.0)[0]
    sample(bypassed, OURS)
    ours, stock, served = both(model)
    assert paths(served) == ({"krea2_block"}, set())
    assert_close(ours, stock)


def test_a_subclass_that_only_tags_memory_is_served(comfyui, device):
    class Tagged(torch.Tensor):
        """With the habits of ComfyUI-GGUF's."""

        def clone(self):
            return self

        def new_empty(self, size):
            return super().new_empty(size)

    block, arguments = build(comfyui, device, "double")

    def tagged():
        return {name: value.as_subclass(Tagged) for name, value in arguments().items()}

    ours, served = call(block, OURS, tagged)
    assert paths(served) == ({"flux_double_block"}, set()) and ("fused_rope", "triton") in served
    assert difference(joined(ours), joined(call(block, OFF, arguments)[0])) < 1e-4


def test_a_callback_may_copy_the_models_options(tiny):
    model, copies = tiny.model("krea2").clone(), []

    def copying(executor, x, sigma, options, *args, **kwargs):
        copies.append(copy.deepcopy(options))
        return executor(x, sigma, copies[-1], *args, **kwargs)

    model.add_wrapper("predict_noise", copying)
    ours, stock, served = both(model)
    assert paths(served) == ({"krea2_block"}, set()) and len(copies) == 4
    assert_close(ours, stock)


def test_a_wrapper_may_write_to_the_prompt(tiny):
    """No later step sees it."""

    def negating(written):
        def negate(apply_model, args):
            prompt = written(args["c"]["c_crossattn"])
            prompt[:, :2] *= -1
            return apply_model(args["input"], args["timestep"], **args["c"] | {"c_crossattn": prompt})

        model = tiny.model("krea2").clone()
        model.set_model_unet_function_wrapper(negate)
        return model

    assert_close(sample(negating(lambda prompt: prompt), OURS)[0], sample(negating(torch.clone), OFF)[0])


def test_a_model_that_has_moved_is_left_out_alone(comfyui, device, tiny, installed, monkeypatch):
    from comfy.ldm.krea2 import model

    from comfyui_amd_kernels.nodes import AMDKernelsModel, status

    installed.uninstall()
    monkeypatch.delattr(model, "SingleStreamBlock")
    installed.install()
    assert list(patches.left_out()) == ["krea2"] and "SingleStreamBlock" in patches.left_out()["krea2"]
    (key,) = AMDKernelsModel.execute(tiny.model("flux")).ui["amd_kernels"]
    assert [(row["op"], row["implementation"]) for row in status.last_runs()[key]["served"]] == [("krea2", "left out")]
    block, arguments = build(comfyui, device, "single")
    assert paths(call(block, OURS, arguments)[1]) == ({"flux_single_block"}, set())


@pytest.mark.parametrize("overridden", [False, True])
def test_a_checkpoints_own_attention_is_obeyed(tiny, installed, monkeypatch, overridden):
    from comfy.ldm.modules.attention import attention_basic
    from host import newer

    installed.uninstall()
    newer.named_attention(monkeypatch)
    installed.install()
    model, calls = tiny.model("krea2").clone(), []
    model.set_model_compute_dtype(torch.bfloat16)  # which our own attention takes

    def named(q, k, v, heads, **kwargs):
        calls.append("named")
        return attention_basic(q, k, -v, heads, **kwargs)

    def override(host, *args, **kwargs):
        calls.append("override")
        return host(*args, **kwargs)

    model.model.diffusion_model.blocks[0].attn.comfy_attention.function = named
    if overridden:
        model.model_options["transformer_options"][OVERRIDE] = override
    ours, stock, served = both(model)
    assert paths(served) == ({"krea2_block"}, set()) and ("attention", "eager") in served
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]
    assert set(calls) == {"override" if overridden else "named"}
    assert difference(ours, stock) < 0.03


@pytest.mark.every_pair
def test_the_ops_of_a_network_are_known_before_it_loads(tiny):
    network = tiny.model("flux").model
    assert models.ops_for(network) == {"fused_rows", "fused_rope", "attention"}
    assert models.ops_for(network.diffusion_model.final_layer) == set()
    assert patches.left_out() == {}
