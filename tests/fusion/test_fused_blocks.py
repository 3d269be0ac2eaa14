"""Single blocks: 16-bit streams, Flux.2, and hosts that are not what we restated."""

import pytest
import torch
from fusing import OFF, OURS, assert_left_alone, build, call, difference, joined, paths
from host.helpers import written_in

from comfyui_amd_kernels.dispatch.scope import Scope

pytestmark = pytest.mark.usefixtures("installed")


@pytest.mark.parametrize("dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.every_pair), torch.float16])
@pytest.mark.parametrize(
    ("kind", "flux2"), [("krea2", False), ("double", False), ("single", False), ("double", True), ("single", True)]
)
def test_a_fused_block_is_as_accurate_as_stock(comfyui, device, kind, flux2, dtype):
    block, arguments = build(comfyui, device, kind, dtype, flux2)
    ours, served = call(block, OURS, arguments)
    stock = call(block, OFF, arguments)[0]
    precise, precise_arguments = build(comfyui, device, kind, torch.float32, flux2)
    exact = joined(call(precise, OFF, precise_arguments)[0])
    assert len(paths(served)[0]) == 1 and not paths(served)[1]
    assert difference(joined(ours), exact) <= 1.05 * difference(joined(stock), exact)


def test_a_fused_block_leaves_its_input_alone(comfyui, device):
    block, arguments = build(comfyui, device, "krea2")
    shared = arguments()
    call(block, OURS, lambda: shared)
    assert torch.equal(shared["x"], arguments()["x"])


def test_a_release_that_computes_something_else_is_noticed(comfyui, device, monkeypatch):
    """Its code is where ComfyUI's is, so only the comparison can tell."""
    from comfy.ldm.krea2 import model

    changed = written_in(model, lambda self, x: self.down(torch.nn.functional.gelu(self.gate(x)) * self.up(x)))
    monkeypatch.setattr(model.SwiGLU, "forward", changed)
    assert_left_alone(*build(comfyui, device, "krea2"), "did not match")


def test_a_method_that_another_pack_replaced_is_noticed(comfyui, device, monkeypatch):
    """It changes nothing on the first call, so only its origin can tell."""
    from comfy.ldm.flux import layers

    stock = layers.QKNorm.forward
    monkeypatch.setattr(layers.QKNorm, "forward", lambda *args: stock(*args))
    assert_left_alone(*build(comfyui, device, "double"), "another pack")


def test_an_unknown_activation_is_left_alone(comfyui, device):
    block, arguments = build(comfyui, device, "single")
    block.mlp_act = torch.nn.GELU()
    assert_left_alone(block, arguments, "activation")


def test_blocks_with_other_settings_are_compared_separately(comfyui, device, monkeypatch):
    from comfy.ldm.krea2 import model

    def forward(self, x):
        return self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x)) * self.strength

    monkeypatch.setattr(model.SwiGLU, "forward", written_in(model, forward))
    (usual, arguments), (other, _) = (build(comfyui, device, "krea2", seed=seed) for seed in (0, 1))
    usual.mlp.strength, other.mlp.strength = 1.0, 2.0

    def in_turn(x, **rest):
        return other(usual(x, **rest), **rest)

    ours, served = call(in_turn, OURS, arguments)
    assert paths(served) == ({"krea2_block"}, {"the fused block did not match the stock one"})
    assert difference(ours, call(in_turn, OFF, arguments)[0]) < 1e-4


def test_training_runs_the_stock_block(comfyui, device, monkeypatch):
    monkeypatch.setattr(comfyui.model_management, "in_training", True)
    block, arguments = build(comfyui, device, "krea2")
    with Scope(OURS).active() as scope:
        block(**arguments()).sum().backward()
    assert paths(scope.served) == (set(), {"gradients are on"})
    assert block.attn.wq.weight.grad.abs().sum() > 0


def test_a_method_set_on_one_layer_is_noticed(comfyui, device):
    block, arguments = build(comfyui, device, "krea2")
    layer = block.mlp.down
    layer.comfy_cast_weights, layer.forward_comfy_cast_weights = True, lambda x: 2 * x @ layer.weight.T
    assert_left_alone(block, arguments, "hooked or wrapped")
