"""What can be read from a prompt in ComfyUI's API format. Only a server has the node classes that this needs."""

import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

Graph = Mapping[str, Any]

OUR_NODES = "AMDKernels"  # begins the name of each
TOGGLE = "amd_kernels"  # a property of the toggle's Boolean node, or its input in a subgraph
MEDIA = frozenset({"IMAGE", "MASK", "LATENT", "CONDITIONING", "AUDIO", "VIDEO"})

_MODELS = frozenset({"MODEL", "CLIP", "VAE"})
_VALUES = frozenset({"STRING", "INT", "FLOAT", "BOOLEAN", "COMBO", "*"})


def class_of(node: Graph) -> Any:
    return sys.modules["nodes"].NODE_CLASS_MAPPINGS[node["class_type"]]


def outputs_of(node: Graph) -> list[str]:
    return list(map(str, class_of(node).RETURN_TYPES))


def links_of(node: Graph) -> dict[str, list[Any]]:
    """By input: the id of the node that feeds it, and which output."""
    links = ((name, value) for name, value in node["inputs"].items() if isinstance(value, list) and len(value) == 2)
    return {name: link for name, link in links if isinstance(link[0], str)}


def our_nodes(prompt: Graph) -> dict[str, Any]:
    return {key: node for key, node in prompt.items() if node["class_type"].startswith(OUR_NODES)}


def is_toggled_off(prompt: Graph, workflow: Graph) -> bool:
    """Whether the workflow has the toggle, and every node of ours in the prompt is off."""

    def is_off(value: Any) -> bool:
        if isinstance(value, list):
            source = prompt[value[0]]
            return source["class_type"] == "PrimitiveBoolean" and is_off(source["inputs"]["value"])
        return value is False

    switches = [node["inputs"].get("enabled") for node in our_nodes(prompt).values()]
    return bool(switches) and all(map(is_off, switches)) and _has_toggle(prompt, workflow)


def _has_toggle(prompt: Graph, workflow: Graph) -> bool:
    if not workflow:  # an export for the API keeps only the title
        return any(node.get("_meta", {}).get("title") == "AMD kernels" for node in prompt.values())
    subgraphs = (workflow.get("definitions") or {}).get("subgraphs", ())
    nodes = (node for graph in (workflow, *subgraphs) for node in graph.get("nodes", ()))
    inputs = (input for subgraph in subgraphs for input in subgraph.get("inputs", ()))
    return any(TOGGLE in (node.get("properties") or ()) for node in nodes) or any(i["name"] == TOGGLE for i in inputs)


def computing_nodes(prompt: Graph) -> set[str]:
    """Those that run a model of any kind, where others load one or pass one on."""
    loaders = (node for node in prompt.values() if "load" in node["class_type"].lower())
    models = _MODELS.union(*map(outputs_of, loaders)) - MEDIA - _VALUES

    def computes(node: Graph) -> bool:
        takes, gives = models.intersection(_linked_types(node)), set(outputs_of(node))
        return bool(takes and (takes - gives or gives & MEDIA))

    return {key for key, node in prompt.items() if links_of(node) and computes(node)}


def _linked_types(node: Graph) -> Iterator[str]:
    declared = class_of(node).INPUT_TYPES()
    inputs = {**declared.get("required", {}), **declared.get("optional", {})}
    return (str(inputs[name][0]) for name in links_of(node) if name in inputs)


def cached_apart(prompt: Graph, keys: Collection[str], label: str) -> dict[str, Any]:
    """A copy in which these nodes, and all after them, share cached results only with prompts of the same label.

    ComfyUI's cache tells nodes apart by all their inputs, but hands a node only those that it declares.
    """

    def labelled(node: Graph) -> Graph:
        takes_any = getattr(class_of(node), "ACCEPT_ALL_INPUTS", False)
        return node if takes_any else {**node, "inputs": {**node["inputs"], "amd_kernels_cache": label}}

    return {key: labelled(node) if key in keys else node for key, node in prompt.items()}


def fingerprints(prompt: Graph) -> dict[str, int]:
    """Equal for the nodes of two prompts that compute the same from the same."""
    found: dict[str, int] = {}

    def of(key: str) -> int:
        if key in prompt and key not in found:
            found[key] = 0  # ends a cycle, which a branch that does not run may have
            links = {name: (of(source), slot) for name, (source, slot) in links_of(prompt[key]).items()}
            found[key] = hash(repr((prompt[key]["class_type"], sorted((prompt[key]["inputs"] | links).items()))))
        return found.get(key, 0)

    return {key: of(key) for key in prompt}
