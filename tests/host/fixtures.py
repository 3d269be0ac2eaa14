"""Fixtures that need ComfyUI, for every folder of tests."""

import importlib
import importlib.util
import sys

import pytest

import comfyui_amd_kernels
from comfyui_amd_kernels.dispatch import ahead
from comfyui_amd_kernels.kernels.gpu import gpu_of
from comfyui_amd_kernels.kernels.plan import Launch
from comfyui_amd_kernels.testbed.comfyui import NO_GGUF_PACK, NOT_FOUND, find_comfyui, find_gguf_pack, import_comfyui

from .server import Server
from .testing_nodes import multiply_int8_anywhere, skip_narrow_heads, widen_tiles

__all__ = [
    "comfyui",
    "compiled_ahead",
    "families",
    "gguf_pack",
    "installed",
    "no_dry_runs",
    "no_launches",
    "server",
    "split_vae_attention",
    "tiny",
]


@pytest.fixture(scope="session")
def comfyui(tmp_path_factory):
    """The `comfy` package, imported into this process, without the pack."""
    if find_comfyui() is None:
        pytest.skip(NOT_FOUND)
    import_comfyui("--base-directory", str(tmp_path_factory.mktemp("comfyui")))
    multiply_int8_anywhere()
    return importlib.import_module("comfy")


@pytest.fixture(scope="session")
def tiny(comfyui):
    """The module that makes tiny models."""
    return importlib.import_module(".tiny", __package__)


@pytest.fixture(scope="session")
def families(comfyui):
    """The module that makes tiny models of the other families."""
    return importlib.import_module(".families", __package__)


@pytest.fixture(scope="session")
def gguf_pack(comfyui):
    """ComfyUI-GGUF, imported as ComfyUI imports a pack."""
    if (folder := find_gguf_pack()) is None:
        pytest.skip(NO_GGUF_PACK)
    spec = importlib.util.spec_from_file_location("comfyui_gguf", folder / "__init__.py")
    pack = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(pack)
    return pack


@pytest.fixture
def installed(comfyui, monkeypatch):
    """The pack, installed into this process's ComfyUI for one test."""
    widen_tiles(monkeypatch.setitem)
    skip_narrow_heads(monkeypatch.setattr)
    comfyui_amd_kernels.install()
    yield comfyui_amd_kernels
    comfyui_amd_kernels.uninstall()
    gpu_of.cache_clear()


@pytest.fixture(scope="session")
def server(comfyui, tmp_path_factory):
    """One server with the pack, for every test that leaves it as it was."""
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def compiled_ahead(monkeypatch):
    """Dry runs happen in the interpreter too. Gives, for each, the variants that it found to compile."""
    found = []
    monkeypatch.setattr(ahead, "INTERPRETED", False)
    monkeypatch.setattr(ahead, "precompile", lambda launches: found.append({x.variant for x in launches}))
    return found


@pytest.fixture
def no_dry_runs(monkeypatch):
    """For counting calls. On a GPU, fused code first runs without its launches, to learn what to compile."""
    monkeypatch.setattr("comfyui_amd_kernels.dispatch.ahead.INTERPRETED", True)


@pytest.fixture(scope="module")
def split_vae_attention(comfyui):
    """A VAE that is made now attends as on a CPU or an AMD card, and not through SDPA."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("comfy.model_management.pytorch_attention_enabled_vae", lambda: False)
        yield


@pytest.fixture
def no_launches(monkeypatch):
    """For counting memory. A launch allocates nothing, but the interpreter's does, and is slow at a telling size."""
    monkeypatch.setattr(Launch, "__call__", lambda *_: None)
