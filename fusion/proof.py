"""The comparison of fused code with the stock block, on a stand-in block and a few random tokens or pixels.

It shows whether we have read this ComfyUI's block rightly. Whether a kernel is right is the self-test's question, so
the fused steps run as their formulas here: nothing is compiled, and no real weight is touched. Real inputs would hide
a wrong update behind a few huge channels, and need the stock block's memory.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from inspect import Signature
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.scope import Scope, Setting
from ..kernels.plan import Declined
from ..ops.conv import torch_convolutions
from ..ops.op import as_tuple
from ..ops.sample import Sample
from ..patches.attention import OVERRIDE
from ..patches.context import holding

# Each side rounds in its own places: Krea2's differ by a third of this. fp32 may run as TF32.
TOLERANCES = {torch.bfloat16: 0.04, torch.float16: 0.008, torch.float32: 0.005}

proving: ContextVar[bool] = ContextVar("amd_kernels_proving", default=False)


class Arguments(NamedTuple):
    """A call, whose arguments can be read and replaced by name however they were passed."""

    signature: Signature  # of the fused code, without the block
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def named(self) -> dict[str, Any]:
        try:
            bound = self.signature.bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise Declined(f"the call is not as we know it ({error})") from None
        bound.apply_defaults()
        return bound.arguments

    def replaced(self, **changes: Any) -> "Arguments":
        args = tuple(changes.get(name, old) for name, old in zip(self.signature.parameters, self.args, strict=False))
        by_position = list(self.signature.parameters)[: len(args)]
        kwargs = self.kwargs | {name: value for name, value in changes.items() if name not in by_position}
        return Arguments(self.signature, args, kwargs)


class Effect(NamedTuple):
    """What the stock block does to one of its streams."""

    updated: bool  # in place, to the result
    returned: bool  # the result is that very tensor


def flat(streams: Iterable[Any]) -> list[Any]:
    return [stream for given in streams for stream in (given if type(given) in (tuple, list) else (given,))]


def _record(value: Any) -> Any:
    """A copy to compare. Each side has functions and modules of its own, so only their presence counts."""
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, dict):
        return {name: _record(item) for name, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _record(vars(value))
    if isinstance(value, tuple | list):
        return dict(enumerate(map(_record, value)))
    if slots := getattr(value, "__slots__", None):
        return {name: _record(getattr(value, name)) for name in slots}
    return callable if callable(value) else value


def _agree(ours: Any, stock: Any) -> bool:
    if isinstance(stock, dict):
        return isinstance(ours, dict) and ours.keys() == stock.keys() and all(_agree(ours[k], stock[k]) for k in stock)
    if not isinstance(stock, Tensor):
        return not isinstance(ours, Tensor) and bool(ours == stock)
    if not isinstance(ours, Tensor) or (ours.shape, ours.dtype) != (stock.shape, stock.dtype):
        return False
    return bool((ours.float() - stock.float()).norm() <= TOLERANCES.get(stock.dtype, 0) * stock.float().norm())


class Probe(Sample):
    """What a model's `probe` gets, once for each side. It makes random inputs, and `call`s the block with them."""

    def __init__(self, like: Tensor, forward: Callable[..., Any], real: Arguments, streams: tuple[str, ...]) -> None:
        super().__init__(like.device, like.dtype, seed=1)
        self.block: Any = None
        self.log: defaultdict[str, list[Any]] = defaultdict(list)
        self.effects: list[Effect] = []
        self._forward, self._real, self._streams = forward, real, streams

    def stream(self, *shape: int) -> Tensor:
        """Small, so that a block's update is most of its result."""
        return self.normal(*shape) / 4

    def pixels(self, like: Tensor, *frames: int) -> Tensor:
        return self.stream(2, *frames, 4, 6, like.shape[1]).movedim(-1, 1)

    def rotations(self, like: Tensor, tokens: int) -> Tensor:
        """As ComfyUI's rope takes them: [batch, 1, tokens, pairs, 2, 2]."""
        angles = self.normal(2, 1, tokens, like.shape[-3], dtype=torch.float32)
        matrices = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1)
        return matrices.unflatten(-1, (2, 2)).to(like.dtype)

    def mask(self, like: Tensor | None, queries: int, keys: int) -> Tensor | None:
        """With the real one's axes and type."""
        if like is None:
            return None
        scores = self.normal(*(1,) * (like.ndim - 2), queries if like.shape[-2] > 1 else 1, keys) * 2
        return scores >= scores.median(-1, True).values if like.dtype == torch.bool else scores.to(like.dtype)

    def attention(self, q: Any, k: Any, v: Any, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for any of ComfyUI's attention functions, and notes how it was called."""
        boxed = not isinstance(q, Tensor)
        q, k, v = (x.take() if boxed else x for x in (q, k, v))
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        self.log["attention"].append(_record([boxed, q, k, v, heads, args, kwargs]))
        if not kwargs.get("skip_reshape"):
            q, k, v = (x.unflatten(-1, (-1, q.shape[-1] // heads)).transpose(1, 2) for x in (q, k, v))
        k, v = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
        scores = q.float() @ k.mT * (kwargs.get("scale") or q.shape[-1] ** -0.5)
        if (mask := args[0] if args else kwargs.get("mask")) is not None:
            mask = mask[:, None] if mask.ndim == 3 else mask
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        out = (scores.softmax(-1) @ v).to(q.dtype)
        return out if kwargs.get("skip_output_reshape") else out.transpose(1, 2).flatten(2)

    @contextmanager
    def in_place_of(self, functions: Iterable[tuple[ModuleType, str]]) -> Iterator[None]:
        """Takes this thread's calls of other packs' attention functions, and notes which of them was meant."""

        def either(theirs: Callable[..., Tensor], place: str, *args: Any, **kwargs: Any) -> Tensor:
            if not proving.get():
                return theirs(*args, **kwargs)
            self.log["foreign attention"].append(place)
            return self.attention(*args, **kwargs)

        with ExitStack() as undo:
            for module, name in functions:
                undo.callback(setattr, module, name, theirs := getattr(module, name))
                setattr(module, name, partial(either, theirs, f"{module.__name__}.{name}"))
            yield

    def heard(self, layer: str, x: Tensor) -> None:
        self.log[layer].append(_record(x))

    def call(self, **changes: Any) -> None:
        """Like the real call, with these arguments in place of its own. No real tensor may be left among them."""
        if "transformer_options" in self._real.signature.parameters:
            changes["transformer_options"] = self._options(self._real.named()["transformer_options"] or {})
        call = self._real.replaced(**changes)
        streams = flat(changes[name] for name in self._streams)
        before = [stream.clone() for stream in streams]
        result = self._forward(self.block, *call.args, **call.kwargs)
        self.effects, left = [], []
        for stream, old, new in zip(streams, before, as_tuple(result)[: len(streams)], strict=True):
            updated = not torch.equal(stream, old) and _agree(stream, new)
            self.effects.append(Effect(updated, updated and stream is new))
            left.append(old if updated else stream)  # the guard does that for fused code
        rest = {name: value for name, value in changes.items() if name not in self._streams}
        self.log["results"].append(_record([result, left, rest]))

    def _options(self, real: dict[str, Any]) -> dict[str, Any]:
        def override(host: Any, *args: Any, **kwargs: Any) -> Tensor:
            return self.attention(*args, **kwargs)

        vars(override)["container_function"] = self.attention
        return {name: value for name, value in real.items() if isinstance(value, int | float | str)} | {
            OVERRIDE: override
        }


class Proof(NamedTuple):
    failure: str | None = None
    same_attention_call: bool = True
    effects: tuple[Effect, ...] = ()


def compare(ours: Probe, stock: Probe, run: Callable[[Probe], None]) -> Proof:
    with Scope(Setting(kernel="eager")).active(), holding(proving, True), torch_convolutions(miopen=False):
        run(ours)
        run(stock)
    same_attention_call = _agree(*(_record(probe.log.pop("attention", [])) for probe in (ours, stock)))
    changes_more = any(mine.updated > theirs.updated for mine, theirs in zip(ours.effects, stock.effects, strict=True))
    if changes_more or not _agree(_record(ours.log), _record(stock.log)):
        return Proof("the fused block did not match the stock one")
    return Proof(None, same_attention_call, tuple(stock.effects))
