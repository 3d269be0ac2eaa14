"""A tiny model of each family against stock, through ComfyUI's loader and sampler."""

import pytest
import torch
from fusing import OFF, OURS, call, difference, paths
from torch.utils._pytree import tree_leaves

from comfyui_amd_kernels.dispatch.decide import run as run_op
from comfyui_amd_kernels.dispatch.scope import Scope, Setting

pytestmark = pytest.mark.usefixtures("installed")

FLUX = {"flux_double_block", "flux_single_block"}
# The blocks, the name on the node, and a layer for a LoRA.
FAMILIES = {
    "qwen-image": ({"qwen_image_block"}, "Qwen-Image", "transformer_blocks.0.attn.to_v"),
    "wan-5b": ({"wan_block"}, "Wan", "blocks.0.cross_attn.o"),
    "z-image": ({"z_image_block"}, "Z-Image", "layers.0.feed_forward.w3"),
    "minimax-h3": ({"minimax_h3_block"}, "MiniMax H3", "blocks.0.attn.out_proj"),
    "ltx": ({"ltx_block"}, "LTX 2", "transformer_blocks.0.attn2.to_v"),
    "chroma": (FLUX, "Chroma", "double_blocks.0.img_attn.proj"),
    "hunyuan-video": (FLUX, "HunyuanVideo", "double_blocks.0.img_attn.proj"),
}


def run(families, name, model, setting, **options):
    from comfyui_amd_kernels.patches.runs import Binding, bind_model

    binding = Binding(setting)
    with torch.inference_mode():
        return families.sample(name, bind_model(model, binding), **options), binding.scope.served


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


def first_frame_kept(families, name, model, shape=None):
    """As image-to-video nodes mask it, which gives that frame a timestep of its own."""
    latent = families.latent(name, model, shape)
    masks = [torch.ones_like(part) for part in (latent.unbind() if latent.is_nested else [latent])]
    masks[0][:, :, 0] = 0.25
    return {"noise_mask": type(latent)(masks) if latent.is_nested else masks[0]}


def conditions(families, name, model):
    """References, masks and timesteps by token: whichever the family has."""
    prompt_mask = {"attention_mask": torch.tensor([[1, 1, 0]])}
    if name == "qwen-image":
        edit = {"reference_latents": [random(1, 16, 1, 2, 4)], "reference_latents_method": "index_timestep_zero"}
        return {"cond": edit | prompt_mask}
    if name == "z-image":
        return {"cond": {"reference_latents": [random(1, 16, 2, 4)]}}
    if name == "chroma":
        return {"cond": {"attention_mask": torch.ones(1, 7, 7).tril().log(), "attention_mask_img_shape": (2, 2)}}
    if name == "hunyuan-video":
        return {"cond": {"guiding_frame_index": 0}}
    keyframe = {"minimax_keyframes": [{"resolved_frame_index": 0, "latent": random(1, 24, 1, 2, 4)}]}
    cond = {"minimax-h3": keyframe, "ltx": prompt_mask}.get(name)
    return {"cond": cond, **first_frame_kept(families, name, model)}


@pytest.mark.parametrize("name", FAMILIES)
def test_with_cfg_a_lora_references_masks_and_timesteps_by_token(families, name):
    from comfyui_amd_kernels.patches.recognise import describe_model

    (blocks, label, layer), plain = FAMILIES[name], families.model(name)
    model, options = families.with_lora(plain, layer), {"cfg": 2.0, **conditions(families, name, plain)}
    (ours, served), (stock, _) = (run(families, name, model, setting, **options) for setting in (OURS, OFF))
    assert paths(served) == (blocks, set()) and ("fused_rows", "triton") in served
    assert difference(ours, stock) < (0.03 if torch.cuda.is_available() else 1e-4)
    assert difference(run(families, name, plain, OFF, **options)[0], stock) > 5 * difference(ours, stock)
    assert describe_model(model) == f"{label} (not quantized)"


def compared(families, name, model, **options):
    """The difference from stock, and the ops that our kernels served."""
    (ours, served), (stock, _) = (run(families, name, model, setting, **options) for setting in (OURS, OFF))
    assert paths(served) == (FAMILIES[name][0], set())
    return difference(ours, stock), {op for op, implementation in served if implementation.startswith("triton")}


@pytest.mark.parametrize("name", FAMILIES)
def test_in_int8(families, monkeypatch, name):
    monkeypatch.setattr("comfyui_amd_kernels.fusion.linear.HALVED_FROM", 0)  # as at full size
    model = families.model(name, "int8")
    error, ops = compared(families, name, model, **conditions(families, name, model))
    assert error < 0.03 and "fused_int8_product" in ops


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name][0] != FLUX])
def test_in_every_other_format(families, tiny, name):
    """The layers of one checkpoint take turns, since the interpreter is too slow for a model in each."""
    formats = "fp8", "nvfp4", "w4a8", "int8_unrotated", "mxfp8", "fp8_e5m2", "w4a4", "fp8_native"
    if name == "ltx" and torch.cuda.is_available():  # fp8 hardware refuses its gates, which have 4 outputs here
        formats = formats[:-1]
    for format in formats:
        tiny.require(format)
    error, ops = compared(families, name, families.model(name, formats))
    assert error < 0.06 and {"fused_w4a8_product", "fp8_linear"} <= ops


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_a_packed_swiglu_in_halves(families, monkeypatch, format):
    monkeypatch.setattr("comfyui_amd_kernels.fusion.linear.HALVED_FROM", 0)
    assert compared(families, "minimax-h3", families.model("minimax-h3", format))[0] < 0.03


def test_lumina_2_shares_its_keys_and_overflows_fp16_as_stock_does(families):
    model = families.model("z-image", n_kv_heads=1, z_image_modulation=False)
    model.set_model_compute_dtype(torch.float16)
    mlp = model.model.diffusion_model.layers[0].feed_forward
    with torch.inference_mode():
        for layer, factor in ((mlp.w1, 300), (mlp.w3, 300), (mlp.w2, 1 / 64)):
            layer.weight *= factor
    assert compared(families, "z-image", model)[0] < 0.01


def test_ltx_2_0_with_a_guide_and_the_switches_of_its_guiders(families):
    """The switches change from one call to the next, and each setting is compared with stock on its own."""
    from comfy.ldm.lightricks.model import GuideAttentionMask

    model = families.model("ltx", apply_gated_attention=False, cross_attention_adaln=False, rope_type="interleaved")
    model = model.clone()

    def in_turn(args, extra):
        mask = GuideAttentionMask(4, 1, 2, torch.tensor([0.1, 0.0]).to(args["img"][0]))
        for switches in ({"stg_skip_self_attn": True, "run_ax": False}, {"run_vx": False}, {"v2a_cross_attn": False}):
            options = args["transformer_options"] | switches
            args |= extra["original_block"](args | {"transformer_options": options, "self_attention_mask": mask})
        return args

    model.set_model_patch_replace(in_turn, "dit", "double_block", 0)
    assert compared(families, "ltx", model)[0] < (0.03 if torch.cuda.is_available() else 1e-4)


@pytest.mark.parametrize("kind", ["image to video", "VACE", "HuMo", "causal", "pose", "animated"])
def test_wans_other_blocks(families, device, compiled_ahead, kind):
    """Twice with the same caches, which a dry run must leave as they are."""
    if (found := families.wan_calls(device).get(kind)) is None:
        pytest.skip("this ComfyUI has no Animate 2")
    name, block, arguments = found

    def twice(setting):
        given = arguments()
        with torch.inference_mode(), Scope(setting).active() as scope:
            results = [block(**given)]
            if "kv_cache" in given:
                given["kv_cache"]["end"] -= 7
                results.append(block(**given))
        leaves = [
            torch.as_tensor(leaf).float().flatten().cpu() for leaf in tree_leaves([results, given]) if leaf is not None
        ]
        return leaves, scope.served

    (ours, served), (stock, _) = twice(OURS), twice(OFF)
    assert paths(served) == ({name}, set()) and compiled_ahead
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name][0] != FLUX])
def test_foreign_code_is_called_as_stock_calls_it(families, name):
    """An attention override, and layers that keep their results. The comparison checks the values that they get."""
    model, calls, kept = families.model(name).clone(), [], []

    def override(host, q, k, v, *args, **kwargs):
        calls.append(repr([q.shape, k.shape, len(args), sorted(kwargs)]))
        return host(q, k, v, *args, **kwargs)

    def counted(self, x):
        calls.append(repr([self.path, x.shape]))
        result = super(type(self), self).forward_comfy_cast_weights(x)
        kept.append((result, result.clone()))
        return result

    for path, layer in model.model.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.LayerNorm):
            members = {"comfy_cast_weights": True, "forward_comfy_cast_weights": counted, "path": path}
            layer.__class__ = type("Theirs", (type(layer),), members)
    model.model_options["transformer_options"]["optimized_attention_override"] = override

    def observed(setting):
        calls[:], kept[:] = [], []
        served = run(families, name, model, setting)[1]
        return sorted(calls), sum(not torch.equal(*pair) for pair in kept), served

    (ours, overwritten, served), (stock, overwritten_by_stock, _) = observed(OURS), observed(OFF)
    assert paths(served) == (FAMILIES[name][0], set()) and ours == stock and overwritten <= overwritten_by_stock


@pytest.mark.parametrize(("name", "activation"), [("wan-5b", "gelu_tanh"), ("minimax-h3", "swiglu")])
def test_another_int8_kernel_still_gets_the_activation_to_fold(families, no_dry_runs, monkeypatch, name, activation):
    model, folded = families.model(name, "int8"), []
    setting = Setting(kernel="triton", overrides={"linear": "eager"})
    monkeypatch.setattr(
        "comfyui_amd_kernels.fusion.linear.run", lambda op, call: folded.append(call["input_act"]) or run_op(op, call)
    )
    ours, served = run(families, name, model, setting)
    assert paths(served) == (FAMILIES[name][0], set()) and folded == [activation]
    assert difference(ours, run(families, name, model, OFF)[0]) < 0.03


@pytest.mark.parametrize("forked", [False, True])
def test_ggufs_bare_layer_norms_are_fused_unless_they_differ(
    families, gguf_pack, device, monkeypatch, launches, forked
):
    _, block, arguments = families.wan_calls(device)["image to video"]
    kind = block.norm1.__class__ = block.norm2.__class__ = gguf_pack.ops.GGMLOps.LayerNorm
    if forked:
        monkeypatch.setattr(kind, "forward_comfy_cast_weights", lambda self, x: -x, raising=False)
    ours, served = call(block, OURS, arguments)
    assert paths(served) == ({"wan_block"}, set()) and difference(ours, call(block, OFF, arguments)[0]) < 1e-4
    assert [dict(launch.variant[3]).get("NORM") for launch in launches].count("layer") == (2 if forked else 6)


@pytest.mark.latest
def test_h3_as_its_templates_have_it_with_a_pruned_modulation_in_fp32(families, monkeypatch):
    monkeypatch.setattr("comfy.model_management.should_use_bf16", lambda *_, **__: True)
    model = families.model("minimax-h3", "int8", adaln_curve_grid=16, time_embed_dim=8)
    (ours, served), (stock, _) = (run(families, "minimax-h3", model, setting) for setting in (OURS, OFF))
    assert paths(served) == ({"minimax_h3_block"}, set())
    assert difference(ours, stock) < 0.03
