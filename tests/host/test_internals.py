"""A private name that has moved costs only what needs it, and the user is told."""

import ast
import importlib
import re
import shutil
import threading
from pathlib import Path

import comfy_kitchen
import pytest
import torch
from comfy_kitchen import registry
from comfy_kitchen.tensor import QuantizedTensor

import comfyui_amd_kernels
from comfyui_amd_kernels import models, patches
from comfyui_amd_kernels.selftest.report import format_report, report

from .helpers import bound, difference

ROOT = Path(comfyui_amd_kernels.__file__).parent
FUSED = {"fusion": "triton", "attention": "triton"}


def rename(monkeypatch, kind, old, new):
    """In the code of the class's own methods, as a later release of its library might."""

    def renamed(code):
        consts = tuple(renamed(c) if isinstance(c, type(code)) else c for c in code.co_consts)
        return code.replace(co_names=tuple(new if name == old else name for name in code.co_names), co_consts=consts)

    for member in vars(kind).values():
        while member is not None:
            if hasattr(member, "__code__"):
                monkeypatch.setattr(member, "__code__", renamed(member.__code__))
            member = getattr(member, "__wrapped__", None)


def move_in_registry(name):
    def move(monkeypatch, folder):
        rename(monkeypatch, type(registry), name, "_moved")
        monkeypatch.setitem(vars(registry), "_moved", vars(registry)[name])
        monkeypatch.delitem(vars(registry), name)

    return move


def move_the_override(monkeypatch, folder):
    monkeypatch.setattr(registry, "_thread_local", threading.local())
    rename(monkeypatch, type(registry), "backend_override", "chosen")


def move_quantized_data(monkeypatch, folder):
    """For the constructor alone. The rest of comfy-kitchen is too much to rename, so nothing quantized is run."""
    rename(monkeypatch, QuantizedTensor, "_qdata", "_codes")


def move_global_hooks(monkeypatch, folder):
    base = torch.nn.modules.module
    code = base.register_module_forward_hook.__code__
    names = tuple(
        name.replace("_global_forward_hooks", "_moved") if name.endswith("hooks") else name for name in code.co_names
    )
    monkeypatch.setattr(base, "_moved", base._global_forward_hooks.copy(), raising=False)
    monkeypatch.setattr(base.register_module_forward_hook, "__code__", code.replace(co_names=names))


def move_in_comfyui(name):
    """Its probes read the source, so that is where the name moves."""

    def move(monkeypatch, folder):
        import comfy.ops

        for file in ("ops.py", "model_patcher.py", "ldm/modules/attention.py"):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            copy = Path(shutil.copy(Path(comfy.ops.__file__).parent / file, folder / file))
            copy.write_text(re.sub(rf"\b{name}\b", "_moved", copy.read_text("utf-8")), "utf-8")
        monkeypatch.setattr(comfy.ops, "__file__", str(folder / "ops.py"))

    return move


def remove(owner, name):
    return lambda monkeypatch, folder: monkeypatch.delattr(owner, name)


TRANSFORMERS = {"flux", "krea2", "ltx", "minimax_h3", "minimax_vae", "qwen3", "qwen_image", "wan", "z_image"}
FUSING = {*models.FILES} - {"qwen_image21"}  # ComfyUI 0.33 has nothing for that file to patch
WITH_REGISTRY = {"rope", "linear", "logits", "input_act", *TRANSFORMERS}
# How the name moves; what names it in the reason; the patches and models that go with it.
MOVES = {
    "_priority": (move_in_registry("_priority"), "registry", WITH_REGISTRY),
    "_backends": (move_in_registry("_backends"), "registry", WITH_REGISTRY),
    "_constraints": (move_in_registry("_constraints"), "registry", WITH_REGISTRY),
    "backend_override": (move_the_override, "registry", WITH_REGISTRY),
    "_qdata": (move_quantized_data, "QuantizedTensor", set()),
    "_global_forward_hooks": (move_global_hooks, "hooks", {"input_act", *FUSING}),
    "_disable_dynamo": (remove(torch, "_disable_dynamo"), "_disable_dynamo", set()),
    "_int_mm": (remove(torch, "_int_mm"), "_int_mm", set()),
    "_v": (move_in_comfyui("_v"), "_v", {"linear", "lora", "logits", "input_act", *FUSING}),
    "_full_precision_mm": (move_in_comfyui("_full_precision_mm"), "_full_precision_mm", set()),
}


@pytest.fixture
def moved(installed, monkeypatch, tmp_path):
    def reinstall_after(move):
        installed.uninstall()
        move(patch, tmp_path)
        installed.install()

    with monkeypatch.context() as patch:
        yield reinstall_after
        installed.uninstall()


@pytest.mark.parametrize("name", MOVES)
@torch.inference_mode()
def test_a_moved_name_costs_what_needs_it_and_says_so(tiny, moved, caplog, name):
    from comfyui_amd_kernels.nodes import AMDKernelsModel, status

    move, word, parts = MOVES[name]
    if "flux" in parts and importlib.import_module(f"{models.__name__}.qwen_image21").MODEL.fusions:
        parts = parts | {"qwen_image21"}
    model = tiny.model("flux", "bf16" if name == "_qdata" else "fp8")
    stock = tiny.sample(bound(model, enabled=False)[0])
    moved(move)
    left_out = patches.left_out()
    (names,) = left_out.keys() - parts
    assert parts <= left_out.keys() and all(word in reason for reason in left_out.values())
    assert left_out[names] in caplog.text and f"{names}: this" in format_report(report())
    (key,) = AMDKernelsModel.execute(model).ui["amd_kernels"]
    assert {row["op"]: row["reason"] for row in status.last_runs()[key]["served"]} == left_out
    ours, binding = bound(model, **FUSED)
    assert difference(tiny.sample(ours), stock) < 0.03
    assert (("flux_single_block", "fused") in binding.scope.served) == ("flux" not in parts)


@torch.inference_mode()
def test_a_fused_block_calls_the_quantized_layers_that_it_cannot_read(tiny, moved):
    moved(move_in_comfyui("_full_precision_mm"))
    model, binding = bound(tiny.model("krea2", "fp8"), **FUSED)
    tiny.sample(model)
    served = binding.scope.served
    assert "_full_precision_mm" in served["quantized linear", "unfused"] and ("krea2_block", "fused") in served
    assert not any(op == "fp8_linear" for op, _ in served)


def test_without_the_registrys_names_kitchen_runs_as_in_stock(moved, launches, device):
    moved(move_in_registry("_priority"))
    x, freqs = torch.ones(1, 1, 2, 4, device=device), torch.eye(2, device=device).expand(1, 1, 2, 2, 2, 2)
    assert torch.equal(comfy_kitchen.apply_rope1(x, freqs), x) and not launches


def private_names_in(file):
    """Those that ruff's rule does not see: in strings, keywords and imports of other packages."""
    tree = ast.parse(file.read_text("utf-8"))
    slots = [node.value for node in ast.walk(tree) if isinstance(node, ast.Assign) and "__slots__" in ast.dump(node)]
    formatted = [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]  # which hold parts of names
    own = {node for value in slots + formatted for node in ast.walk(value)}
    for node in set(ast.walk(tree)) - own:
        match node:
            case (
                ast.Constant(str(name)) | ast.keyword(str(name)) | ast.alias(name) | ast.ImportFrom(str(name), level=0)
            ):
                if re.fullmatch(r"(\w+\.)*_[a-z]\w*(\.\w+)*", name):
                    yield name


def test_no_private_name_is_read_outside_internals():
    folders = ("dispatch", "formats", "fusion", "models", "nodes", "patches")
    found = {name for folder in folders for file in (ROOT / folder).rglob("*.py") for name in private_names_in(file)}
    # Our own, a named tuple's, a key of ComfyUI's API format, and the end of some arguments' names.
    assert found <= {"_amd_kernels_no_fallback", "_fields", "_meta", "_pe"}
