"""What the in-process tests share."""

import weakref
from types import FunctionType

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from comfyui_amd_kernels.dispatch.scope import Setting

# These tests are about single ops, which a fused block would replace.
UNFUSED = {"fusion": "eager", "attention": "eager"}


def bound(target, kernel="triton", enabled=True, **overrides):
    """A MODEL or CLIP as its node hands it on, and its binding."""
    from comfyui_amd_kernels.patches import runs

    binding = runs.Binding(Setting(enabled, kernel, UNFUSED | overrides))
    return (runs.bind_clip if hasattr(target, "tokenizer") else runs.bind_model)(target, binding), binding


def ours(binding):
    """The ops that our kernels served in its latest run."""
    return {op for op, implementation in binding.scope.served if implementation.startswith("triton")}


def difference(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def written_in(module, function):
    """The function as if the module's file held it, as a later release's might."""
    code = function.__code__.replace(co_filename=module.__file__)
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside it and are still alive, on any device."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self._sizes = 0, 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, key):
        self.live -= self._sizes.pop(key)


def _storages(values):
    leaves = tree_leaves(values)
    tensors = [x for x in leaves if type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta]
    return [x.untyped_storage() for x in tensors] + [x for x in leaves if isinstance(x, torch.UntypedStorage)]
