"""Compare with stock: one prompt four times, to warm up and to measure with the pack off, and then with it on.

The caller queues the passes at ComfyUI's own `/prompt`, which checks them as it checks any other.
"""

import uuid
from typing import Any

from ..display import BadInput
from ..patches import records
from ..patches.prompt_graph import (
    MEDIA,
    Graph,
    cached_apart,
    class_of,
    computing_nodes,
    links_of,
    our_nodes,
    outputs_of,
)
from ..patches.prompts import drop_passes
from ..patches.runs import KEY

SIDES = (False, False, True, True)  # whether the pack is on in each pass
PICTURE, _FRAME, _SINK = "amd_kernels_picture", "amd_kernels_frame", "amd_kernels_sink"
_LAST = 4095  # ImageFromBatch takes the last for any index past it. A video's first frame is often its input.

_passes: list[str] = []  # the ids of the latest comparison's prompts. The first is its own too.


def begin(queue: Any, prompt: Any) -> list[dict[str, Any]]:
    """The bodies to post to `/prompt`, in this order."""
    if status(queue)["state"] == "running":
        raise BadInput("A comparison is under way already.")
    _check(prompt)
    prompt = _without_saving(prompt)
    ends = _ends(prompt)
    fresh = computing_nodes(prompt) | {key for key, node in prompt.items() if MEDIA.intersection(outputs_of(node))}
    _passes[:] = (str(uuid.uuid4()) for _ in SIDES)
    return [
        {
            "prompt_id": prompt_id,
            "prompt": cached_apart(_switched(prompt, is_on), fresh, prompt_id) | ends,
            "partial_execution_targets": list(ends),
            "client_id": _passes[0],  # nobody's, so no page shows these runs on its nodes
            "extra_data": {KEY: {"id": _passes[0], "on": is_on}},
        }
        for prompt_id, is_on in zip(_passes, SIDES, strict=True)
    ]


def _check(prompt: Any) -> None:
    if not isinstance(prompt, dict):
        raise BadInput("The body needs a `prompt` in ComfyUI's API format.")
    for key, node in prompt.items():
        try:
            is_paid = getattr(class_of(node), "API_NODE", False)
            for source, slot in links_of(node).values():
                outputs_of(prompt[source])[slot]
        except (LookupError, TypeError, AttributeError):
            raise BadInput(f"Node {key}, or one that feeds it, is not installed or is damaged.") from None
        if is_paid:
            raise BadInput(f"{node['class_type']} is a paid node, and would be charged for four times. Bypass it.")
    if not computing_nodes(prompt):
        raise BadInput("This workflow runs no model.")


def _switched(prompt: Graph, is_on: bool) -> Graph:
    ours = {key: node | {"inputs": node["inputs"] | {"enabled": is_on}} for key, node in our_nodes(prompt).items()}
    return {**prompt, **ours}


def _without_saving(prompt: Graph) -> Graph:
    """Save Image hands its picture on. Whatever takes it from there now takes it from the source."""

    def source_of(link: list[Any], passed: frozenset[str] = frozenset()) -> list[Any]:
        node, kind = prompt[link[0]], outputs_of(prompt[link[0]])[link[1]]
        given = (each for each in links_of(node).values() if outputs_of(prompt[each[0]])[each[1]] == kind)
        earlier = _saves(node) and link[0] not in passed and next(given, None)
        return source_of(earlier, passed | {link[0]}) if earlier else link

    def rewired(node: Graph) -> Graph:
        return {**node, "inputs": node["inputs"] | {name: source_of(link) for name, link in links_of(node).items()}}

    return {key: rewired(node) for key, node in prompt.items()}


def _is_output(node: Graph) -> bool:
    return bool(getattr(class_of(node), "OUTPUT_NODE", False))


def _saves(node: Graph) -> bool:
    return _is_output(node) and "save" in node["class_type"].lower()


def _ends(prompt: Graph) -> dict[str, Any]:
    """Nodes that need all that the workflow's output nodes need, and that save nothing but one temporary picture."""
    # The picture is the one that is saved, if any is.
    outputs = sorted(filter(_is_output, prompt.values()), key=lambda node: not _saves(node))
    wanted = [link for node in outputs for link in links_of(node).values() if not _saves(prompt[link[0]])]
    if not wanted:
        raise BadInput("This workflow has no connected output node.")
    ends = {f"{_SINK}_{at}": {"class_type": "PreviewAny", "inputs": {"source": link}} for at, link in enumerate(wanted)}
    if image := _nearest_image(prompt, wanted):
        ends[_FRAME] = {"class_type": "ImageFromBatch", "inputs": {"image": image, "batch_index": _LAST, "length": 1}}
        ends[PICTURE] = {"class_type": "PreviewImage", "inputs": {"images": [_FRAME, 0]}}
    return ends


def _nearest_image(prompt: Graph, links: list[list[Any]]) -> list[Any] | None:
    """Among the links, or behind a video or a switch. One that no model has had a hand in would show nothing."""
    computing, seen = computing_nodes(prompt), set()

    def is_computed(key: str, passed: set[str]) -> bool:
        passed.add(key)
        sources = (source for source, _ in links_of(prompt[key]).values())
        return key in computing or any(source not in passed and is_computed(source, passed) for source in sources)

    for source, slot in (pending := list(links)):
        kind = outputs_of(prompt[source])[slot]
        if kind == "IMAGE" and is_computed(source, set()):
            return [source, slot]
        if source not in seen and source not in computing:
            seen.add(source)
            pending += links_of(prompt[source]).values()
    return None


def cancel(queue: Any) -> None:
    if _passes:
        drop_passes(queue, _passes[0])
    for prompt_id in _passes:
        queue.interrupt_if_running(prompt_id)


def status(queue: Any) -> dict[str, Any]:
    """Of the latest comparison, as JSON."""
    if not _passes:
        return {"state": "none"}
    # The queue is read first: a pass that leaves it meanwhile has its record by then.
    queued = {item[1] for items in queue.get_current_queue_volatile() for item in items}.intersection(_passes)
    begun = [record for record in map(records.find, _passes) if record]
    for record, is_on in zip(begun, SIDES, strict=False):
        if record.state == "failed":
            error = record.messages.get("execution_error", {})
            return {"state": "failed", "on": is_on, "error": str(error.get("exception_message", "")).strip()}
    if queued:
        return {"state": "running", "begun": len(begun), "passes": len(SIDES)}
    if [record.state for record in begun] != ["finished"] * len(SIDES):
        return {"state": "cancelled"}
    return {"state": "finished", "off": _side(queue, begun[1]), "on": _side(queue, begun[3])}


def _side(queue: Any, record: records.Record) -> dict[str, Any]:
    outputs = queue.get_history(record.id).get(record.id, {}).get("outputs", {})
    return {
        "stages": record.seconds,
        "seconds": (record.ended or record.began) - record.began,
        "peak_memory": record.peak_memory,
        "picture": next(iter(outputs.get(PICTURE, {}).get("images", ())), None),
        "waited_for_tests": record.has_waited,
    }
