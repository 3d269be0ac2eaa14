"""Compare with stock."""

import re

import pytest
from host.server import Graph

from comfyui_amd_kernels.testbed.server import ServerError

from .editor import SIDE, expect
from .workflows import open_example, sampling


def compare(editor):
    """Returns the result as the route gives it, and the prompts that ran."""
    earlier = editor.server.request("/history")
    editor.press("Compare with stock")
    editor.server.wait(lambda: len(editor.server.request("/history")) > len(earlier))
    editor.server.wait(lambda: editor.server.request("/amd_kernels/compare")["state"] != "running")
    result = editor.server.request("/amd_kernels/compare")
    assert result["state"] == "finished", result
    expect(editor.comparison.get_by_role("button", name="Copy result")).to_be_visible()
    passes = [entry for key, entry in editor.server.request("/history").items() if key not in earlier]
    return result, passes


def cached_classes(entry):
    cached = dict(entry["status"]["messages"])["execution_cached"]["nodes"]
    return {entry["prompt"][2][key]["class_type"] for key in cached}


def test_a_comparison_shows_stages_and_pictures_and_changes_nothing(editor):
    open_example(editor)
    editor.set_widgets({"text": "my secret", "control_after_generate": "randomize"})
    editor.click_toggle()  # its position makes no difference
    before, files = editor.saved(), set((editor.server.folder / "output").rglob("*"))
    result, passes = compare(editor)

    assert editor.saved() == before and set((editor.server.folder / "output").rglob("*")) == files
    assert editor.take_launches()
    samplers = [node for entry in passes for node in entry["prompt"][2].values() if node["class_type"] == "KSampler"]
    assert len(samplers) == 4 and len({node["inputs"]["seed"] for node in samplers}) == 1
    for entry in passes:
        assert not cached_classes(entry) & {"KSampler", "CLIPTextEncode", "VAEDecode"}
    assert all("UNETLoader" in cached_classes(entry) for entry in passes[1:])
    for side in (result["off"], result["on"]):
        assert set(side["stages"]) == {"Text encoding", "Sampling", "Decoding"}
        assert 0 < sum(side["stages"].values()) <= side["seconds"]
    for stage in ("Text encoding", "Sampling", "Decoding", "Whole run"):
        for side in ("Stock", "AMD kernels"):
            expect(editor.comparison.get_by_role("img", name=f"{stage}, {side}")).to_be_visible()
    for side in ("Stock", "AMD kernels"):
        expect(editor.comparison.get_by_alt_text(f"The picture from {side}")).to_have_js_property("naturalWidth", SIDE)

    editor.press("Copy result")
    expect(editor.comparison.get_by_role("status")).to_contain_text("Copied")
    text = editor.page.evaluate("navigator.clipboard.readText()")
    assert re.search(r"^\| Sampling \| [\d.]+ s \| [\d.]+ s \| [\d.]+× \|$", text, re.MULTILINE)  # noqa: RUF001
    assert "- GPU: " in text and "- torch: " in text and not re.search(r"secret|krea2|safetensors|[/\\]", text, re.I)
    found = re.search(r"differ by ([\d.]+) of 255", text)
    assert float(found[1] if found else 0) == pytest.approx(difference(editor.server, result), rel=0.06)


def difference(server, result):
    import numpy
    from PIL import Image

    off, on = (
        numpy.asarray(Image.open(server.folder / "temp" / result[side]["picture"]["filename"]), float)
        for side in ("off", "on")
    )
    return abs(off - on).mean()


def test_without_our_nodes_off_is_stock_bit_for_bit(editor):
    """With a LoRA, which each side merges for itself."""
    graph = sampling()
    lora = {"lora_name": "krea2_darkbrush.safetensors", "strength_model": 1.0}
    graph.nodes["3"]["inputs"]["model"] = graph.add("LoraLoaderModelOnly", model=["0", 0], **lora)
    editor.open_prompt(graph)
    ours = [output["text"] for output in editor.run().values()]
    expect(editor.last_run).to_contain_text("Sampling: our kernels")
    _, passes = compare(editor)
    expect(editor.comparison).to_contain_text("no picture to compare")
    expect(editor.last_run).to_contain_text("Sampling: our kernels")
    runs = [editor.server.request("/amd_kernels/last_run", {"prompts": [entry["prompt"][1]]}) for entry in passes]
    assert [bool(run["stages"][0]["served"]) for run in runs] == [False, False, True, True]

    editor.click_action()
    editor.click_toggle()
    stock = [output["text"] for output in editor.run().values() if "amd_kernels" not in output]
    assert stock != ours
    assert [[output["text"] for output in entry["outputs"].values()] for entry in passes] == [stock, stock, ours, ours]


def test_a_comparison_can_be_cancelled_and_says_when_a_run_fails(editor):
    editor.open_prompt(sampling())
    with editor.holding_the_sampler() as until_held:
        editor.press("Compare with stock")
        until_held()
        expect(editor.comparison).to_contain_text("Warming up stock, 1 of 4")
        with pytest.raises(ServerError, match="under way already"):
            editor.server.request("/amd_kernels/compare", {"prompt": editor.prompt()})
        editor.press("Cancel")
        expect(editor.comparison).to_contain_text("was cancelled")
    assert editor.server.request("/queue") == {"queue_running": [], "queue_pending": []}

    (fail := editor.server.folder / "fail").write_text("<b id=made>no luck")
    editor.press("Compare with stock")
    expect(editor.comparison).to_contain_text("The run of stock ComfyUI failed: <b id=made>no luck")
    fail.unlink()
    editor.server.wait(lambda: not any(editor.server.request("/queue").values()))
    assert not editor.take_launches()


def test_a_picture_that_passes_through_save_image_is_not_saved(editor):
    graph = sampling(kernel="eager")
    vae = graph.add("VAELoader", vae_name="qwen_image_vae.safetensors")
    image = graph.add("VAEDecode", samples=["4", 0], vae=vae)
    saver = graph.add("SaveImage", images=image, filename_prefix="never")
    graph.add("PreviewImage", images=graph.add("ImageInvert", image=saver))
    if not editor.server.request("/object_info/SaveImage")["SaveImage"]["output"]:
        pytest.skip("this ComfyUI's Save Image hands nothing on")
    (first, *_) = editor.server.request("/amd_kernels/compare", {"prompt": graph.nodes})["passes"]
    assert editor.server.outputs(editor.server.request("/prompt", first)["prompt_id"])["amd_kernels_picture"]["images"]
    assert not list((editor.server.folder / "output").glob("never*"))


def test_what_cannot_be_compared_is_refused(editor):
    no_model, no_output = Graph(), sampling()
    no_model.add("PreviewImage", images=no_model.add("EmptyImage", width=8, height=8, batch_size=1, color=0))
    no_output.nodes.popitem()
    damaged = ({"1": {"class_type": "Nonesuch", "inputs": {}}}, {"1": 5}, {"1": {"class_type": "PreviewAny"}})
    for body, message in (
        (b"{", "needs a `prompt`"),
        ([], "needs a `prompt`"),
        *(({"prompt": prompt}, "not installed or is damaged") for prompt in damaged),
        ({"prompt": no_model.nodes}, "runs no model"),
        ({"prompt": no_output.nodes}, "no connected output"),
    ):
        with pytest.raises(ServerError, match=f"400.*{message}"):
            editor.server.request("/amd_kernels/compare", body)
    with pytest.raises(ServerError, match=r"400.*list of their ids"):
        editor.server.request("/amd_kernels/last_run", {"prompts": [1]})

    editor.open_prompt(sampling("not_there"))
    editor.press("Compare with stock")
    expect(editor.comparison).to_contain_text("The comparison did not start")
    assert not any(editor.server.request("/queue").values())
