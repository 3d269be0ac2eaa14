"""Which setting holds in which run. A run is one sampling, one encoding or one text generation."""

import copy
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import comfy.model_patcher
import comfy.samplers
import comfy.sd
from comfy.patcher_extension import WrappersMP
from comfy_execution.utils import get_executing_context

from ..dispatch.scope import Scope, Setting, current_scope, renew_ambient_scope
from .records import current_stage
from .undo import Patches

KEY = "amd_kernels"

_state: ContextVar[dict[str, Any] | None] = ContextVar("amd_kernels_run_state", default=None)


class Binding:
    """A node's setting, on the model that it hands on and on every later clone of that."""

    def __init__(self, setting: Setting, model: str = "", node: str | None = None) -> None:
        self.setting, self.model, self.node = setting, model, node
        self.scope = Scope(setting)  # of the latest run
        self.prompt: str | None = None  # that the latest run was part of

    def __deepcopy__(self, memo: Any) -> "Binding":
        """Other packs copy a model's options, and our wrappers with them. The copy is still this node's."""
        return self

    def renew_scope(self) -> None:
        """The runs of one prompt add to one record of what served them, as when a CLIP generates and then encodes."""
        earlier, prompt = self.scope, getattr(get_executing_context(), "prompt_id", None)
        self.scope = Scope(self.setting)
        if prompt and prompt == self.prompt:
            self.scope.served = earlier.served
        self.prompt = prompt

    def sample(self, executor: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Around all of sampling, which includes loading the model and merging its LoRAs."""
        with begin_run(self):
            return executor(*args, **kwargs)

    def step(self, executor: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """With several GPUs, steps run on other threads, which do not inherit the scope."""
        with self.scope.active():
            return executor(*args, **kwargs)


@contextmanager
def begin_run(binding: Binding | None) -> Iterator[None]:
    """Under a node, a run has a scope of its own. Under none, the outermost run renews the ambient scope."""
    if _state.get() is None:
        renew_ambient_scope()
    state: dict[str, Any] = {}
    token = _state.set(state)
    try:
        if binding:
            binding.renew_scope()
        with binding.scope.active() if binding else nullcontext():
            _join_stage(binding)
            yield
    finally:
        state.clear()
        _state.reset(token)


def _join_stage(binding: Binding | None) -> None:
    if stage := current_stage.get():
        scope = current_scope()
        stage.served, stage.scope, stage.setting = stage.all_served(), scope, scope.setting
        if binding:
            stage.node = binding.node


def run_state() -> dict[str, Any] | None:
    """A place for tensors that must not outlast the current run, however it ends. None outside a run."""
    return _state.get()


def _merges_with(setting: Setting) -> str:
    return setting.kernel_for("quantize") if setting.enabled else "stock"


def _attach(patcher: Any, binding: Binding) -> None:
    """Replaces an earlier node's binding."""
    earlier = patcher.get_attachment(KEY)
    merge = _merges_with(binding.setting)
    if patcher.patches and merge != _merges_with(earlier.setting if earlier else Setting()):
        # Clones with one id share their merged weights, but each quantizer rounds a merge in its own way.
        patcher.patches_uuid = uuid.uuid5(patcher.patches_uuid, merge)
    patcher.set_attachments(KEY, binding)


def bind_model(model: Any, binding: Binding) -> Any:
    """A clone of the MODEL that samples under the binding."""
    model = model.clone()
    _attach(model, binding)
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, binding.sample), (WrappersMP.APPLY_MODEL, binding.step)):
        model.remove_wrappers_with_key(kind, KEY)
        model.add_wrapper_with_key(kind, KEY, wrapper)
    return model


def bind_clip(clip: Any, binding: Binding) -> Any:
    """A clone of the CLIP that encodes and generates under the binding."""
    clip = clip.clone()
    _attach(clip.patcher, binding)
    return clip


def bind_copy(target: Any, binding: Binding) -> Any:
    """A copy of a VAE or an upscale model that shares its weights, and runs under the binding."""
    target = copy.copy(target)
    setattr(target, KEY, binding)
    return target


def _sample(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with begin_run(None):
        return original(*args, **kwargs)


def _use_clip(original: Callable[..., Any], clip: Any, *args: Any, **kwargs: Any) -> Any:
    # `CLIP.clone` builds a plain CLIP, which would drop a wrapped method, but it keeps the patcher's attachments.
    with begin_run(getattr(clip.patcher, "attachments", {}).get(KEY)):
        return original(clip, *args, **kwargs)


def _merge(original: Callable[..., Any], patcher: Any, *args: Any, **kwargs: Any) -> Any:
    """A node's model may be loaded or saved outside its own run, and the merged weights then stay for that run."""
    binding = getattr(patcher, "attachments", {}).get(KEY)
    if binding is None or binding.setting == current_scope().setting:
        return original(patcher, *args, **kwargs)
    with binding.scope.active():
        return original(patcher, *args, **kwargs)


def install(patches: Patches) -> None:
    patches.wrap(comfy.model_patcher.ModelPatcher, "patch_weight_to_device", _merge)
    patches.wrap(comfy.samplers.CFGGuider, "sample", _sample)
    for name in ("encode_from_tokens", "encode_from_tokens_scheduled", "generate"):
        patches.wrap(comfy.sd.CLIP, name, _use_clip)
