"""Loads the checkout under its import name, and runs the kernels in Triton's interpreter where there is no GPU."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # `nan_outputs` throughout: a model with a tensor left uninitialised fails every time, not once in a while.
    torch.use_deterministic_algorithms(True, warn_only=True)

torch.backends.cudnn.allow_tf32 = False  # or stock's fp32 convolutions would be too coarse to compare with

# Long enough for a slow mirror. huggingface_hub overflows on the far larger values that some set-ups have.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

# On the path, our `nodes` and `kernels` would shadow ComfyUI's and Hugging Face's.
sys.path[:] = [entry for entry in sys.path if Path(entry or ".").resolve() != ROOT]
runpy.run_path(str(ROOT / "__init__.py"))["load_package"]()

pytest.register_assert_rewrite("harness")

from host.fixtures import *  # noqa: E402, F403
from host.testing_nodes.interpreter import tune_interpreter  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--strict-fit", action="store_true", help="fail where a test would be skipped, as without ComfyUI")
    parser.addoption("--brief", action="store_true", help="compile for 3 targets of 7, and deal 60 kills of 200")
    parser.addoption("--every-template", action="store_true", help="try the page's action on all official templates")


def pytest_collection_modifyitems(items):
    """The files that start processes take minutes each. They go first, so that no worker is left alone with one."""
    slow = ("tests/test_compile.py", "tests/selftest/", "tests/web/", "tests/install/")
    items.sort(key=lambda item: not item.nodeid.startswith(slow))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--strict-fit") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(scope="session", autouse=True)
def _tuned_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("TRITON_INTERPRET") == "1":
            tune_interpreter(patch)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    """A test's inputs do not depend on which tests its worker ran before."""
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    """Every `Launch` that ran during the test, in order. `launch.kernel.__name__` names the kernel."""
    from comfyui_amd_kernels.kernels.plan import Launch

    ran, launch = [], Launch.__call__

    def record(self, *tensors):
        launch(self, *tensors)
        if not self.withheld:
            ran.append(self)

    monkeypatch.setattr(Launch, "__call__", record)
    return ran


@pytest.fixture
def scope():
    """Our backend is registered, and the test runs under the `triton` setting."""
    from comfyui_amd_kernels.dispatch import backend
    from comfyui_amd_kernels.dispatch.scope import Scope, Setting

    registered = backend.is_registered()
    backend.register()
    with Scope(Setting(kernel="triton")).active() as active:
        yield active
    if not registered:
        backend.unregister()


@pytest.fixture
def nan_outputs(monkeypatch):
    """`torch.empty` and its kin give NaN, or the largest integer, so that an element left unwritten shows."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or torch warns of every GEMM
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before, warn_only=True)


@pytest.fixture
def bounds_checked(monkeypatch):
    """In the interpreter, a kernel fails on touching anything but its tensors' elements: a gap in a view too."""
    from triton.runtime import interpreter

    executor, builder, tensors = interpreter.GridExecutor, interpreter.InterpreterBuilder, []
    to_host = executor._init_args_hst

    def note_tensors(self, *args):
        positional, named = to_host(self, *args)
        given = (*positional, *named.values())
        tensors[:] = [_Elements(value) for value in given if isinstance(value, torch.Tensor) and value.numel()]
        return positional, named

    def checked(access, name, mask_at):
        def check(self, pointers, *args, **kwargs):
            addresses = pointers.data[args[mask_at].data.astype(bool)].astype("int64")
            if addresses.size:
                low, high = int(addresses.min()), int(addresses.max())
                if not any(tensor.start <= low and high <= tensor.last and tensor.has(addresses) for tensor in tensors):
                    raise IndexError(f"a {name} out of bounds")
            return access(self, pointers, *args, **kwargs)

        return check

    monkeypatch.setattr(executor, "_init_args_hst", note_tensors)
    monkeypatch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, "load", 0))
    monkeypatch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, "store", 1))


class _Elements:
    def __init__(self, tensor):
        steps = zip(tensor.stride(), tensor.shape, strict=True)
        self.axes = sorted(((step * tensor.itemsize, size) for step, size in steps if step and size > 1), reverse=True)
        self.start = tensor.data_ptr()
        self.last = self.start + sum(step * (size - 1) for step, size in self.axes)
        self.dense = tensor.is_contiguous()

    def has(self, addresses):
        """For addresses between `start` and `last`."""
        if self.dense:
            return True
        rest = addresses - self.start
        for step, size in self.axes:
            rest -= (rest // step).clip(max=size - 1) * step
        return not rest.any()
