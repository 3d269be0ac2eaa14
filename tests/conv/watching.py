"""Running a call under the pack, and seeing whether torch still convolves."""

import sys
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import comfyui_amd_kernels
from comfyui_amd_kernels.dispatch.scope import Scope, Setting
from harness import Draw


class TorchConvolutions(TorchDispatchMode):
    """Notes whether cuDNN or MIOpen was allowed for each, outside the comparison on a stand-in."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        proof = sys.modules.get("comfyui_amd_kernels.fusion.proof")
        if "conv" in function.__name__ and not (proof and proof.proving.get()):
            self.seen.append(torch.backends.cudnn.enabled)
        return function(*args, **kwargs or {})


@contextmanager
def pack(**setting):
    comfyui_amd_kernels.install()
    try:
        with Scope(Setting(**{"kernel": "triton"} | setting)).active() as scope, TorchConvolutions() as watch:
            scope.torch_convolutions = watch.seen
            yield scope
    finally:
        comfyui_amd_kernels.uninstall()


def normal(*shape, dtype=torch.float32):
    return Draw(0, dtype).normal(*shape)


def assert_close(got, want, tolerance=1e-4):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    error, size = (got.float() - want.float()).norm(), want.float().norm()
    assert error <= tolerance * size, error / size


def assert_all_ours(call, *served, tolerance=1e-4, fused=True):
    """Returns our result and stock's. Unless `fused`, blocks may be stock's around our convolutions."""
    want = call()
    with pack() as scope:
        got = call()
    assert_close(got, want, tolerance)
    assert not scope.torch_convolutions
    assert {name for name, _ in scope.served} >= {"conv", *served}
    assert {how for _, how in scope.served} <= {"triton", "fused", *["stock"] * (not fused)}, scope.served
    return got, want
