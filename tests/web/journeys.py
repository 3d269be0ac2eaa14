"""From a template or an example to a picture, with the toggle on and off."""

import re

import pytest

from .editor import SIDE, expect
from .workflows import FOLDER, assert_inserted, ours_in, overlaps, template

TEMPLATES = {
    "image_krea2_turbo_t2i": "Krea2 (float8_e4m3fn)",
    "image_krea2_turbo_t2i_int8": "Krea2 (int8_tensorwise)",
    "image_krea2_turbo_int8_image_style_reference": "Krea2 (int8_tensorwise)",
    "flux_dev_full_text_to_image": "Flux (not quantized)",
}
EXAMPLES = {
    "Krea2 fp8": "Krea2 (float8_e4m3fn)",
    "Krea2 int8": "Krea2 (int8_tensorwise)",
    "Flux": "Flux (not quantized)",
}


def assert_runs(editor, model, enabled=True):
    """Runs, and checks the image, the launches, and what the model's node and the panel say."""
    from PIL import Image

    images = (image for output in editor.run().values() for image in output.get("images", ()))
    (saved,) = (image for image in images if image["type"] == "output")
    with Image.open(editor.server.folder / "output" / saved["subfolder"] / saved["filename"]) as image:
        assert image.size == (SIDE, SIDE) and len(image.getcolors(SIDE**2)) > SIDE
    launches = editor.take_launches()
    assert enabled or not launches
    heading = f"{model}: {'auto' if enabled else 'off, stock ComfyUI'}"
    expect(editor.last_run).to_contain_text(heading)
    expect(editor.last_run).not_to_contain_text(re.compile("Running now|error"))
    expect(editor.last_run.locator(".amdk-card", has_text=": auto")).to_have_count(1 if enabled else 0)
    editor.show_model_node()
    for place in (editor.node_status(heading), editor.last_run.locator(".amdk-card", has_text=heading)):
        expect(place).to_be_visible()
        # On a GPU, `auto` may find that the host's kernels are the faster ones.
        expect(place).to_contain_text(re.compile("rope.*_block|_block.*rope") if enabled else heading)
        assert enabled or not place.locator("dt").count()
    editor.show_root()


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_official_template(editor, name):
    editor.open(template(name))
    editor.shrink()
    before, laid_out = editor.prompt(), editor.saved()
    editor.click_action()
    assert_inserted(before, editor.prompt())
    assert overlaps(editor.saved()) == overlaps(laid_out)
    editor.set_kernel("eager", "AMDKernelsCLIP", "AMDKernelsVAE")  # the interpreter takes seconds for these
    decodes = name == "image_krea2_turbo_t2i"
    editor.set_kernel("triton" if decodes else "eager", "AMDKernelsVAE")
    assert_runs(editor, TEMPLATES[name])
    vae = editor.last_run.locator(".amdk-card", has_text="Decoding")
    expect(vae).to_contain_text("Decoding: our kernels" if decodes else "set to eager")
    editor.click_toggle()
    assert_runs(editor, TEMPLATES[name], enabled=False)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(editor, name):
    editor.open_from_templates(FOLDER, name)
    before = editor.saved()
    editor.click_action()
    assert editor.saved()["nodes"] == before["nodes"] and not overlaps(before)
    editor.shrink()
    editor.set_kernel("eager", "AMDKernelsCLIP", "AMDKernelsVAE")
    assert_runs(editor, EXAMPLES[name])
    if name == "Flux":
        editor.click_toggle()
        assert_runs(editor, EXAMPLES[name], enabled=False)
        editor.click_toggle()
        assert_runs(editor, EXAMPLES[name])  # ComfyUI has the first run cached, so this time no node runs


def test_the_examples_have_thumbnails_and_say_what_they_are(editor):
    editor.command("Comfy.BrowseTemplates")
    dialog = editor.page.get_by_role("dialog")
    dialog.get_by_text(FOLDER).first.click()
    for name in EXAMPLES:
        expect(dialog.get_by_test_id(f"template-workflow-{name}").locator("img")).to_have_js_property(
            "naturalWidth", 400
        )
    dialog.get_by_test_id("template-workflow-Flux").click()
    dialog.wait_for(state="hidden")
    editor.wait("app.rootGraph.findNodesByType('MarkdownNote')[0]?.widgets[0].value.includes('Compare with stock')")


def test_a_workflow_from_before_the_last_inputs_gets_their_defaults(editor):
    editor.open(template("flux_schnell"))
    editor.click_action()
    whole, saved = ours_in(editor.prompt()), editor.saved()
    for node in saved["nodes"]:
        if node["type"].startswith("AMDKernels"):
            node["widgets_values"], node["inputs"] = node["widgets_values"][:3], node["inputs"][:2]
            node.pop("widgets_values_named", None)
    editor.reopen(saved)
    assert ours_in(editor.prompt()) == whole
