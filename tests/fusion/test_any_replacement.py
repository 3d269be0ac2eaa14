"""Whatever another pack replaces, whenever and however, the result is stock's, and so is the count of its calls."""

import functools
import random
import sys
from types import BuiltinFunctionType, FunctionType

import pytest
import torch
from fusing import OFF, OURS, build, difference, joined, paths

from comfyui_amd_kernels.dispatch.scope import Scope

pytestmark = pytest.mark.usefixtures("installed")

HOUSEKEEPING = ("comfy.model_management", "comfy.system_memory")
STEPS = 3
DECORATORS = {
    "none": lambda new, old: new,
    "wraps": lambda new, old: functools.wraps(old)(new),
    "no_grad": lambda new, old: torch.no_grad()(new),
    "wraps, then inference_mode": lambda new, old: torch.inference_mode()(functools.wraps(old)(new)),
    "compiler.disable": lambda new, old: torch.compiler.disable(new),
}


def tiny_model(comfyui, device, name):
    from comfy.ldm.modules.diffusionmodules import model as kl
    from comfy.ldm.modules.diffusionmodules import openaimodel as unet
    from comfy.ldm.wan import vae as wan

    if name in ("krea2", "double", "single"):
        return build(comfyui, device, name, tokens=7)
    torch.manual_seed(0)
    x, emb = torch.randn(1, 32, 2, 3, device=device), torch.randn(1, 8, device=device)
    model, arguments = {
        "upsample": (kl.Upsample(32, True), {"x": x}),
        "attention": (kl.AttnBlock(32), {"x": x}),
        "unet": (unet.ResBlock(32, 8, 0.0), {"x": x, "emb": emb}),
        "wan": (wan.ResidualBlock(32, 32), {"x": x[:, :, None]}),
    }[name]
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape) / parameter.shape[1:].numel() ** 0.5
    return model.to(device).eval(), lambda: {name: value.clone() for name, value in arguments.items()}


def reached_by(model, arguments):
    """(owner, name) of every function and method of ComfyUI's and of torch.nn's that a stock call is seen to run."""
    ran, homes = set(), {"torch.nn.functional"}

    def note(frame, event, builtin):
        ran.add(builtin if event == "c_call" else frame.f_code)
        if frame.f_globals.get("__name__", "").startswith("comfy."):
            homes.add(frame.f_globals["__name__"])

    sys.setprofile(note)
    try:
        with torch.inference_mode(), Scope(OFF).active():
            model(**arguments())
    finally:
        sys.setprofile(None)
    owners = [sys.modules[name] for name in sorted(homes)]
    owners += dict.fromkeys(base for part in model.modules() for base in type(part).__mro__[:-1])
    return [
        (owner, name)
        for owner in owners
        for name, value in sorted(vars(owner).items())
        if owner is not torch.nn.Module and isinstance(value, FunctionType | BuiltinFunctionType)
        if not name.startswith(("_", "has_torch_function") if owner is torch.nn.functional else "__")
        if getattr(getattr(value, "__wrapped__", value), "__code__", value) in ran
    ]


def changes_to(model, arguments):
    """Each takes a monkeypatch and a function that wraps another, and changes one thing."""

    def replace(owner, name, patch, wrap):
        if isinstance(owner, torch.nn.Module):
            patch.setitem(vars(owner), name, wrap(getattr(owner, name)))
        else:
            patch.setattr(owner, name, wrap(getattr(owner, name)))

    def hook(layer, patch, wrap):
        patch.setitem(layer._forward_hooks, -1, wrap(lambda layer, inputs, output: output))

    layers = list(model.modules())[1:]
    places = reached_by(model, arguments)
    return [functools.partial(replace, *place) for place in places], [
        *(functools.partial(replace, layer, "forward") for layer in layers),
        *(functools.partial(hook, layer) for layer in layers),
    ]


def skewed(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value * 0.75 + 0.125
    return tuple(map(skewed, value)) if type(value) is tuple else value


def run(model, arguments, setting, change, decorator, first_step):
    calls = []

    def wrap(old):
        def new(*args, **kwargs):
            calls.append(1)
            return skewed(old(*args, **kwargs))

        return DECORATORS[decorator](new, old)

    results = []
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode(), Scope(setting).active() as scope:
        for step in range(STEPS):
            if step == first_step:
                change(patch, wrap)
            results.append(joined(model(**arguments())))
    return torch.cat(results), len(calls), scope.served


def check(model, arguments, change, decorator, first_step):
    (ours, our_calls, served), (stock, stock_calls, _) = (
        run(model, arguments, setting, change, decorator, first_step) for setting in (OURS, OFF)
    )
    case = change.args, decorator, first_step, served
    assert difference(ours, stock) < 1e-4, case
    # Fused code asks about memory, devices and interrupts when it needs to, not as often as stock does.
    assert our_calls == stock_calls or any(change.args[0] is sys.modules.get(name) for name in HOUSEKEEPING), case
    assert first_step == 0 or paths(served)[0], case  # nothing is left over from the trial before


@pytest.mark.parametrize("name", ["krea2", "double", "single", "upsample", "attention", "unet", "wan"])
def test_any_replacement_gives_stocks_result(comfyui, device, name, monkeypatch):
    model, arguments = tiny_model(comfyui, device, name)
    of_code, of_layers = changes_to(model, arguments)
    draw = random.Random(name)
    for change in (*draw.sample(of_code, 4), *draw.sample(of_layers, 2)):
        check(model, arguments, change, draw.choice(list(DECORATORS)), draw.randrange(STEPS))
