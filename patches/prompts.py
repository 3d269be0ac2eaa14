"""A server's prompts: the setting of a whole workflow, and the record of its stages."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import comfy.model_management
import comfy.samplers
import comfy.sd
import torch
from comfy_execution.utils import get_executing_context

from ..dispatch.decide import log_once
from ..dispatch.scope import Setting, ambient_setting, current_scope, renew_ambient_scope
from . import prompt_graph, records
from .context import holding
from .recognise import describe_clip, describe_model, describe_vae
from .records import Record, Stage
from .runs import KEY
from .undo import Patches

SAMPLING, TEXT, ENCODING, DECODING = "Sampling", "Text encoding", "VAE encoding", "Decoding"
UPSCALING = "Upscaling"

_was_on = True  # the latest prompt's models that have no node


def comparison_of(extra_data: dict[str, Any]) -> dict[str, Any]:
    """For a pass of "Compare with stock", its comparison's `id` and whether the pack is `on`. Else empty."""
    return extra_data.get(KEY) or {}


def drop_passes(queue: Any, comparison: str) -> None:
    """Those that have not begun."""
    while queue.delete_queue_item(lambda item: comparison_of(item[3]).get("id") == comparison):
        pass


async def _execute(
    original: Callable[..., Any], executor: Any, prompt: Any, prompt_id: str, *args: Any, **kwargs: Any
) -> Any:
    with ExitStack() as stack:
        try:
            prompt = _begin(stack, executor, prompt, prompt_id, args[0] if args else kwargs.get("extra_data", {}))
        except Exception as error:  # it would end the thread that runs every prompt
            log_once(f"this prompt is not as we know them, so the panel cannot show it ({error!r})")
        return await original(executor, prompt, prompt_id, *args, **kwargs)


def _begin(stack: ExitStack, executor: Any, prompt: Any, prompt_id: str, extra_data: dict[str, Any]) -> Any:
    """Returns the prompt to run."""
    record, comparison = Record(prompt_id), comparison_of(extra_data)
    workflow = (extra_data.get("extra_pnginfo") or {}).get("workflow") or {}
    is_on = comparison["on"] if comparison else not prompt_graph.is_toggled_off(prompt, workflow)
    _switch(is_on)
    record.elsewhere.append(stack.enter_context(ambient_setting(Setting(enabled=is_on))).served)
    if comparison:
        record.is_measured = True
        stack.callback(_end_pass, record, executor.server.prompt_queue, comparison["id"])
        _take_peak()
    elif not is_on:  # a model with no node has the same inputs either way
        prompt = prompt_graph.cached_apart(prompt, prompt_graph.computing_nodes(prompt), "off")
    record.our_nodes = {key: node["class_type"] for key, node in prompt_graph.our_nodes(prompt).items()}
    stack.enter_context(records.recording(record, prompt_graph.fingerprints(prompt)))
    stack.callback(_measure, record)
    return prompt


def _switch(is_on: bool) -> None:
    """A loaded model keeps its merged LoRAs, and each quantizer rounds a merge in its own way."""
    global _was_on
    if is_on != _was_on:
        loaded = filter(None, comfy.model_management.loaded_models())
        if any(getattr(each, "patches", None) and not each.get_attachment(KEY) for each in loaded):
            with torch.inference_mode():  # a quantized weight that is moved outside it may not load again
                comfy.model_management.unload_all_models()
    _was_on = is_on


def _end_pass(record: Record, queue: Any, comparison: str) -> None:
    if record.state != "finished":
        drop_passes(queue, comparison)


def _note_message(original: Callable[..., Any], executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Later releases pass the prompt's run before the event."""
    match records.current.get(), args:
        case Record() as record, (str(event), dict(data), *_) | (_, str(event), dict(data), *_):
            # An error's message also holds the failed node's inputs, which would keep its models alive.
            record.messages[event] = {name: data[name] for name in ("nodes", "exception_message") if name in data}
    return original(executor, *args, **kwargs)


def _take_peak() -> int | None:
    """Bytes of GPU memory since the last call, once the GPU has caught up. Dynamic VRAM's weights are not torch's."""
    device = comfy.model_management.get_torch_device()
    if device.type != "cuda":
        return None
    torch.cuda.synchronize(device)
    loaded = filter(None, comfy.model_management.loaded_models())
    weights = sum(each.loaded_size() for each in loaded if each.load_device == device and each.is_dynamic())
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return int(peak + weights)


def _measure(record: Record) -> None:
    with suppress(Exception):  # after a GPU fault, ComfyUI has the better message
        if record.is_measured and (peak := _take_peak()) is not None:
            record.peak_memory = max(peak, record.peak_memory or 0)


@contextmanager
def stage(name: str, target: object, describe: Callable[[], str]) -> Iterator[None]:
    """Around a run of the model `target`. One inside another stage is listed, but its time is the outer one's."""
    record, outer = records.current.get(), records.current_stage.get()
    if record is None or (outer and outer.name == name):
        yield
        return
    key = getattr(get_executing_context(), "node_id", ""), (name, id(target))
    if key not in record.stages:
        record.stages[key] = Stage(name, setting=current_scope().setting)
        with suppress(Exception):  # another pack's kind of model
            record.stages[key].model = describe()
    entry = record.stages[key]
    if not outer:
        _measure(record)
    start = time.perf_counter()
    try:
        with holding(records.current_stage, entry):
            yield
    finally:
        entry.served, entry.scope = entry.all_served(), None
        if not outer:
            _measure(record)
            record.seconds[name] = record.seconds.get(name, 0) + time.perf_counter() - start
            record.elsewhere = [*filter(None, record.elsewhere), renew_ambient_scope().served]


def _staged(
    name: str, describe: Callable[[Any], str], original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any
) -> Any:
    with stage(name, owner, partial(describe, owner)):
        return original(owner, *args, **kwargs)


def _describe_guider(guider: Any) -> str:
    return describe_model(guider.model_patcher)


def install(patches: Patches) -> None:
    """After the patches that begin runs, so that a stage holds its run."""
    if not (execution := sys.modules.get("execution")):  # a script has no prompts
        return
    patches.wrap(execution.PromptExecutor, "execute_async", _execute)
    patches.wrap(execution.PromptExecutor, "add_message", _note_message)
    for name, describe, owner, methods in (
        (SAMPLING, _describe_guider, comfy.samplers.CFGGuider, ("sample",)),
        (TEXT, describe_clip, comfy.sd.CLIP, ("encode_from_tokens", "encode_from_tokens_scheduled", "generate")),
        (ENCODING, describe_vae, comfy.sd.VAE, ("encode", "encode_tiled")),
        (DECODING, describe_vae, comfy.sd.VAE, ("decode", "decode_tiled")),
    ):
        for method in methods:
            patches.wrap(owner, method, partial(_staged, name, describe))
