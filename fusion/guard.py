"""When a fused block may stand in for the stock one.

Users run ComfyUI releases that we have never seen, so no version is trusted. A block is fused when its modules are
plain, the call is plain, and in this run a block of its kind has given the stock block's result on real input.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..dispatch.backend import takes
from ..dispatch.decide import log_once
from ..dispatch.scope import Scope, current_scope
from ..kernels.plan import Declined
from ..ops.op import as_tuple
from ..patches.origin import is_hooked, is_stock

# How far the fused update may be from stock's. Each side rounds in its own places, and quantized activations more so.
TOLERANCE = 0.02
QUANTIZED_TOLERANCE = 0.05
COMPARED_TOKENS = 256  # of each image, evenly spread

_PATCHES_OUTSIDE_BLOCKS = {"post_input"}


class Recipe(NamedTuple):
    name: str
    block: type
    # Takes the stock `forward`'s arguments, changes none of them, and raises `Declined` for a call that is not plain.
    fused: Callable[..., Any]
    streams: tuple[str, ...]  # the leading arguments, whose updates the block returns
    functions: tuple[tuple[Any, str], ...]  # (module, name) of those that the stock block calls and ours restates


class _UnusualCall(Declined):
    """Says nothing about the block's next call, and is found before any work is done."""


class _Run:
    def __init__(self) -> None:
        self.blocks: WeakKeyDictionary[Any, tuple[list[Any], object]] = WeakKeyDictionary()
        self.traits: dict[Hashable, object] = {}  # a token for each, because they are slow to hash in every call
        self.objections: dict[Hashable, str | None] = {}  # by kind of block and call; None once it has matched


_runs: WeakKeyDictionary[Scope, _Run] = WeakKeyDictionary()


def require_plain_call(options: dict[str, Any], *unknown: Any, **unsupported: Any) -> None:
    patches = {name for name, patch in options.get("patches", {}).items() if patch} - _PATCHES_OUTSIDE_BLOCKS
    if patches:
        raise _UnusualCall(f"the model has patches: {', '.join(sorted(patches))}")
    given = [name for name, value in unsupported.items() if value is not None]
    if given or unknown:
        raise _UnusualCall(f"the call has {', '.join(given) or 'arguments that we do not know'}")


def note_stock(name: str, reason: str) -> None:
    scope = current_scope()
    if scope.setting.enabled:
        scope.served.setdefault((name, "stock"), reason)


def _describe(recipe: Recipe, original: Callable[..., Any], block: Any) -> tuple[list[Any], Hashable]:
    """A block's submodules, and a value that is equal for blocks that must behave alike."""
    parts = list(block.modules())[1:]
    # A linear is called, not restated, so it may be another pack's: a GGUF one, say.
    restated = [type(part).forward for part in parts if "in_features" not in vars(part)]
    restated += [original, *(getattr(module, name, None) for module, name in recipe.functions)]
    if type(block) is not recipe.block or not all(map(is_stock, restated)):
        raise Declined("another pack has replaced part of the block")
    return parts, tuple(map(_traits, (block, *parts)))


def _traits(module: Any) -> tuple[Any, ...]:
    state = vars(module)
    if "in_features" in state:
        return type(module), state.get("quant_format"), state.get("_full_precision_mm")
    # What ComfyUI notes on a module as it loads and offloads it has "comfy" in its name, or is private.
    settings = {name: value for name, value in state.items() if name[0] != "_" and "comfy" not in name}
    return type(module), *((name, value) for name, value in settings.items() if isinstance(value, int | float))


def _size(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)


def _form(value: Any) -> Any:
    """What must be equal between the fused result and stock's. A block may return a cache after its streams."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return [*map(_form, value)] if isinstance(value, tuple) else value


def _some_tokens(stream: Tensor) -> Tensor:
    return stream[:, :: 1 + stream.shape[1] // COMPARED_TOKENS]


class _Witness:
    """Enough of a fused result to compare with stock's. Holding all of it would raise the run's peak memory."""

    def __init__(self, result: tuple[Any, ...], streams: list[Tensor]) -> None:
        self._form = _form(result)
        self._samples = [_some_tokens(after).clone() for after in result[: len(streams)]]
        # Sized now, because the stock block may overwrite its input.
        self._updates = [
            _size(after - _some_tokens(before)) for after, before in zip(self._samples, streams, strict=True)
        ]

    def agrees_with(self, stock: tuple[Any, ...], tolerance: float) -> bool:
        # A small update to a large stream is mostly lost in the stream's own rounding.
        return self._form == _form(stock) and all(
            _size(ours - theirs) <= tolerance * update + torch.finfo(ours.dtype).eps * _size(theirs)
            for ours, update, theirs in zip(self._samples, self._updates, map(_some_tokens, stock), strict=False)
        )


def forward(recipe: Recipe, original: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(block, *args, **kwargs)
    streams: list[Any] = [args[at] if at < len(args) else kwargs.get(name) for at, name in enumerate(recipe.streams)]
    scope = current_scope()
    if not takes({"x": streams[0]}):
        return original(block, *args, **kwargs)
    if scope.setting.kernel_for("fusion") == "eager":
        note_stock(recipe.name, "set to eager")
        return original(block, *args, **kwargs)

    run = _runs.get(scope) or _runs.setdefault(scope, _Run())
    kind: Any = None
    try:
        if torch.is_grad_enabled():
            raise Declined("gradients are on")
        if (described := run.blocks.get(block)) is None:
            parts, traits = _describe(recipe, original, block)
            described = run.blocks[block] = parts, run.traits.setdefault(traits, object())
        parts, token = described
        if is_hooked(parts):
            raise Declined("a layer is hooked or wrapped, as by a bypass LoRA")
        given = (type(value) for value in args), (name for name, value in kwargs.items() if value is not None)
        kind = (token, streams[0].device, streams[0].dtype, *given[0], *given[1])
        if objection := run.objections.get(kind):
            raise Declined(objection)
        fused = recipe.fused(block, *args, **kwargs)
    except (Declined, AttributeError, TypeError, ValueError) as error:  # the last three: a block that we do not know
        reason = str(error) if isinstance(error, Declined) else f"the block is not as we know it ({error})"
        fused = None
        if kind and not isinstance(error, _UnusualCall):  # or half of every such block would be computed twice
            run.objections[kind] = reason
    if fused is None:
        _step_aside(recipe, reason)
        return original(block, *args, **kwargs)
    if kind in run.objections:
        return fused

    witness = _Witness(as_tuple(fused), streams)
    del fused
    stock = original(block, *args, **kwargs)
    quantized = any(getattr(part, "quant_format", None) for part in parts)
    if witness.agrees_with(as_tuple(stock), QUANTIZED_TOLERANCE if quantized else TOLERANCE):
        run.objections[kind] = None
        scope.served[recipe.name, "fused"] = "it matched the stock block"
    else:
        run.objections[kind] = reason = "the fused block did not match the stock one"
        _step_aside(recipe, reason)
    return stock


def _step_aside(recipe: Recipe, reason: str) -> None:
    note_stock(recipe.name, reason)
    log_once(f"{recipe.name} is not fused: {reason}")
