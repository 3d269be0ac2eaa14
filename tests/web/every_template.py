"""The action on every official template that has a loader."""

import json
from pathlib import Path

from comfyui_amd_kernels.patches.prompt_graph import is_toggled_off

from .workflows import assert_inserted, broken_wires, graphs_of, is_link, ours_in, switches, template, templates

STEPS = (Path(__file__).parent / "every_template.js").read_text().rstrip(";\n")


def loaders(server):
    """The outputs of each installed loader that we have a node for."""
    known = server.request("/object_info")
    ours = {info["output"][0] for name, info in known.items() if name.startswith("AMDKernels")}
    found = {}
    for name, info in known.items():
        taken = {str(input[0]) for group in info["input"].values() for input in group.values()}
        if "Loader" in name and (slots := {at for at, kind in enumerate(info["output"]) if kind in ours - taken}):
            found[name] = slots
    return found


def has_loader(workflow, loaders):
    nodes = (node for graph in graphs_of(workflow) for node in graph.get("nodes", ()))
    return any(node["outputs"][slot].get("links") for node in nodes for slot in loaders.get(node["type"], ()))


def arrangement(workflow, loaders):
    """What the action tells apart: where the loaders are, whether any is switched off, and what they feed."""
    subgraphs = {graph["id"]: graph for graph in graphs_of(workflow)[1:]}

    def of(graph):
        own = {node.get("mode", 0) for node in graph["nodes"] if node["type"] in loaders}
        outer = [node for node in graph["nodes"] if node["type"] in subgraphs and of(subgraphs[node["type"]])]
        inner = frozenset(of(subgraphs[node["type"]]) for node in outer)
        is_shared = len({node["type"] for node in outer}) < len(outer)
        return (own or outer) and (bool(own), any(own), inner, min(len(outer), 2), is_shared)

    return of(workflow)


def test_the_action_on_the_official_templates(editor, pytestconfig):
    known, chosen = loaders(editor.server), {}
    files = sorted(templates().items(), key=lambda item: -item[1].stat().st_size)  # the smallest stands for its kind
    for name, path in files:
        if path.suffix == ".json" and isinstance(workflow := template(name), dict) and has_loader(workflow, known):
            chosen[name if pytestconfig.getoption("--every-template") else arrangement(workflow, known)] = path
    assert len(chosen) > 5
    chosen["image_moss_image_edit"] = templates()["image_moss_image_edit"]  # its `last_link_id` is too low
    editor.command("Comfy.NewBlankWorkflow")
    for done, path in enumerate(chosen.values(), 1):
        print(path.name)  # a failure shows the last
        check(json.loads(editor.page.evaluate(STEPS, path.read_text("utf-8"))), known)
        if done % 50 == 0:  # the page slows down
            editor.load_page()
    editor.page.evaluate("app.clean()")
    # A switch node's deferred work trips over the next template, which comes sooner than a user could open it.
    editor.errors[:] = [error for error in editor.errors if "/extensions/" in error]


def check(result, loaders):
    before, on, off, reopened, everything = (result[key] for key in ("before", "on", "off", "reopened", "all_enabled"))
    assert result["toggles"] == 1
    assert_inserted(before["output"], on["output"], nodes=None)
    assert broken_wires(off["workflow"]) <= broken_wires(before["workflow"])
    assert reopened["output"] == off["output"]

    prompt = {key: {"class_type": "not installed"} | node for key, node in everything["output"].items()}
    assert not any(switches(prompt)) and is_toggled_off(prompt, everything["workflow"])
    for key in prompt.keys() - ours_in(prompt).keys():
        for source, slot in filter(is_link, prompt[key]["inputs"].values()):
            assert slot not in loaders.get(prompt[source]["class_type"], ()), f"{key} goes round our node"
