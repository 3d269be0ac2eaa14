"""Real ComfyUI VAEs and a UNet, small and with random weights, against stock."""

import copy
import importlib

import pytest
import torch
from conv.watching import TorchConvolutions, assert_all_ours, assert_close, normal, pack
from host.helpers import Allocations
from host.server import Graph

import comfyui_amd_kernels
from comfyui_amd_kernels.dispatch.scope import Scope, Setting
from harness import DEVICE, needs_gpu

TINY_UNET = {
    "model_channels": 32, "channel_mult": [1, 2], "num_res_blocks": [1, 1], "num_head_channels": 16,
    "adm_in_channels": 8, "context_dim": 8, "transformer_depth": [0, 1], "transformer_depth_middle": 1,
    "transformer_depth_output": [0, 0, 1, 1],
}  # fmt: skip

pytestmark = pytest.mark.usefixtures("split_vae_attention", "inference")


@pytest.fixture(scope="module")
def made(comfyui):
    return importlib.import_module("comfyui_amd_kernels.testbed.vae_models")


@pytest.fixture(scope="module")
def wan(made):
    return made.vae("krea2", DEVICE, torch.float32, 8)


@pytest.fixture(scope="module")
def flux(made):
    return made.vae("flux", DEVICE, torch.float32, 32)


def through_the_node(vae, **values):
    from comfyui_amd_kernels.nodes.vae import AMDKernelsVAE

    return AMDKernelsVAE.execute(vae, **{"enabled": True, "kernel": "triton"} | values).args[0]


@pytest.mark.parametrize("frames", [1, 3])
def test_wan_decodes_images_and_video(wan, frames):
    assert_all_ours(lambda: wan.decode(normal(1, 16, frames, 1, 2)), "Wan VAE block", "RMS norm", "vae_attention")


@pytest.mark.parametrize("frames", [pytest.param(1, marks=pytest.mark.every_pair), 5])
def test_wan_encodes_images_and_video(wan, frames):
    assert_all_ours(lambda: wan.encode(normal(frames, 8, 16, 3).sigmoid()), "Wan VAE block")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_wan_in_half_precision_is_as_near_the_truth_as_stock(made, wan, dtype):
    vae, latent = made.vae("krea2", DEVICE, dtype, 8), normal(2, 16, 1, 2, 2)
    truth = wan.decode(latent)
    got, stock = assert_all_ours(lambda: vae.decode(latent), tolerance=0.05)
    assert (got - truth).norm() < 1.2 * (stock - truth).norm()


def test_wan_decodes_in_tiles(wan):
    assert_all_ours(lambda: wan.decode_tiled(normal(1, 16, 1, 2, 3), tile_x=2, tile_y=2, overlap=1))


def test_wan_encodes_in_tiles(wan):
    assert_all_ours(lambda: wan.encode_tiled(normal(1, 16, 24, 3).sigmoid(), tile_x=16, tile_y=16, overlap=8))


def test_flux_decodes(flux):
    served = ("VAE block", "VAE upsampling", "group norm", "vae_attention")
    assert_all_ours(lambda: flux.decode(normal(1, 16, 2, 2)), *served)


@pytest.mark.every_pair
def test_a_small_sdxl_vae_encodes(small_kl):
    got, _ = assert_all_ours(lambda: small_kl.encode(normal(1, 3, 6, 8)), "VAE block", "VAE downsampling")
    assert got.is_contiguous()


@needs_gpu
@pytest.mark.parametrize("name", ["krea2", "flux", "sdxl"])
def test_a_full_size_vae_whole_and_in_tiles(made, name):
    vae, picture = made.vae(name, DEVICE), normal(1, 200, 264, 3).sigmoid()
    latent, _ = assert_all_ours(lambda: vae.encode(picture), tolerance=0.05)
    assert_all_ours(lambda: vae.decode(latent), tolerance=0.05)
    compiled = importlib.import_module("comfyui_amd_kernels.testbed.binaries").compiled_kernels
    before = compiled()
    assert_all_ours(lambda: vae.decode_tiled(latent, tile_x=16, tile_y=16, overlap=3), tolerance=0.05)
    assert_all_ours(lambda: vae.encode_tiled(picture, tile_x=128, tile_y=128, overlap=24), tolerance=0.05)
    assert compiled() == before


@pytest.mark.every_pair
def test_a_unet_matches_and_its_blocks_keep_stocks_layout(made):
    unet, layouts = made.unet(DEVICE, torch.float32, **TINY_UNET), []

    def patch(h, options):
        layouts.append(h.is_contiguous())
        return h

    inputs = (normal(1, 4, 4, 6), normal(1), normal(1, 3, 8), normal(1, 8))
    options = {"patches": {"input_block_patch": [patch]}}
    assert_all_ours(lambda: unet(*inputs, transformer_options=options), "UNet block", "UNet upsampling")
    assert layouts and all(layouts)


@pytest.fixture
def small_kl(made):
    from comfy.ldm.models.autoencoder import AutoencoderKL

    config = made.KL | {"ch": 32, "ch_mult": [1, 1], "num_res_blocks": 1, "z_channels": 4}
    return made.network(lambda: AutoencoderKL(ddconfig=config, embed_dim=4), DEVICE)


@pytest.fixture
def small_wan(made):
    """Its blocks keep their width, and one of them resamples in time."""
    from comfy.ldm.wan.vae import WanVAE

    return made.network(lambda: WanVAE(8, 2, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True]), DEVICE)


def reasons(scope):
    return {reason for (_, how), reason in scope.served.items() if how == "stock"}


@pytest.mark.parametrize("in_strips", [False, True])
def test_flux2s_vae_on_a_newer_comfyui(small_kl, monkeypatch, in_strips):
    from host import newer

    newer.flux2_vae(monkeypatch, small_kl.decoder, in_strips)
    latent = normal(1, 4, 2, 2)
    if not in_strips:
        assert_all_ours(lambda: small_kl.decode(latent), "VAE decoder", "VAE block", "VAE upsampling")
        return
    want = small_kl.decode(latent)
    with pack() as scope:
        assert_close(small_kl.decode(latent), want)
    assert reasons(scope) == {"ComfyUI runs it in strips, in less memory"}


@pytest.mark.parametrize(("frames", "strip_elements"), [(5, 2**24), (1, 8 * 4 * 4)])
def test_wans_vae_on_a_newer_comfyui(small_wan, monkeypatch, frames, strip_elements):
    from host import newer

    newer.wan_vae(monkeypatch, strip_elements)
    video = normal(1, 3, frames, 8, 4)
    want = small_wan.encode(video)
    with pack() as scope:
        assert_close(small_wan.encode(video), want)
    assert not scope.torch_convolutions
    assert {("Wan VAE block", "fused"), ("Wan VAE resampling", "fused")} <= scope.served.keys()
    assert reasons(scope) == ({"ComfyUI runs it in strips, in less memory"} if frames == 1 else set())


def test_seamless_tiling_stays_fused(small_kl, few_launches):
    for layer in small_kl.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"
    assert_all_ours(lambda: small_kl.decode(normal(1, 4, 2, 3)), "VAE block", "VAE upsampling")
    assert_all_ours(lambda: small_kl.encoder(normal(1, 3, 4, 6)), "VAE downsampling")


def test_a_function_that_is_replaced_between_runs_is_noticed(small_kl, monkeypatch):
    from comfy.ldm.modules.diffusionmodules import model as kl

    block, x = small_kl.decoder.up[1].upsample, normal(1, 32, 2, 3)
    with pack():
        before = block(x)
        monkeypatch.setattr(kl, "interpolate_up", lambda x, scale_factor: x.tile(2, 2))
        with Scope(Setting(kernel="triton")).active() as scope:
            after = block(x)
    assert_close(after, block(x))
    assert not torch.allclose(before, after) and "interpolate_up" in scope.served["VAE upsampling", "stock"]


def test_a_whole_vae_compiles_together_and_once(small_wan, launches, compiled_ahead):
    video = normal(1, 3, 1, 4, 4)
    assert_all_ours(lambda: (small_wan.encode(video), small_wan.encode(video))[1], "Wan VAE encoder")
    (together,) = compiled_ahead
    assert {launch.variant for launch in launches} == together


def test_a_blocks_first_call_takes_less_memory_than_stocks(small_wan, no_launches):
    block, x = small_wan.encoder.downsamples[0], normal(1, 8, 1, 64, 64)
    with pack() as scope, Allocations() as ours:
        block(x)
    with Allocations() as stock:
        block(x)
    assert ("Wan VAE block", "fused") in scope.served and ours.peak < stock.peak and not ours.live


def test_two_branches_of_one_vae_keep_their_own_settings(wan, launches):
    latent = normal(1, 16, 1, 1, 2)
    stock, estimate = wan.decode(latent), wan.memory_used_decode(latent.shape, wan.vae_dtype)
    with pack():
        on = through_the_node(wan)
        for values in ({"enabled": False}, {"kernel": "eager"}, {"conv": "eager"}):
            off = through_the_node(on, **values)
            assert torch.equal(off.decode(latent), stock)
            assert off.memory_used_decode(latent.shape, wan.vae_dtype) == estimate
        assert not launches
        assert_close(on.decode(latent), stock)
    assert launches
    assert torch.equal(on.decode(latent), stock)  # uninstalled


def _hook(block, monkeypatch):
    block.residual[0].register_forward_hook(lambda layer, x, out: out * 2)


def _wrap(block, monkeypatch):
    block.residual[3].forward = lambda x: x


def _patch_a_class(block, monkeypatch):
    monkeypatch.setattr(torch.nn.SiLU, "forward", lambda self, x: x.relu())


def _patch_torchs_convolution(block, monkeypatch):
    original = torch.nn.Conv3d._conv_forward
    monkeypatch.setattr(torch.nn.Conv3d, "_conv_forward", lambda *args: -original(*args))


def _rescale(block, monkeypatch):
    block.residual[3].scale *= 1.5


def _rebuild(block, monkeypatch):
    """Only the comparison can notice this."""
    block.residual[4] = torch.nn.Identity()


@pytest.mark.every_pair
@pytest.mark.parametrize("alter", [_hook, _wrap, _patch_a_class, _patch_torchs_convolution, _rescale, _rebuild])
def test_an_altered_block_runs_as_stock(wan, alter, monkeypatch):
    block, x = copy.deepcopy(wan.first_stage_model.decoder.middle[0]).to(DEVICE), normal(1, 32, 2, 3, 4)
    plain = block(x)
    alter(block, monkeypatch)
    want = block(x)
    assert not torch.allclose(want, plain)
    with pack() as scope:
        assert_close(block(x), want)
    assert [how for name, how in scope.served if name == "Wan VAE block"] == ["stock"]


@pytest.fixture
def conv(comfyui):
    layer = comfyui.ops.disable_weight_init.Conv2d(4, 4, 3, padding=1, device=DEVICE)
    layer.load_state_dict({"weight": normal(4, 4, 3, 3), "bias": normal(4)})
    return layer


@pytest.mark.parametrize("enabled", [True, False])
def test_a_later_patch_of_torchs_class_is_kept(conv, enabled, monkeypatch):
    with pack(enabled=enabled):
        monkeypatch.setattr(torch.nn.Conv2d, "_conv_forward", lambda self, x, weight, bias: x)
        assert conv(x := normal(1, 4, 3, 3)) is x


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_a_layer_of_any_other_model_keeps_its_inputs_layout(conv, layout, mode):
    conv.padding_mode, conv.weight_function = mode, [lambda weight: weight * 2]
    got, _ = assert_all_ours(lambda: conv(normal(2, 4, 5, 3).contiguous(memory_format=layout)))
    assert got.is_contiguous(memory_format=layout)


def test_gradients_and_autocast_stay_with_torch(made, launches):
    with torch.inference_mode(False), torch.enable_grad():
        block = made.vae("krea2", DEVICE, torch.float32, 8).first_stage_model.decoder.middle.to(DEVICE)
        x = normal(1, 32, 1, 3, 4).requires_grad_()
        want = torch.autograd.grad(block(x).square().sum(), x)[0]
        with pack():
            assert_close(torch.autograd.grad(block(x).square().sum(), x)[0], want)
            with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16):
                assert block[0].residual[2](x).dtype == torch.bfloat16
    assert not launches


def test_torch_compile_traces_the_stock_blocks(wan, launches):
    block, x = copy.deepcopy(wan.first_stage_model.decoder.middle[0]).to(DEVICE), normal(1, 32, 1, 3, 4)
    want = block(x)
    comfyui_amd_kernels.install()
    try:
        assert_close(torch.compile(block, backend="eager", fullgraph=True)(x), want)
    finally:
        comfyui_amd_kernels.uninstall()
    assert not launches


@pytest.mark.every_pair
@pytest.mark.parametrize(
    ("arch", "asked", "miopen"),
    [("gfx1103", "0", False), ("gfx1201", "0", False), ("gfx1201", "1", True), ("gfx1030", "0", True)],
)
def test_torchs_convolution_gets_miopen_only_where_comfyui_leaves_it_on(conv, arch, asked, miopen, monkeypatch):
    from comfyui_amd_kernels.kernels.gpu import Gpu
    from comfyui_amd_kernels.patches.conv import calls

    monkeypatch.setenv("COMFYUI_ENABLE_MIOPEN", asked)
    with pack(kernel="eager") as scope, monkeypatch.context() as patch:
        patch.setattr(calls, "gpu_of", lambda device: Gpu.named(device, arch))
        conv(normal(1, 4, 3, 3))
        patch.setattr(torch.version, "hip", "7.0")
        patch.setattr(torch.backends.cudnn, "enabled", True)  # as another pack might
        conv(normal(1, 4, 3, 3))
        with pytest.raises(RuntimeError):
            conv(normal(1, 5, 3, 3))
        assert torch.backends.cudnn.enabled
    assert scope.torch_convolutions == [True, miopen, miopen]


def test_miopen_is_timed_like_any_peer_but_searches_for_the_timed_cases_alone(monkeypatch):
    from comfyui_amd_kernels.ops import peers
    from comfyui_amd_kernels.ops.conv import CONV, DEPTHWISE_CONV
    from comfyui_amd_kernels.ops.sample import Sample
    from comfyui_amd_kernels.patches import selftest
    from comfyui_amd_kernels.selftest.peers import child_environment

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)  # as ComfyUI leaves it on RDNA2
    monkeypatch.setattr(peers, "current", selftest._peers())
    for case in (*CONV.cases, *DEPTHWISE_CONV.cases):
        assert case.build(Sample("meta", torch.float16))["miopen"] == (case.use == "time")
    assert child_environment()["MIOPEN_FIND_ENFORCE"] == "NONE"


def test_no_case_of_the_self_test_can_start_miopen(monkeypatch):
    from comfyui_amd_kernels.kernels.plan import Declined
    from comfyui_amd_kernels.ops.conv import CONV
    from comfyui_amd_kernels.ops.reference import formula
    from comfyui_amd_kernels.ops.sample import Sample

    calls = [case.build(Sample("meta", torch.float16)) for case in CONV.cases]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with TorchConvolutions() as watch:
        for call in calls:
            CONV.stock("eager", call)(**call)
            formula(CONV.problem(**call))
            with pytest.raises(Declined):
                CONV.stock("hip", call)
    assert watch.seen and not any(watch.seen)


@pytest.mark.every_pair
def test_the_estimate_drops_only_while_the_model_is_plain(flux):
    def told():
        return flux.memory_used_decode((1, 16, 128, 128), torch.float32)

    stock = told()
    with pack():
        assert told() < stock / 3
        assert flux.memory_used_decode((1, 16, 8, 8), torch.float32) == stock / 16**2  # too small to matter
        with flux.first_stage_model.decoder.conv_in.register_forward_hook(lambda *_: None):
            assert told() == stock
    assert told() == stock


def test_the_estimate_stays_stocks_where_our_convolution_failed_or_is_untested(flux, monkeypatch):
    from comfyui_amd_kernels.dispatch.store import Store
    from comfyui_amd_kernels.dispatch.verdicts import FAILED, Trial, Verdict
    from comfyui_amd_kernels.patches.conv import memory

    shape = (1, 16, 128, 128)
    stock = flux.memory_used_decode(shape, torch.float32)
    monkeypatch.setattr(memory, "INTERPRETED", False)
    for kernel, trials in (("auto", {}), ("triton", {"triton": Trial(FAILED, "wrong numbers")})):
        monkeypatch.setattr(Store, "verdict", lambda store, op, dtype, _=None, trials=trials: Verdict(op, trials))
        with pack(kernel=kernel):
            assert flux.memory_used_decode(shape, torch.float32) == stock


@needs_gpu
@pytest.mark.parametrize(("name", "frames"), [("flux", 1), ("krea2", 1), ("krea2", 17)])
def test_the_estimate_covers_the_peak_and_little_more(made, name, frames):
    vae, picture = made.vae(name, DEVICE), normal(frames, 768, 1024, 3).sigmoid()
    with pack():
        latent = vae.encode(picture)
        pixels = (1, 3, *[frames] * (name == "krea2"), 768, 1024)
        for way, x, shape in (("encode", picture, pixels), ("decode", latent, latent.shape)):
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            getattr(vae, way)(x)
            peak = torch.cuda.max_memory_allocated() - held
            assert 1.2 * peak < getattr(vae, f"memory_used_{way}")(shape, vae.vae_dtype) < 2.2 * peak


def test_running_out_of_memory_reaches_the_tiled_retry(wan, no_dry_runs, monkeypatch, caplog):
    """Launches are left out: tiles are at least 32 latent pixels wide, too many for the interpreter."""
    from comfyui_amd_kernels.kernels.plan import Launch

    widths = []

    def launch(self, *tensors):
        if (
            self.kernel.__name__ == "conv_kernel"
            and tensors[0].shape[1] == 16 == tensors[-1].shape[1]
            and tensors[0].shape[-2] == 8
        ):
            widths.append(tensors[0].shape[-1])
            if tensors[0].shape[-1] == 512:
                raise torch.OutOfMemoryError("out of memory")

    with pack():
        wan.decode(normal(1, 16, 1, 1, 1))
        monkeypatch.setattr(Launch, "__call__", launch)
        picture = wan.decode(normal(1, 16, 1, 8, 512))
    assert "retrying with tiled" in caplog.text
    assert picture.shape == (1, 1, 64, 4096, 3)
    assert widths[0] == 512 > max(widths[1:])


def test_a_server_decodes_through_the_node(server, tiny):
    graph = Graph()
    vae = graph.add("VAELoader", vae_name=server.add("vae", "wan", tiny.weights("vae")))
    picture = graph.add("EmptyImage", width=8, height=8, batch_size=1, color=0x3080C0)
    for name, enabled in (("off", False), ("on", True)):
        bound = graph.add("AMDKernelsVAE", vae=vae, enabled=enabled, kernel="triton")
        graph.report(name, graph.add("VAEDecode", vae=bound, samples=graph.add("VAEEncode", vae=bound, pixels=picture)))
    result = server.run(graph)
    assert_close(result["on"]["value"], result["off"]["value"], 0.05)
    assert not torch.equal(result["on"]["value"], result["off"]["value"])
