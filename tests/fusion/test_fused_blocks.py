"""Single blocks: 16-bit streams, Flux.2, and hosts that are not what we restated."""

from types import FunctionType

import pytest
import torch
from fusing import OFF, OURS, call, difference, paths

from comfyui_amd_kernels.dispatch.scope import Scope

pytestmark = pytest.mark.usefixtures("installed")


def build(comfyui, device, kind, dtype=torch.float32, flux2=False, seed=0):
    """A block, and a maker of its arguments."""
    from comfy.ldm.flux import layers
    from comfy.ldm.krea2.model import SingleStreamBlock

    torch.manual_seed(seed)
    options = {"operations": comfyui.ops.disable_weight_init}
    if flux2:
        options |= {"modulation": False, "mlp_silu_act": True}
    block = {
        "krea2": lambda: SingleStreamBlock(256, 4, 2, kvheads=2, **options),
        "double": lambda: layers.DoubleStreamBlock(256, 4, 2.0, qkv_bias=not flux2, proj_bias=not flux2, **options),
        "single": lambda: layers.SingleStreamBlock(256, 4, 2.0, bias=not flux2, **options),
    }[kind]()
    for parameter in block.parameters():
        parameter.data = torch.randn(parameter.shape) * (parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.7)
    block.to(device, dtype)

    def random(*shape):
        return torch.randn(shape).to(device, dtype)

    def modulation():
        return layers.ModulationOut(*random(2, 1, 768).chunk(3, -1))

    x = random(2, 21, 256)
    pe = layers.EmbedND(64, 1000, [64])(torch.arange(21.0, device=device).expand(2, 21)[..., None])
    if kind == "krea2":
        vec = random(2, 1, 6 * 256)
        return block, lambda: {"x": x.clone(), "vec": vec, "freqs": pe}
    if kind == "single":
        vec = modulation() if flux2 else random(2, 256)
        return block, lambda: {"x": x.clone(), "vec": vec, "pe": pe}
    vec = [(modulation(), modulation()) for _ in range(2)] if flux2 else random(2, 256)
    return block, lambda: {"img": x[:, 5:].clone(), "txt": x[:, :5].clone(), "vec": vec, "pe": pe}


def joined(result):
    return torch.cat(result, 1) if isinstance(result, tuple) else result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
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


def assert_left_alone(block, arguments, why):
    ours, served = call(block, OURS, arguments)
    fused, (reason,) = paths(served)
    assert not fused and why in reason
    assert difference(joined(ours), joined(call(block, OFF, arguments)[0])) < 1e-5


def written_in(module, function):
    """The function as if the module's file held it."""
    return FunctionType(function.__code__.replace(co_filename=module.__file__), vars(module))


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
