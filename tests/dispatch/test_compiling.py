"""Compiling in children, and what a failure to compile or to load comes to."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from comfyui_amd_kernels.kernels.gpu import triton_version


@pytest.fixture
def scene(tmp_path):
    def run(name, arch):
        env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
        script = [sys.executable, Path(__file__).with_name("compiling.py"), name, arch]
        return json.loads(subprocess.check_output(script, env=env, cwd=tmp_path).splitlines()[-1])

    return run


@pytest.mark.parametrize("arch", [pytest.param("gfx1151", marks=pytest.mark.windows), "sm_90"])
def test_children_compile_the_very_binaries_that_the_server_wants_once(scene, arch):
    assert scene("in_children", arch) == {"started again": 0, "cache hits": [True] * 3}


def test_an_unlisted_card_gets_a_kernel_or_a_refusal_and_this_process_compiles_nothing(scene):
    seen = scene("unlisted", "gfx1171")
    assert all(seen[op] == "ours" or seen[op].startswith("Triton cannot compile it (") for op in ("rope", "gemm"))
    assert all(seen["cache hits"])
    if triton_version() == (3, 8):
        assert seen["rope"] == "ours" and "ended the process" in seen["gemm"]


def test_a_binary_that_had_no_memory_to_load_loads_for_the_next_call(scene):
    seen = scene("failed_load", "gfx1151")
    assert seen["outcomes"] == ["Triton cannot compile it just now (out of memory)", "ours"]
    assert seen["function"] == "function"
