"""Whose setting holds when: branches, chains, LoRAs, partial loading, threads, training and torch.compile."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from comfyui_amd_kernels.dispatch.scope import Scope, Setting, current_scope

from .helpers import UNFUSED, bound, difference, ours

pytestmark = pytest.mark.usefixtures("installed")


def test_the_last_node_of_a_chain_wins_and_its_input_is_untouched(tiny, launches):
    model = tiny.model()
    first, earlier = bound(model, "triton")
    second, later = bound(first, "eager")
    tiny.sample(second)
    assert not launches and not earlier.scope.served and ("apply_rope", "eager") in later.scope.served
    tiny.sample(first)
    assert "apply_rope" in ours(earlier)
    assert not any(model.wrappers.values()) and not model.attachments


def test_each_run_decides_afresh_and_an_inner_run_does_not(tiny):
    model, seen = tiny.model(), []

    def note(executor, *args, **kwargs):
        seen.append(current_scope())
        if len(seen) == 1:
            tiny.sample(inner)
        seen.append(current_scope())
        return torch.zeros(1)

    inner = model.clone()
    for patcher in (model, inner):
        patcher.add_wrapper("outer_sample", note)
    tiny.sample(model)
    tiny.sample(model)
    assert len(seen) == 6 and len(set(seen[:4])) == 1 and seen[4] is not seen[0]


def test_an_error_leaves_no_setting_behind(tiny):
    model, _ = bound(tiny.model(), enabled=False)
    with pytest.raises(ZeroDivisionError):
        tiny.sample(model, callback=lambda *_: 1 / 0)
    assert current_scope().setting == Setting()


@pytest.mark.every_pair
def test_a_lora_merges_alike_before_and_after_the_node(tiny):
    model = tiny.model("krea2", "fp8")
    (before, first), (after, second) = bound(tiny.with_lora(model)), bound(model)
    assert torch.equal(tiny.sample(before), tiny.sample(tiny.with_lora(after)))
    assert ours(first) == ours(second) >= {"stochastic_rounding_fp8", "fp8_linear"}


def test_branches_share_a_merge_only_if_they_would_merge_alike(tiny):
    model = tiny.model("krea2", "fp8")
    assert bound(model, enabled=False)[0].patches_uuid == model.patches_uuid  # with no LoRA, nothing is reloaded
    merged = tiny.with_lora(model)
    (first, merging), (second, sharing), (third, own) = (
        bound(merged),
        bound(merged, rope="eager"),
        bound(merged, "eager"),
    )
    for branch in (first, second, third):
        tiny.sample(branch)
    merges = [
        {how for op, how in each.scope.served if op == "stochastic_rounding_fp8"} for each in (merging, sharing, own)
    ]
    assert merges == [{"triton"}, set(), {"eager"}]


@pytest.mark.every_pair
@pytest.mark.parametrize(("format", "linear"), [("fp8", "fp8_linear"), ("int8", "int8_linear")])
def test_partial_loading_with_a_lora(tiny, format, linear):
    def unload(executor, model, *args, **kwargs):
        prepared = executor(model, *args, **kwargs)
        model.partially_unload(model.offload_device, model.loaded_size())
        assert model.model.diffusion_model.get_submodule(tiny.LORA_LAYERS["krea2"]).weight_function
        return prepared

    model = tiny.model("krea2", format)
    plain = tiny.sample(bound(model, "eager")[0])
    model = tiny.with_lora(model)
    model.add_wrapper("prepare_sampling", unload)
    triton, binding = bound(model, quantize="eager")
    eager = tiny.sample(bound(model, "eager")[0])
    assert difference(tiny.sample(triton), eager) < 0.02 < difference(plain, eager)
    assert linear in ours(binding)


def test_a_step_on_another_thread_keeps_the_setting(tiny, launches):
    """As with several GPUs."""

    def elsewhere(executor, *args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.inference_mode()(executor), *args, **kwargs).result()

    model = tiny.model("krea2", "int8")
    model.add_wrapper("calc_cond_batch", elsewhere)
    model, binding = bound(model, "eager", rope="triton")
    tiny.sample(model)
    assert {launch.kernel.__name__ for launch in launches} == {"rope_kernel"}
    assert ("int8_linear", "eager") in binding.scope.served


@pytest.mark.every_pair
@pytest.mark.parametrize("name", ["apply_rope", "apply_rope1"])
def test_rope_is_patched_and_still_trains(comfyui, device, launches, monkeypatch, name):
    math = comfyui.ldm.flux.math
    generator = torch.Generator().manual_seed(0)
    xs = [torch.randn(1, heads, 3, 16, generator=generator).to(device) for heads in (4, 2)[: 2 - name.endswith("1")]]
    freqs = math.rope(torch.arange(3.0, device=device)[None], 16, 1000)[:, None]
    rope = getattr(math, name)
    with Scope(Setting(kernel="triton")).active():
        got = rope(*xs, freqs)[0]
        assert len(launches) == 1 and rope.__wrapped__
        monkeypatch.setattr(comfyui.model_management, "in_training", True)
        trained = rope(xs[0].requires_grad_(), *xs[1:], freqs)[0]
    assert len(launches) == 1 and difference(got, trained.detach()) < 1e-6
    trained.square().sum().backward()
    assert difference(xs[0].grad, 2 * xs[0].detach()) < 1e-5  # a rotation keeps the norm


def test_a_quantized_model_trains_as_in_stock(comfyui, tiny, device, monkeypatch):
    monkeypatch.setattr(comfyui.model_management, "in_training", True)
    network = comfyui.sd.load_diffusion_model_state_dict(tiny.weights("krea2", "fp8")).model.diffusion_model.to(device)
    generator, dtype, gradients = torch.Generator().manual_seed(0), network.first.weight.dtype, []
    x, context = (torch.randn(*shape, generator=generator).to(device, dtype) for shape in ((1, 16, 4, 4), (1, 2, 480)))
    for setting in (Setting(kernel="triton"), Setting(enabled=False)):
        with Scope(setting).active():
            output = network(x.requires_grad_(), torch.ones(1, device=device), context)
            gradients += torch.autograd.grad(output.square().sum(), x)
    assert difference(*gradients) < 4 * max(torch.finfo(dtype).eps, 1e-5)


def test_a_compiled_model_follows_each_branch(tiny, launches):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    model = tiny.model("krea2", "fp8")
    with Scope(Setting(kernel="eager", overrides=UNFUSED)).active():
        want = tiny.sample(model)
    set_torch_compile_wrapper(model, "eager", keys=["diffusion_model.blocks.0.attn"])
    (triton, binding), (off, _) = bound(model), bound(model, enabled=False)
    try:
        assert difference(tiny.sample(triton), want) < 0.02 and "apply_rope" in ours(binding)
        launches.clear()
        assert difference(tiny.sample(off), want) < 0.02 and not launches
    finally:
        torch.compiler.reset()


def test_the_runs_of_one_prompt_share_a_record(comfyui):
    from comfy_execution.utils import CurrentNodeContext

    from comfyui_amd_kernels.dispatch.scope import Setting, current_scope
    from comfyui_amd_kernels.patches.runs import Binding, begin_run

    binding, records = Binding(Setting()), []
    for prompt, op in (("first", "generate"), ("first", "encode"), ("second", "encode")):
        with CurrentNodeContext(prompt, "1"), begin_run(binding):
            current_scope().served[op, "eager"] = ""
        records.append([op for op, _ in binding.scope.served])
    assert records == [["generate"], ["generate", "encode"], ["encode"]]


@pytest.mark.every_pair
@pytest.mark.parametrize("how", ["loaded", "saved"])
def test_off_merges_as_stock_outside_a_run_too(comfyui, tiny, installed, launches, how):
    def merged(model):
        key = f"diffusion_model.{tiny.LORA_LAYERS['krea2']}.weight"
        with torch.inference_mode():
            if how == "saved":  # as a lazy parameter of the saved state does
                return model.patch_weight_to_device(key, model.load_device, return_weight=True)._qdata
            comfyui.model_management.load_models_gpu([model], force_full_load=True)
            return model.model.state_dict()[key]

    off, _ = bound(tiny.with_lora(tiny.model("krea2", "int8")), enabled=False)
    launches.clear()
    weight = merged(off)
    assert not launches
    installed.uninstall()
    assert torch.equal(weight, merged(tiny.with_lora(tiny.model("krea2", "int8"))))


@pytest.mark.parametrize("enabled", [True, False])
def test_a_missing_text_encoder_or_vae_is_passed_on_for_comfyui_to_report(comfyui, enabled):
    from comfyui_amd_kernels.nodes import AMDKernelsCLIP, AMDKernelsVAE

    assert AMDKernelsCLIP.execute(None, enabled=enabled).args == (None,)
    assert AMDKernelsVAE.execute(None, enabled=enabled).args == (None,)
    (invalid,) = AMDKernelsVAE.execute(comfyui.sd.VAE({}), enabled=enabled).args
    with pytest.raises(RuntimeError, match="VAE is invalid"):
        invalid.decode(torch.zeros(1, 4, 2, 2))
