"""The official templates, and what can be read from a saved workflow or a prompt."""

import json
from importlib import resources
from itertools import combinations, count

import pytest
from host.server import PACK, Graph

FOLDER = "ComfyUI-AMD-Kernels"
LINKS = ("MODEL", "CLIP", "VAE", "UPSCALE_MODEL")

_seeds = count(1)  # so that no test finds another's result in the cache


def templates():
    package = pytest.importorskip("comfyui_workflow_templates_json", reason="the official templates are not installed")
    return {path.name.removesuffix(".json"): path for path in (resources.files(package) / "templates").iterdir()}


def template(name):
    return json.loads(templates()[name].read_text("utf-8"))


def graphs_of(workflow):
    return [workflow, *workflow.get("definitions", {}).get("subgraphs", ())]


def ours_in(prompt):
    return {key: node for key, node in prompt.items() if node.get("class_type", "").startswith("AMDKernels")}


def switches(prompt):
    """Each of our nodes' `enabled`, through a Boolean node if one is wired to it."""
    values = (node["inputs"]["enabled"] for node in ours_in(prompt).values())
    return [prompt[value[0]]["inputs"]["value"] if isinstance(value, list) else value for value in values]


def assert_inserted(before, after, nodes=3):
    """The prompts differ only in that whatever read a loader now reads our node, which reads the loader."""
    through = {}
    for key, node in ours_in(after).items():
        (source,) = (link for name, link in node["inputs"].items() if name.upper() in LINKS)
        through[tuple(source)] = [key, 0]
    assert nodes in (None, len(through)) and all("Loader" in before[key]["class_type"] for key, _ in through)
    for key, node in before.items():
        rewired = {name: through.get(tuple(v), v) if is_link(v) else v for name, v in node["inputs"].items()}
        assert after[key]["inputs"] == rewired
    assert switches(after) == [True] * len(through)


def is_link(value):
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def overlaps(workflow):
    """The pairs of nodes that cover each other."""
    found = set()
    for graph in graphs_of(workflow):
        boxes = {n["id"]: (n["pos"][0], n["pos"][1] - 30, n["size"][0], n["size"][1] + 30) for n in graph["nodes"]}
        for (one, a), (other, b) in combinations(sorted(boxes.items()), 2):
            if all(a[axis] < b[axis] + b[axis + 2] and b[axis] < a[axis] + a[axis + 2] for axis in (0, 1)):
                found.add((one, other))
    return found


def broken_wires(workflow):
    """The inputs that name a link which the saved file lacks, or which leads elsewhere."""
    found = set()
    for graph in graphs_of(workflow):
        links = [(each["id"], each["target_id"]) if isinstance(each, dict) else each[:4:3] for each in graph["links"]]
        targets = {link: str(target) for link, target in links}
        for node in graph["nodes"]:
            wired = (input for input in node.get("inputs", ()) if input.get("link") is not None)
            found |= {(node["type"], input["name"]) for input in wired if targets.get(input["link"]) != str(node["id"])}
    return found


def sampling(name="krea2_turbo_fp8_scaled", **setting):
    """The quickest workflow that launches our kernels. With a `setting`, it has our node."""
    graph = Graph()
    model = graph.add("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")
    if setting:
        model = graph.add("AMDKernelsModel", model=model, **{"enabled": True, "kernel": "auto"} | setting)
    graph.add("PreviewAny", source=graph.sample(model, seed=next(_seeds)))
    return graph


def open_example(editor):
    """Krea2 fp8, with our kernels in the sampler alone: the interpreter takes seconds for the rest."""
    editor.open(json.loads((PACK / "example_workflows/Krea2 fp8.json").read_text("utf-8")))
    editor.shrink()
    editor.set_widgets({"seed": next(_seeds)})
    editor.set_kernel("eager", "AMDKernelsCLIP", "AMDKernelsVAE")
