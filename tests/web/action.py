"""Add AMD kernels, and finding the nodes by hand."""

import json
import re

import pytest
from host.server import Graph

from .editor import expect
from .workflows import assert_inserted, broken_wires, ours_in, switches, template


@pytest.mark.parametrize("name", ["image_krea2_turbo_t2i", "flux_schnell"])
def test_undo_a_second_click_reloading_and_bypassing(editor, name):
    editor.open(template(name))
    before, untouched = editor.prompt(), editor.saved()
    editor.click_action()
    once = editor.saved()
    assert_inserted(before, editor.prompt())
    editor.click_action()
    assert editor.saved() == once
    editor.page.keyboard.press("Control+z")
    editor.wait("!JSON.stringify(app.rootGraph.serialize()).includes('AMDKernels')")
    assert editor.prompt() == before and not re.search("AMD kernels|amd_kernels", json.dumps(editor.saved()))
    assert [node["pos"] for node in editor.saved()["nodes"]] == [node["pos"] for node in untouched["nodes"]]

    editor.click_action()
    editor.click_toggle()
    off = editor.prompt()
    editor.reopen()
    assert editor.prompt() == off and switches(off) == [False] * 3
    editor.click_toggle()
    assert_inserted(before, editor.prompt())
    editor.each_node("node => { if (node.type.startsWith('AMDKernels')) node.mode = 4; }")
    assert before.items() <= editor.prompt().items() and not ours_in(editor.prompt())


def test_loaders_two_subgraphs_deep_that_feed_their_outputs(editor):
    editor.open(template("flux_schnell"))
    editor.page.evaluate("""() => {
        const graph = app.rootGraph, wrap = node => graph.convertToSubgraph(new Set([node])).node;
        wrap(wrap(graph.findNodesByType("CheckpointLoaderSimple")[0]));
    }""")
    editor.reopen()
    before = editor.prompt()
    editor.click_action()
    assert_inserted(before, editor.prompt())
    editor.click_toggle()
    editor.reopen()
    editor.click_action()
    assert switches(editor.prompt()) == [False] * 3


def test_the_users_own_nodes_and_reroutes_stay(editor):
    editor.open(template("flux_schnell"))
    editor.page.evaluate("""() => {
        const graph = app.rootGraph, find = type => graph.findNodesByType(type)[0];
        const loader = find("CheckpointLoaderSimple");
        const [lora, own, astray] = ["LoraLoaderModelOnly", "AMDKernelsModel", "AMDKernelsCLIP"].map(type => {
            const node = LiteGraph.createNode(type);
            graph.add(node);
            return node;
        });
        loader.connect(0, lora, 0), lora.connect(0, own, 0), own.connect(0, find("KSampler"), 0);
        loader.connect(1, astray, 0);
        graph.createReroute([0, 0], find("VAEDecode").getInputLink(1));
    }""")
    editor.click_action()
    types = sorted(node["class_type"] for node in ours_in(editor.prompt()).values())
    assert types == ["AMDKernelsCLIP", "AMDKernelsCLIP", "AMDKernelsModel", "AMDKernelsVAE"]
    link = "node => node.type === 'VAEDecode' && [node.getInputNode(1).type, node.getInputLink(1).parentId != null]"
    assert editor.each_node(link) == [["AMDKernelsVAE", True]]


def test_with_no_loader_it_says_so(editor):
    editor.command("Comfy.NewBlankWorkflow")
    editor.press("Add to workflow")
    expect(editor.page.get_by_text("no connected model, CLIP or VAE loader").last).to_be_visible()
    assert not editor.saved()["nodes"] and not editor.saved()["groups"]
    expect(editor.last_run).to_contain_text("Run the workflow")


def test_a_wire_to_a_node_that_is_not_installed_is_saved(editor):
    editor.open(template("flux_schnell"))
    before = editor.prompt()
    editor.reopen(json.loads(json.dumps(editor.saved()).replace('"VAEDecode"', '"NotInstalled"')))
    editor.click_action()
    assert not broken_wires(editor.saved())
    editor.reopen(json.loads(json.dumps(editor.saved()).replace('"NotInstalled"', '"VAEDecode"')))
    assert_inserted(before, editor.prompt())


@pytest.mark.parametrize("mode", [2, 4], ids=["muted", "bypassed"])
def test_a_loader_for_an_optional_input_can_be_switched_off(editor, mode):
    graph = Graph()
    graph.add("MaybeVAE", vae=graph.add("VAELoader", vae_name="qwen_image_vae.safetensors"))
    editor.open_prompt(graph)
    editor.click_action()
    assert switches(editor.prompt()) == [True]
    editor.each_node("(node, mode) => { if (node.type === 'VAELoader') node.mode = mode; }", mode)
    assert [output["text"] for output in editor.run().values()] == [["False"]]


def test_an_upscale_model_gets_its_node_if_the_server_has_one(editor):
    editor.open(template("utility-gan_upscaler"))
    editor.click_action()
    has_node = bool(editor.server.request("/object_info/AMDKernelsUpscaleModel"))
    assert [node["class_type"] for node in ours_in(editor.prompt()).values()] == ["AMDKernelsUpscaleModel"] * has_node


@pytest.mark.parametrize("name", ["video_wan2_2_5B_ti2v", "image_krea2_turbo_t2i"])
def test_the_toggle_comes_into_view(editor, name):
    editor.open(template(name))
    editor.click_action()
    editor.wait_for_the_toggle_in_view()
    widths = "[...document.querySelectorAll('.amdk-status')].map(status => status.offsetWidth)"
    assert set(editor.page.evaluate(widths)) <= {0, 300}  # hidden, or in its node: not strewn over the canvas


def test_deleting_our_nodes_leaves_no_group_and_no_card(editor):
    editor.open(template("flux_schnell"))
    groups = editor.saved()["groups"]
    editor.click_action()
    assert len(editor.saved()["groups"]) == len(groups) + 1
    editor.delete("node => node.type.startsWith('AMDKernels') || node.title === 'AMD kernels'")
    assert editor.saved()["groups"] == groups
    expect(editor.page.locator(".amdk-status")).to_have_count(0)


def test_node_search_finds_us(editor):
    editor.command("Comfy.NewBlankWorkflow")
    editor.command("Workspace.SearchBox.Toggle")
    for word in ("triton", "rocm"):
        editor.page.get_by_role("dialog").get_by_role("combobox").fill("zzzz")
        expect(editor.page.get_by_role("dialog").get_by_text("AMD Kernels (Model)")).to_have_count(0)
        editor.page.get_by_role("dialog").get_by_role("combobox").fill(word)
        expect(editor.page.get_by_role("dialog").get_by_text("AMD Kernels (Model)").first).to_be_visible()
    editor.page.keyboard.press("Escape")


@pytest.mark.parametrize("name", ["AMDKernelsModel", "AMDKernelsCLIP", "AMDKernelsVAE"])
def test_a_nodes_help_page_opens(editor, name):
    editor.command("Comfy.NewBlankWorkflow")
    editor.page.evaluate("name => { app.rootGraph.add(LiteGraph.createNode(name)); app.canvas.selectItems(); }", name)
    editor.page.get_by_role("button", name="Toggle properties panel").click()
    editor.page.get_by_role("tab", name="Info").click()
    expect(editor.page.get_by_text("Other branches of the graph keep their own")).to_be_visible()
    editor.page.get_by_role("button", name="Toggle properties panel").click()
