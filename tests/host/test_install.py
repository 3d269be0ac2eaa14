"""Installing and uninstalling, with ComfyUI and without."""

import logging
import runpy
import subprocess
import sys
from itertools import permutations
from types import SimpleNamespace

import pytest
import torch
from comfy_kitchen import registry

import comfyui_amd_kernels
from comfyui_amd_kernels.patches.undo import Patches

from .helpers import bound, ours

ROOT = comfyui_amd_kernels.__file__


def everything_of_comfyui():
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "comfy"]
    owners = list(modules)
    for owner in owners:  # the list grows by the classes that they define
        home = getattr(owner, "__module__", owner.__name__)
        owners += [v for v in vars(owner).values() if isinstance(v, type) and v.__module__ == home and v not in owners]
    return {(id(owner), name): value for owner in owners for name, value in vars(owner).items() if callable(value)}


@pytest.mark.every_pair
def test_uninstall_undoes_everything(comfyui, caplog):
    from comfyui_amd_kernels import models, patches

    comfyui_amd_kernels.install()  # imports whatever the patches need
    comfyui_amd_kernels.uninstall()
    before, backends = everything_of_comfyui(), (list(registry._priority), registry.list_backends())
    caplog.clear()
    with caplog.at_level(logging.INFO, "comfyui_amd_kernels"):
        comfyui_amd_kernels.install()
        runpy.run_path(ROOT)["install"]()  # a second copy
    (line,) = caplog.messages
    assert all(name in line for name in (*patches.MODULES, *models.FILES))
    assert everything_of_comfyui() != before and registry._priority[0] == "amd_kernels"
    runpy.run_path(ROOT)["uninstall"]()
    comfyui_amd_kernels.uninstall()
    assert everything_of_comfyui() == before and (registry._priority, registry.list_backends()) == backends


def test_a_model_loaded_earlier_is_reached_and_released(tiny, installed, launches):
    installed.uninstall()
    model = tiny.model("krea2", "fp8")
    stock = tiny.sample(model)
    installed.install()
    triton, binding = bound(model)
    tiny.sample(triton)
    assert "fp8_linear" in ours(binding)
    installed.uninstall()
    launches.clear()
    assert torch.equal(tiny.sample(model), stock) and torch.equal(tiny.sample(triton), stock) and not launches


def test_a_patch_that_does_not_fit_is_left_out_whole(comfyui, monkeypatch, caplog):
    rope = comfyui.ldm.flux.math.apply_rope
    monkeypatch.delattr(comfyui.ldm.flux.math, "apply_rope1")
    comfyui_amd_kernels.install()
    try:
        assert comfyui.ldm.flux.math.apply_rope is rope and hasattr(comfyui.sd.CLIP.generate, "__wrapped__")
        assert "rope is left out: it does not fit" in caplog.text
        assert list(comfyui_amd_kernels.patches.left_out()) == ["rope"]
    finally:
        comfyui_amd_kernels.uninstall()


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_stacked_patches_come_off_in_any_order(order):
    owner, stack = SimpleNamespace(names=lambda: []), [Patches() for _ in order]
    for name, patches in enumerate(stack):
        patches.wrap(owner, "names", lambda original, name=name: [*original(), name])
    for done, name in enumerate(order, 1):
        stack[name].close()
        assert owner.names() == sorted(order[done:])


def test_without_comfyui_or_kitchen(tmp_path):
    script = f"""
import runpy, sys
package = runpy.run_path({ROOT!r})["load_package"]()
assert "torch" not in sys.modules
sys.modules["comfy_kitchen"] = None
try:
    package.install()
except ImportError as error:
    print(error)
del sys.modules["comfy_kitchen"]
package.install()
import comfy_kitchen
print(comfy_kitchen.registry._priority[0], "comfy" in sys.modules)
"""
    child = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    message, state = child.stdout.splitlines()
    assert "pip install --upgrade comfy-kitchen" in message and state == "amd_kernels False"
