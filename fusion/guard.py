"""The one guard: when fused code may stand in for a stock block.

Users run ComfyUI releases and other packs that we have never seen, so no version is trusted. A call is fused while all
that fused code skips is the host's own (`kind.py`), once that kind of block has given the stock result (`proof.py`).
"""

import inspect
import pkgutil
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import comfy.model_management
import torch
from torch import Tensor

from ..dispatch.ahead import compile_ahead
from ..dispatch.backend import claimed_elsewhere
from ..dispatch.candidates import is_plain, untagged
from ..dispatch.decide import log_once
from ..dispatch.scope import Scope, current_scope
from ..internals.fit import Names, require
from ..internals.of_comfyui import DYNAMIC_VRAM
from ..internals.of_kitchen import REGISTRY
from ..internals.of_torch import HOOK_TABLES, MODULE_STATE
from ..kernels.gpu import gpu_of
from ..kernels.plan import Declined
from ..kernels.tuning import size_class
from ..ops.op import as_tuple
from ..ops.sample import Sample
from ..patches.allocations import unrecorded
from ..patches.attention import has_foreign_override
from ..patches.context import no_fallback
from ..patches.undo import Patches
from .host_code import Entry
from .kind import Inspector, Kind
from .proof import Arguments, Effect, Probe, Proof, compare, flat, proving
from .stand_ins import StandIn

_OPTIONS = "transformer_options"
_PATCHES_OUTSIDE_BLOCKS = {"post_input", "double_block", "single_block", "noise_refiner"}


class Fusion(NamedTuple):
    """Fused code for one stock method."""

    name: str  # in the status
    target: str  # "module:Class"
    # Takes the block and the arguments that it knows, changes none of them, and raises `Declined` for a call that it
    # does not restate. With a parameter `in_place`, it may write its results to its streams when that is true, as its
    # last step. With a parameter `stock`, it gets the stock method.
    fused: Callable[..., Any]
    # Takes a `Probe` and the real call's arguments by name, and makes small calls like it. None restates nothing.
    probe: Callable[..., None] | None
    ops: tuple[str, ...]  # of the table, that it calls whatever the weights' format
    streams: tuple[str, ...] = ("x",)  # the leading arguments, or tuples, whose new values the block returns
    method: str = "forward"
    family: str = "fusion"  # the node input that turns it off
    # Takes the block and the arguments. False for a call that is none of its business, or it raises `Declined`.
    applies: Callable[..., bool] | None = None
    # Takes the block and its first stream, once in a run for each form of call, and raises `Declined`.
    requires: Callable[[Any, Tensor], None] | None = None
    vet: Callable[[Any], None] | None = None  # raises `Declined` for a part of the block
    calls: tuple[type, ...] = ()  # layers besides linears that it calls if they are another pack's
    dry_run: bool = True  # whether it can run with our launches left out, and change nothing
    needs: tuple[Names, ...] = (REGISTRY,)  # private names, besides the guard's own


class NotWanted(Declined):
    """An ordinary reason, for the status and not for the log."""


def note_stock(name: str, reason: str) -> None:
    scope = current_scope()
    if scope.setting.enabled:
        scope.served.setdefault((name, "stock"), reason)


def require_none(**unsupported: Any) -> None:
    for name, value in unsupported.items():
        if value is not None:
            raise Declined(f"the call has {name}")


@cache
def _type_of(device: torch.device) -> str:
    """torch makes the string anew each time."""
    return device.type


def _require_inference(device: torch.device) -> None:
    if torch.is_grad_enabled() or comfy.model_management.in_training:
        raise Declined("gradients are on")
    if torch.is_autocast_enabled(_type_of(device)):
        raise Declined("autocast is on")


def _require_none_inside(patches: dict[str, Any]) -> None:
    if inside := {name for name, patch in patches.items() if patch} - _PATCHES_OUTSIDE_BLOCKS:
        raise Declined(f"the model has patches: {', '.join(sorted(inside))}")


def _reason(error: Exception) -> str:
    """Why the stock block runs. Raises the error again if stock would have met it too."""
    if no_fallback.raised(error) or comfy.model_management.is_oom(error):
        raise
    if isinstance(error, Declined):
        return str(error)
    return f"the block is not as we know it ({type(error).__name__}: {error})"


def _with_effects(result: Any, streams: list[Tensor], effects: tuple[Effect, ...]) -> Any:
    """Other packs rely on a block that updates its input: a cache that keeps it sees the new values."""
    results = list(as_tuple(result))
    for at, (stream, effect) in enumerate(zip(streams, effects, strict=True)):
        if effect.updated and results[at] is not stream:
            stream.copy_(results[at])
            if effect.returned:
                results[at] = stream
    return tuple(results) if isinstance(result, tuple) else results[0]


def _untagged(value: Any) -> Any:
    return tuple(map(_untagged, value)) if type(value) is tuple else untagged({"": value})[""]


def _sizes(x: Tensor) -> Hashable:
    """Equal for inputs that need the same binaries."""
    return size_class(x.numel() // 4096), size_class(x.shape[:-1].numel()), *(side > 1 for side in x.shape)


class _Run:
    """What one guard has settled in one run. A refusal is kept, since finding it again takes time on every call."""

    def __init__(self) -> None:
        self.refused: WeakKeyDictionary[Any, str] | None = None  # by block; even an empty one is slow to ask
        self.calls: dict[Hashable, tuple[Effect, ...] | str] = {}  # by kind of block and form of call


class Guard:
    """Sits in place of the stock method. Raises if ComfyUI lacks that, or a private name does not fit."""

    def __init__(self, fusion: Fusion) -> None:
        require(MODULE_STATE, HOOK_TABLES, DYNAMIC_VRAM, *fusion.needs)
        self.fusion, self.owner = fusion, pkgutil.resolve_name(fusion.target)
        self._stock = getattr(self.owner, fusion.method)
        _, *parameters = inspect.signature(fusion.fused).parameters.values()
        names = {parameter.name for parameter in parameters}
        self._fused = partial(fusion.fused, stock=self._stock) if "stock" in names else fusion.fused
        self._writes = "in_place" in names
        self._signature = inspect.Signature([p for p in parameters if p.name not in ("stock", "in_place")])
        places = [name for name, p in self._signature.parameters.items() if p.kind is not p.KEYWORD_ONLY]
        self._options_at = places.index(_OPTIONS) if _OPTIONS in places else None
        self._inspector = Inspector(Entry(self.owner, fusion.method, self._stock), fusion.calls, fusion.vet)
        self._runs: WeakKeyDictionary[Scope, _Run] = WeakKeyDictionary()
        self.has_failed = False  # whether any block has not matched the stock one

    def install(self, patches: Patches) -> None:
        patches.wrap(self.owner, self.fusion.method, self._forward)

    def admits(self, block: Any, x: Tensor) -> bool:
        """Whether a plain call would get as far as the comparison."""
        scope = current_scope()
        if not scope.setting.enabled:
            return False
        try:
            self._admit(scope, _Run(), block, x, (), {})
            if self.fusion.requires:
                self.fusion.requires(block, x)
        except Exception:  # the call itself will say why
            return False
        return True

    def _kind_of(self, block: Any) -> Kind:
        kind = self._inspector.kind_of(block)
        for op in kind.code.kitchen_ops:
            if claimed_elsewhere(op):
                raise Declined(f"another pack, or `use_backend`, has a say in {op.name}")
        return kind

    def _forward(self, original: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(block, *args, **kwargs)
        fusion, scope = self.fusion, current_scope()
        streams = flat(args[at] if at < len(args) else kwargs.get(name) for at, name in enumerate(fusion.streams))
        x = streams[0] if streams else None
        if not (scope.setting.enabled and isinstance(x, Tensor) and gpu_of(x.device)) or proving.get():
            return original(block, *args, **kwargs)
        run = self._runs.get(scope) or self._runs.setdefault(scope, _Run())
        key = None
        try:
            if fusion.applies is None or fusion.applies(block, *args, **kwargs):
                key, kind = self._admit(scope, run, block, x, args, kwargs)
                if (effects := run.calls.get(key)) is None:
                    with unrecorded():  # what happens once must not be replayed
                        effects = self._prepare(kind, block, x, Arguments(self._signature, args, kwargs), key)
                if isinstance(effects, str):
                    raise Declined(effects)
                result = self._call(block, x, args, kwargs, effects)
                if key not in run.calls:
                    run.calls[key] = effects
                    scope.served.setdefault(
                        (fusion.name, "fused"),
                        "it matched the stock block" if fusion.probe else "its layers are all known",
                    )
                with no_fallback():
                    return _with_effects(result, streams, effects) if effects else result
        except Exception as error:
            reason = _reason(error)
            if key:
                run.calls[key] = reason
            if (fusion.name, "stock") not in scope.served and not isinstance(error, NotWanted):
                log_once(f"{fusion.name} is not fused: {reason}")
            note_stock(fusion.name, reason)
        # Out here, a traceback has let go of the tensors that fused code had made.
        return original(block, *args, **kwargs)

    def _admit(self, scope: Scope, run: _Run, block: Any, x: Tensor, args: Any, kwargs: Any) -> tuple[Any, Kind]:
        """The checks on every call. Gives a key that is equal for calls that will fare alike, and the block's kind."""
        if scope.setting.kernel_for(self.fusion.family) == "eager":
            raise NotWanted("set to eager")
        _require_inference(device := x.device)
        if not is_plain(x):
            raise Declined(f"its input is a {type(x).__name__}")
        overridden = False
        by_place = self._options_at is not None and self._options_at < len(args)
        if options := args[self._options_at] if by_place else kwargs.get(_OPTIONS):
            if patches := options.get("patches"):
                _require_none_inside(patches)
            overridden = has_foreign_override(options)
        if run.refused is not None and block in run.refused:
            raise Declined(run.refused[block])
        try:
            kind = self._kind_of(block)
        except Exception as error:
            run.refused = run.refused or WeakKeyDictionary()
            run.refused[block] = _reason(error)
            raise
        form = (device, x.dtype, x.ndim, *map(type, args), *kwargs, *map(type, kwargs.values()))
        if options:  # a switch that the block reads, as LTX's guiders set them, makes it another block
            form += (*((name, on) for name, on in options.items() if type(on) is bool and name in kind.code.names),)
        return (kind.token, form, x.shape, overridden), kind

    def _call(self, block: Any, x: Tensor, args: Any, kwargs: Any, effects: tuple[Effect, ...] = ()) -> Any:
        if type(x) is not Tensor:
            args, kwargs = _untagged(args), {name: _untagged(value) for name, value in kwargs.items()}
        if self._writes and effects:
            return self._fused(block, *args, **kwargs, in_place=all(effect.returned for effect in effects))
        return self._fused(block, *args, **kwargs)

    def _prepare(self, kind: Kind, block: Any, x: Tensor, call: Arguments, key: Any) -> tuple[Effect, ...]:
        """For a run's first call of this form. Gives the stock block's effects on its streams, if it has any."""
        form, overridden = key[1], key[3] or bool(kind.code.foreign_attention)
        if self.fusion.requires:
            self.fusion.requires(block, x)
        named = call.named()
        capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
        if form not in kind.proofs:
            if capturing:
                raise Declined("its first call is being captured in a graph")
            kind.proofs[form] = self._prove(kind, block, x, call, named)
        proof: Proof = kind.proofs[form]
        if proof.failure:
            raise Declined(proof.failure)
        # A block that is handed its attention function may be handed anyone's.
        if not proof.same_attention_call and (overridden or _OPTIONS not in named):
            raise Declined("the stock block calls attention in another way")
        if self.fusion.dry_run and not capturing and current_scope().withheld is None:
            work = partial(self._run_dry, block, x, call)
            size = form, _sizes(x), repr(current_scope().setting)
            if size not in kind.compiled:
                compile_ahead(work)
                kind.compiled.add(size)
            if kind.foreign or overridden:  # a step that declined midway would make stock call their code again
                with current_scope().dry_run().active():
                    work()
        return proof.effects if any(effect.updated for effect in proof.effects) else ()

    def _run_dry(self, block: Any, x: Tensor, call: Arguments) -> None:
        twin = StandIn(Sample(x.device, x.dtype), self.fusion.calls, real=True).of(block)
        self._call(twin, x, call.args, call.kwargs)

    def _prove(self, kind: Kind, block: Any, x: Tensor, call: Arguments, named: dict[str, Any]) -> Proof:
        if (probe := self.fusion.probe) is None:
            return Proof(same_attention_call=not kind.code.foreign_attention)

        def run(side: Probe) -> None:
            side.block = StandIn(Sample(x.device, x.dtype), self.fusion.calls, side.heard).of(block)
            try:
                with side.in_place_of(kind.code.foreign_attention):
                    probe(side, **named)
            finally:
                side.block = None  # it refers to the probe, and a cycle would keep the real call's tensors alive

        ours, stock = (Probe(x, forward, call, self.fusion.streams) for forward in (self._fused, self._stock))
        try:
            proof = compare(ours, stock, run)
        except Exception as error:
            no_fallback.raised(error)  # no one else's code has run, and nothing real has changed
            proof = Proof(_reason(error))
        self.has_failed |= proof.failure is not None
        return proof
