"""When ComfyUI's attention is sent to our kernel."""

from functools import partial

import pytest
import torch
from fusing import OFF, OURS, difference, sample
from torch.nn.attention import SDPBackend, sdpa_kernel

from comfyui_amd_kernels.dispatch.scope import Scope, Setting
from comfyui_amd_kernels.ops.sample import Sample

FUNCTIONS = ("attention_pytorch", "attention_sub_quad", "attention_split", "attention_basic")
OVERRIDE = "optimized_attention_override"


@pytest.fixture
def host(comfyui):
    from comfy.ldm.modules import attention

    return attention


def compare(function, launches, setting=OURS):
    """Whether our kernel ran, and the reason that the node shows if not."""
    with Scope(OFF).active(), sdpa_kernel(SDPBackend.MATH):  # on a GPU, the others differ on a query with no key
        stock = function()
    assert not launches
    with Scope(setting).active() as scope:
        result = function()
    assert (result.shape, result.dtype) == (stock.shape, stock.dtype)
    assert difference(result, stock) < (1e-5 if stock.dtype == torch.float32 else 3e-3)
    return bool(launches), scope.served.get(("attention", "eager"))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("mask", [None, (9, 7), (2, 9, 7), (2, 1, 1, 7), (1, 2, 9, 7)], ids=str)
def test_each_function_is_served_without_transformer_options(installed, host, device, launches, name, mask):
    s = Sample(device, torch.float32 if mask else torch.float16)
    arguments = (s.normal(2, 9, 128), s.normal(2, 7, 128), s.normal(2, 7, 128), 2, mask and s.normal(*mask))
    assert compare(partial(getattr(host, name), *arguments), launches) == (True, None)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("attention_pytorch", {"scale": 0.05, "skip_output_reshape": True, "transformer_options": {}}, None),
        ("attention_pytorch", {"mask": torch.ones(9, 7).tril(-1).bool()}, None),
        ("attention_sub_quad", {"mask": torch.ones(9, 7).tril().bool()}, "its own reading"),
        ("attention_pytorch", {"window": 3}, "an option"),
        ("attention_pytorch", {"transformer_options": {OVERRIDE: lambda f, *a, **k: -f(*a, **k)}}, "override"),
    ],
)
def test_options(installed, host, device, launches, name, options, reason):
    s = Sample(device, torch.float16)
    options = {name: value.to(device) if name == "mask" else value for name, value in options.items()}
    arguments = (s.normal(2, 9, 128), s.normal(2, 7, 128), s.normal(2, 7, 128), 2)
    ours, why = compare(partial(getattr(host, name), *arguments, **options), launches)
    assert (not ours and reason in why) if reason else (ours and not why)


def test_calls_that_stock_reads_in_its_own_way_are_left_to_it(installed, host, device, launches):
    s = Sample(device, torch.float32)
    q, narrow = s.normal(1, 8, 128), s.normal(1, 6, 64)
    for call, reason in [
        (partial(host.attention_pytorch, q, narrow, narrow, 2), "a shape"),  # three keys of two heads
        (partial(host.attention_sub_quad, query=q, key=q, value=q, heads=2), "an option"),
        (partial(host.attention_pytorch, q[:, :1], q, q, 2), "one query"),
        (torch.autocast(device.type)(partial(host.attention_pytorch, q, q, q, 2)), "autocast"),
    ]:
        ours, why = compare(call, launches)
        assert not ours and reason in why


def test_a_call_that_needs_a_gradient_gets_one(installed, host, device, launches):
    q = Sample(device, torch.float32).normal(1, 8, 128).requires_grad_()
    with torch.enable_grad(), Scope(OURS).active():
        assert host.attention_pytorch(q, q, q, 2).requires_grad and not launches


def test_causal_attention_is_served(installed, comfyui, device, launches):
    q, k, v = Sample(device, torch.float32).normal(3, 1, 2, 9, 64)
    assert compare(partial(comfyui.ops.scaled_dot_product_attention, q, k, v, is_causal=True), launches)[0]


def test_a_text_encoder_reaches_the_kernel(installed, comfyui, device, launches):
    """CLIP adds its padding to its causal mask, so a padded query sees only hidden keys."""
    from comfy.clip_model import CLIPTextModel_

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = sizes | {"hidden_act": "gelu", "max_position_embeddings": 9, "eos_token_id": 1}
    encoder, s = CLIPTextModel_(config, torch.float32, device, comfyui.ops.manual_cast), Sample(device, torch.float32)
    for parameter in encoder.parameters():
        parameter.data = s.normal(*parameter.shape) / 4
    tokens = torch.arange(9, device=device)[None]
    with torch.inference_mode():
        assert compare(lambda: encoder(tokens, (tokens > 1) & (tokens < 7))[0], launches) == (True, None)


def test_uninstalling_puts_comfyuis_functions_back(installed, host, device, launches):
    installed.uninstall()
    for name in FUNCTIONS:
        function = getattr(host, name)
        assert function.__wrapped__ in [cell.cell_contents for cell in function.__closure__]
    assert torch.equal(*attend_once(device, OURS)) and not launches


@pytest.mark.parametrize("fusion", ["triton", "eager"])
def test_a_model_reaches_the_kernel_fused_or_not(installed, tiny, fusion):
    model = tiny.model("krea2").clone()
    model.set_model_compute_dtype(torch.bfloat16)
    ours, served = sample(model, Setting(kernel="triton", overrides={"fusion": fusion}))
    assert ("attention", "triton") in served
    assert difference(ours, sample(model, OFF)[0]) < 0.03
    assert not any(
        op == "attention"
        for op, _ in sample(model, Setting(overrides={"attention": "eager", "fusion": "eager"}, kernel="triton"))[1]
    )


def attend_once(device, setting):
    from comfy.ldm.modules.attention import attention_pytorch

    q = Sample(device, torch.float16).normal(1, 9, 128)
    with Scope(setting).active():
        result = attention_pytorch(q, q, q, 2)
    with Scope(OFF).active():
        return result, attention_pytorch(q, q, q, 2)


def test_auto_keeps_an_sdpa_that_another_pack_put_in(installed, device, launches, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, k, v, **_: 2 * v)
    assert torch.equal(*attend_once(device, Setting())) and not launches


def test_comfyui_runs_the_call_when_every_candidate_has_failed(installed, device, launches, monkeypatch):
    from comfyui_amd_kernels.dispatch.store import Store
    from comfyui_amd_kernels.dispatch.verdicts import FAILED, Trial, Verdict

    failures = dict.fromkeys(("eager", "triton"), Trial(FAILED, "it faulted"))
    monkeypatch.setattr(Store, "verdict", lambda self, op, dtype, trials: Verdict(op, failures))
    assert torch.equal(*attend_once(device, OURS)) and not launches


@pytest.mark.parametrize(
    ("dtype", "shape", "apart"),
    [(torch.float16, (9, 7), True), (torch.float16, (2, 1, 1, 7), False), (torch.float32, (9, 7), False)],
    ids=str,
)
@pytest.mark.parametrize("winner", ["triton", "eager"])
def test_an_fp16_mask_for_each_query_has_its_own_verdict(
    installed, host, device, launches, monkeypatch, dtype, shape, apart, winner
):
    from comfyui_amd_kernels.dispatch.verdicts import Ranking, Verdict

    winners = {"attention": "triton", "biased_attention": winner}
    monkeypatch.setattr(Verdict, "ours_first", lambda self, *_: Ranking((winners[self.op.name],), ""))
    s = Sample(device, dtype)
    arguments = s.normal(2, 9, 128), s.normal(2, 7, 128), s.normal(2, 7, 128), 2, s.normal(*shape)
    ran, _ = compare(partial(host.attention_pytorch, *arguments), launches)
    assert ran == (winner == "triton" or not apart)
