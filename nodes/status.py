"""What each node picked, and what served its latest run."""

import uuid
from collections.abc import Callable, Mapping
from typing import Any

from comfy_api.latest import io

from ..patches import left_out
from ..patches.runs import Binding
from .controls import setting_of

MOST_RECORDS = 256

_records: dict[str, tuple[str | None, Binding]] = {}  # a node's id and binding, oldest first


def _summary(binding: Binding) -> str:
    setting = binding.setting
    picked = [setting.kernel, *(f"{family} {kernel}" for family, kernel in setting.overrides.items())]
    return f"{binding.model}: {', '.join(picked) if setting.enabled else 'off, stock ComfyUI'}"


def schema(**fields: Any) -> io.Schema:
    """With what `bound_output` needs: the id, and an intermediate output, so that a cached node sends its key."""
    return io.Schema(category="AMD Kernels", hidden=[io.Hidden.unique_id], has_intermediate_output=True, **fields)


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
    binding, key = Binding(setting_of(values), describe(target)), uuid.uuid4().hex
    bound = bind(target, binding)
    _records[key] = getattr(node.hidden, "unique_id", None), binding  # None when a script calls the node
    if len(_records) > MOST_RECORDS:
        del _records[next(iter(_records))]
    return io.NodeOutput(bound, ui={"text": [_summary(binding)], "amd_kernels": [key]})


def _served(binding: Binding) -> dict[tuple[str, str], str]:
    served = binding.scope.served.copy()
    if binding.setting.enabled:
        served |= {(name, "left out"): reason for name, reason in left_out().items()}
    return served


def last_runs() -> dict[str, dict[str, Any]]:
    """Plain JSON values, by key. Safe to call from another thread during a run."""
    return {
        key: {
            "node": node_id,
            "summary": _summary(binding),
            "enabled": binding.setting.enabled,
            "served": [
                {"op": op, "implementation": implementation, "reason": reason}
                for (op, implementation), reason in _served(binding).items()
            ],
        }
        for key, (node_id, binding) in _records.copy().items()
    }
