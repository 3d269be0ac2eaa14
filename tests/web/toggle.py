"""One toggle, whose off is stock ComfyUI for the whole workflow."""

import pytest

from .editor import expect
from .workflows import sampling, switches, template

ENABLED = "node => node.type.startsWith('AMDKernels') && [node.widgets[0].value]"


def test_it_covers_a_group_that_is_enabled_later(editor):
    editor.open(template("video_wan2_2_14B_flf2v"))
    editor.click_action()
    active = len(switches(editor.prompt()))
    editor.each_node("node => { if (!node.type.startsWith('AMDKernels')) node.mode = 0; }")
    editor.click_toggle()
    assert switches(editor.prompt()) == [False] * 2 * active and active == 4


def test_it_covers_several_subgraphs(editor):
    editor.open(template("image_qwen_image_instantx_controlnet"))
    editor.click_action()
    editor.click_toggle()
    assert switches(editor.prompt()) == [False] * 5


@pytest.mark.parametrize("name", ["flux_schnell", "image_krea2_turbo_t2i"])
def test_it_comes_back_after_deleting_it_or_unpacking_its_subgraph(editor, name):
    editor.open(template(name))
    editor.click_action()
    editor.click_toggle()
    if name == "flux_schnell":
        editor.delete("node => node.title === 'AMD kernels'")
    else:
        editor.page.evaluate("app.canvas.selectItems(app.rootGraph.nodes.filter(node => node.subgraph))")
        editor.command("Comfy.Graph.UnpackSubgraph")
        assert not editor.each_node("node => !!node.subgraph")
    editor.click_action()
    assert switches(editor.prompt()) == [False] * 3
    editor.click_toggle()
    assert switches(editor.prompt()) == [True] * 3


@pytest.mark.parametrize("name", ["flux_schnell", "image_krea2_turbo_t2i"])
def test_a_greyed_enabled_reads_as_the_toggle(editor, name):
    editor.open(template(name))
    editor.click_action()
    for value in (False, True):
        editor.click_toggle(check=False)  # which would copy the value itself
        assert editor.each_node(ENABLED) == [[value]] * 3


def test_off_holds_for_a_model_that_has_no_node(editor):
    graph = sampling()
    graph.add("MaybeVAE", vae=graph.add("VAELoader", vae_name="qwen_image_vae.safetensors"))
    editor.open_prompt(graph)
    editor.click_action()
    editor.each_node("node => { if (node.type === 'AMDKernelsModel') node.mode = 4; }")
    editor.run()
    assert editor.take_launches()
    editor.click_toggle()
    editor.run()
    sampler = editor.last_run.locator(".amdk-card", has_text="Sampling")
    expect(sampler).to_contain_text("off, stock ComfyUI")
    expect(sampler).not_to_contain_text("from the cache")  # though its inputs are the same
    assert not editor.take_launches()


def test_rope_on_eager_leaves_no_rope_of_ours(editor):
    editor.open_prompt(sampling(kernel="triton", rope="eager"))
    editor.run()
    launches = editor.take_launches()
    assert "gemm_kernel" in launches and "rope_kernel" not in launches
    expect(editor.last_run).to_contain_text("rope is set to eager")
