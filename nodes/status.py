"""What each node picked, and what served its latest run and each stage of a prompt."""

import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from comfy_api.latest import io

from ..dispatch.scope import Setting
from ..patches import left_out, prompts, records
from ..patches.records import Served, Stage
from ..patches.runs import Binding
from .controls import setting_of

MOST_RECORDS = 256

_bindings: dict[str, weakref.ref[Binding]] = {}  # by key, for as long as a cached model has it
_latest: deque[Binding] = deque(maxlen=MOST_RECORDS)  # these outlast their models

_OTHER = "Other work"
# In the order that they are shown, with the node that usually covers each.
_STAGES = {
    prompts.SAMPLING: "AMDKernelsModel",
    prompts.TEXT: "AMDKernelsCLIP",
    prompts.DECODING: "AMDKernelsVAE",
    prompts.ENCODING: None,
    prompts.UPSCALING: "AMDKernelsUpscaleModel",
    _OTHER: None,
}


def _summary(model: str, setting: Setting) -> str:
    picked = [setting.kernel, *(f"{family} {kernel}" for family, kernel in setting.overrides.items())]
    picked += ["16-bit"] * setting.one_pass
    return f"{model}{': ' * bool(model)}{', '.join(picked) if setting.enabled else 'off, stock ComfyUI'}"


def schema(**fields: Any) -> io.Schema:
    """With what `bound_output` needs: the id, and an intermediate output, so that a cached node sends its key."""
    found_by = {"category": "AMD Kernels", "search_aliases": ["triton", "rocm", "hip", "radeon", "speed up"]}
    return io.Schema(hidden=[io.Hidden.unique_id], has_intermediate_output=True, **found_by | fields)


def bound_output(
    node: type[io.ComfyNode],
    bind: Callable[[Any, Binding], Any],
    target: Any,
    describe: Callable[[Any], str],
    values: Mapping[str, Any],
) -> io.NodeOutput:
    """The body of every node: `bind(target, binding)`, recorded under a key that the browser gets.

    A node's id would not do as the key: workflows share ids, and ComfyUI may cache several outputs of one node.
    """
    if target is None:  # a checkpoint lacks that part: the node that needs it has the better message
        return io.NodeOutput(None)
    node_id = getattr(node.hidden, "unique_id", None)  # None when a script calls the node
    binding, key = Binding(setting_of(values), describe(target), node_id), uuid.uuid4().hex
    bound = bind(target, binding)
    _bindings[key] = weakref.ref(binding, lambda _: _bindings.pop(key))
    _latest.append(binding)
    return io.NodeOutput(bound, ui={"text": [_summary(binding.model, binding.setting)], "amd_kernels": [key]})


def _describe(node: str | None, model: str, setting: Setting, served: Served) -> dict[str, Any]:
    if setting.enabled:
        served = served | {(name, "left out"): reason for name, reason in left_out().items()}
    return {
        "node": node,
        "summary": _summary(model, setting),
        "enabled": setting.enabled,
        "served": [{"op": op, "implementation": how, "reason": reason} for (op, how), reason in served.items()],
    }


def last_runs() -> dict[str, dict[str, Any]]:
    """Plain JSON values, by key. Safe to call from another thread during a run, as is `last_prompt`."""
    bindings = ((key, reference()) for key, reference in _bindings.copy().items())
    return {
        key: _describe(each.node, each.model, each.setting, each.scope.served.copy()) for key, each in bindings if each
    }


def last_prompt(prompt_ids: Iterable[str]) -> dict[str, Any] | None:
    """The stages of the last of these prompts to have begun."""
    if not (record := records.latest(prompt_ids)):
        return None
    ran = list(record.stages.values())
    if elsewhere := {key: reason for served in record.elsewhere for key, reason in served.copy().items()}:
        ran.append(Stage(_OTHER, served=elsewhere))
    stages = _merged([*((stage, False) for stage in ran), *((stage, True) for stage in record.cached_stages())])
    used, names = {stage["node"] for stage in stages}, {kind: name for name, kind in _STAGES.items()}
    idle = ((node, kind) for node, kind in record.our_nodes.items() if node not in used)
    stages += ({"name": names.get(kind, _OTHER), "node": node, "ran": False} for node, kind in idle)
    stages.sort(key=lambda stage: list(_STAGES).index(stage["name"]))
    return {"prompt": record.id, "state": record.state, "testing": record.testing, "stages": stages}


def _merged(stages: Iterable[tuple[Stage, bool]]) -> list[dict[str, Any]]:
    """One entry for the stages that would read alike, such as two prompts' encoding. Each says whether it is cached."""
    alike: dict[tuple[Any, ...], list[tuple[Stage, bool]]] = {}
    for stage, cached in stages:
        alike.setdefault((stage.name, stage.node, _summary(stage.model, stage.setting)), []).append((stage, cached))
    entries = []
    for group in alike.values():
        (first, _), served = group[0], {key: why for stage, _ in group for key, why in stage.all_served().items()}
        entry = _describe(first.node, first.model, first.setting, served)
        entries.append(entry | {"name": first.name, "ran": True, "cached": all(cached for _, cached in group)})
    return entries
