"""Other packs in comfy-kitchen's registry, and their tensor subclasses."""

from types import SimpleNamespace

import comfy_kitchen
import pytest
import torch
from comfy_kitchen import registry
from comfy_kitchen.constraints import FunctionConstraints

from comfyui_amd_kernels.dispatch.backend import claimed_elsewhere
from comfyui_amd_kernels.dispatch.candidates import is_plain
from comfyui_amd_kernels.dispatch.table import OPS, usable_ops
from comfyui_amd_kernels.ops.sample import Sample

pytestmark = pytest.mark.every_pair
ROPE = OPS["apply_rope"]


@pytest.fixture
def call(device):
    return ROPE.cases[0].build(Sample(device, torch.bfloat16), rows=3, heads=(2, 1))


def test_nothing_of_kitchens_own_is_taken_for_another_packs():
    assert [op.name for op in usable_ops() if claimed_elsewhere(op)] == []


def test_use_backend_is_obeyed(call, launches):
    with comfy_kitchen.use_backend("eager"):
        assert claimed_elsewhere(ROPE)
        comfy_kitchen.apply_rope(**call)
    assert not launches and not claimed_elsewhere(ROPE)


def test_a_hook_is_asked_once_a_call_and_what_it_passes_on_is_ours(call, launches, monkeypatch):
    asked, original = [], registry.get_implementation
    hook = torch.no_grad()(lambda name, *args, **kwargs: asked.append(name) or original(name, *args, **kwargs))
    monkeypatch.setitem(vars(registry), "get_implementation", hook)
    assert claimed_elsewhere(ROPE)
    comfy_kitchen.apply_rope(**call)
    assert asked == ["apply_rope"] and len(launches) == 1


@pytest.mark.parametrize("how", ["a backend of its own", "in place of eager's"])
def test_another_packs_kernel_runs_once_and_ours_does_not(call, launches, monkeypatch, scope, how):
    ran = []

    def theirs(xq, xk, freqs_cis):
        ran.append(xq.shape)
        return xq.clone(), xk.clone()

    monkeypatch.setattr(registry, "_priority", ["amd_kernels", "theirs", "eager"])
    if how == "a backend of its own":
        monkeypatch.setitem(registry._backends, "theirs", SimpleNamespace(apply_rope=theirs))
        monkeypatch.setitem(registry._capabilities, "theirs", {"apply_rope"})
        monkeypatch.setitem(registry._constraints, ("theirs", "apply_rope"), FunctionConstraints())
    else:
        monkeypatch.setattr(registry._backends["eager"], "apply_rope", theirs)
    assert torch.equal(comfy_kitchen.apply_rope(**call)[0], call["xq"])
    assert len(ran) == 1 and not launches and ("apply_rope", "registry") in scope.served
    assert claimed_elsewhere(ROPE) and not claimed_elsewhere(OPS["apply_rope1"])


class Tag(torch.Tensor):
    def clone(self, *args, **kwargs):
        return self


class Packed(Tag):
    shape = torch.Size((7, 7))


def test_a_subclass_that_only_tags_plain_memory_is_served(call, launches):
    plain = comfy_kitchen.apply_rope(**call)
    tagged = comfy_kitchen.apply_rope(**{name: tensor.as_subclass(Tag) for name, tensor in call.items()})
    assert len(launches) == 2 and all(map(torch.equal, plain, tagged))


def test_a_subclass_whose_shape_is_not_its_memorys_is_not_plain():
    assert not is_plain(torch.zeros(2).as_subclass(Packed))
