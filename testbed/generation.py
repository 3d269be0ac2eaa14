"""ComfyUI 0.33's text generation, made to behave as it does in later releases. Call `import_comfyui` first.

There Qwen3-VL has a `FixedKV` whose counters all blocks share, its angles are one matrix that is updated in place, its
linears may multiply in their own format, and each block is run once, captured once, and replayed from then on.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, ModuleType
from typing import Any
from unittest import mock

import comfy_kitchen
import torch
from comfy.text_encoders import llama
from torch import Tensor

Work = Callable[[], None]


def written_in(module: ModuleType, function: Any) -> FunctionType:
    """The function as if the module's file held it, and so with that module's global names."""
    return FunctionType(function.__code__.replace(co_filename=module.__file__), vars(module))


def _apply_rope(xq: Tensor, xk: Tensor, freqs_cis: Any) -> Any:
    if not torch.is_tensor(freqs_cis):
        cos, sin = freqs_cis[0].chunk(2, -1)[0], freqs_cis[1]
        freqs_cis = torch.stack([cos, -sin, sin, cos], -1).view(-1, 1, *sin.shape[-2:], 2, 2)
    return comfy_kitchen.apply_rope_split_half(xq, xk, freqs_cis)


def cuda_graph(work: Work) -> Work:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        work()
    return graph.replay


class _Decoder:
    """In place of the model's `forward`, for one generation."""

    def __init__(self, model: Any, capture: Callable[[Work], Work] | None) -> None:
        self._model, self._stock, self._capture = model, model.forward, capture
        self._tokens = 0

    def __call__(self, ids: None, embeds: Tensor, past_key_values: list[Any], **options: Any) -> Any:
        first = past_key_values[0]
        if first.index == 0:
            result = self._stock(ids, embeds=embeds, past_key_values=past_key_values, **options)
            self._prepare(embeds, past_key_values)
            return result
        self._x.copy_(embeds)
        self._angles.copy_(self._all_angles[:, :, first.index : first.index + 1])
        for at, cache in enumerate(past_key_values):
            if self._capture and self._tokens == 1:
                self._steps[at] = self._capture(self._steps[at])
            self._steps[at]()
            cache.advance(1)
        self._tokens += 1
        return self._model.norm(self._x), None, past_key_values

    def _prepare(self, prompt: Tensor, caches: list[Any]) -> None:
        positions = torch.arange(caches[0].key.shape[1], device=prompt.device)[None]
        cos, sin, minus_sin = self._model.compute_freqs_cis(positions, prompt.device)
        cos = cos.chunk(2, -1)[0]
        self._all_angles = torch.stack([cos, minus_sin, sin, cos], -1).unflatten(-1, (2, 2))
        self._x, self._angles = prompt[:, :1].clone(), self._all_angles[:, :, :1].clone()
        self._attention = llama.optimized_attention_for_device(prompt.device, mask=False, small_input=True)
        for cache in caches:
            cache.position, cache.seqlen = caches[0].position, caches[0].seqlen
        self._steps: list[Work] = [partial(self._step, at, cache) for at, cache in enumerate(caches)]

    def _step(self, at: int, cache: Any) -> None:
        if at == 0:
            cache.prepare(1)
        output, _ = self._model.layers[at](
            x=self._x, attention_mask=None, freqs_cis=self._angles, optimized_attention=self._attention,
            past_key_value=cache,
        )  # fmt: skip
        self._x.copy_(output)


@contextmanager
def newer_generation(
    clip: Any, capture: Callable[[Work], Work] | None = cuda_graph, quantized_matmul: bool = False
) -> Iterator[None]:
    """Inside, the CLIP generates in the newer way. `capture` turns work into its replay; None runs every token anew.

    `quantized_matmul` is for a card that multiplies the weights' format itself, under dynamic VRAM.
    """
    transformer = getattr(clip.cond_stage_model, clip.cond_stage_model.clip).transformer
    model, stock = transformer.model, transformer.generate

    def generate(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as changes:
            decoder = _Decoder(model, capture)
            changes.callback(vars(decoder).clear)  # its steps refer to it, and hold the graphs and the cache
            changes.enter_context(mock.patch.dict(vars(model), forward=decoder, fixed_kv=True))
            for layer in model.modules():
                if quantized_matmul and getattr(layer, "quant_format", None) and hasattr(layer, "in_features"):
                    flags = {"_full_precision_mm": False, "comfy_force_cast_weights": False}
                    changes.enter_context(mock.patch.multiple(layer, create=True, **flags))  # type: ignore[call-overload]
            return stock(*args, **kwargs)

    with mock.patch.object(transformer, "generate", generate), mock.patch.object(llama, "apply_rope", _APPLY_ROPE):
        yield


_APPLY_ROPE = written_in(llama, _apply_rope)
