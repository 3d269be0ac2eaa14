"""The whole journey in Chromium, against a real server with tiny models."""

import json
import re
from importlib import resources
from itertools import combinations
from pathlib import Path

import pytest
from host.server import PACK, Server
from selftest.altered import alter, launches

from .editor import NO_CHROMIUM, Editor, find_chromium, open_browser

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect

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
OURS = {"AMDKernelsModel": "model", "AMDKernelsCLIP": "clip", "AMDKernelsVAE": "vae"}
SIDE = 16
FOLDER = "ComfyUI-AMD-Kernels"


def template(name):
    package = pytest.importorskip("comfyui_workflow_templates_json", reason="the official templates are not installed")
    return json.loads((resources.files(package) / "templates" / f"{name}.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def browser(comfyui):
    if not find_chromium():
        pytest.skip(NO_CHROMIUM)
    with open_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def session(browser, tmp_path_factory):
    from . import checkpoints

    folder = tmp_path_factory.mktemp("browser")
    (folder / "custom_nodes").mkdir()
    (folder / "custom_nodes/shrinking_nodes").symlink_to(Path(__file__).parent / "shrinking_nodes", True)
    with Server(folder, packs=(FOLDER, "second-copy")) as server:
        checkpoints.add_krea2(server)
        checkpoints.add_flux(server)
        editor = Editor(browser, server)
        yield editor
        editor.page.close()


@pytest.fixture
def editor(session):
    session.errors.clear()
    yield session
    assert not session.errors


def ours_in(prompt):
    return {key: node for key, node in prompt.items() if node["class_type"] in OURS}


def switches(prompt):
    """Each of our nodes' `enabled`, through a Boolean node if one is wired to it."""
    values = (node["inputs"]["enabled"] for node in ours_in(prompt).values())
    return [prompt[value[0]]["inputs"]["value"] if isinstance(value, list) else value for value in values]


def assert_inserted(before, after):
    """The prompts differ only in that whatever read a loader now reads our node, which reads the loader."""
    through = {tuple(node["inputs"][OURS[node["class_type"]]]): [key, 0] for key, node in ours_in(after).items()}
    assert len(through) == 3 and all("Loader" in before[key]["class_type"] for key, _ in through)
    for key, node in before.items():
        rewired = {name: through.get(tuple(v), v) if isinstance(v, list) else v for name, v in node["inputs"].items()}
        assert after[key]["inputs"] == rewired
    assert switches(after) == [True] * 3


def overlaps(workflow):
    """The pairs of nodes that cover each other."""
    found = set()
    for graph in (workflow, *workflow.get("definitions", {}).get("subgraphs", ())):
        boxes = {n["id"]: (n["pos"][0], n["pos"][1] - 30, n["size"][0], n["size"][1] + 30) for n in graph["nodes"]}
        for (one, a), (other, b) in combinations(sorted(boxes.items()), 2):
            if all(a[axis] < b[axis] + b[axis + 2] and b[axis] < a[axis] + a[axis + 2] for axis in (0, 1)):
                found.add((one, other))
    return found


def shrink(editor):
    editor.each_node("node => node.type === 'ResolutionSelector' && node.graph.remove(node)")
    editor.each_node("node => node.widgets?.forEach(w => w.type === 'customtext' && (w.value = 'a'))")
    sizes = dict.fromkeys(("width", "height", "width_1", "height_1"), SIDE)
    editor.set_widgets(sizes | {"steps": 1, "LLM_max_token": 1, "control_after_generate": "fixed"})


def assert_runs(editor, model, enabled=True):
    """Runs, and checks the image and what the model's node and the panel say of it."""
    from PIL import Image

    with Image.open(editor.run()) as image:
        assert image.size == (SIDE, SIDE) and len(image.getcolors(SIDE**2)) > SIDE
    last_run = editor.panel.get_by_label("Last run")
    heading = f"{model}: {'auto' if enabled else 'off, stock ComfyUI'}"
    expect(last_run).to_contain_text(heading)
    expect(last_run.locator("strong", has_text="off, stock")).to_have_count(0 if enabled else 3)
    editor.show_model_node()
    for place in (editor.node_status(heading), last_run.locator(".amdk-card", has_text=heading)):
        expect(place).to_be_visible()
        # On a GPU, `auto` may find that the host's kernels are the faster ones.
        expect(place).to_contain_text(re.compile("rope.*_block|_block.*rope") if enabled else heading)
        assert enabled or not place.locator("dt").count()
    editor.show_root()


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_official_template(editor, name):
    editor.open(template(name))
    shrink(editor)
    before, laid_out = editor.prompt(), editor.saved()
    editor.click_action()
    assert_inserted(before, editor.prompt())
    assert overlaps(editor.saved()) == overlaps(laid_out)
    if name != "image_krea2_turbo_t2i":  # the interpreter takes seconds for a VAE
        editor.each_node("node => node.type === 'AMDKernelsVAE' && (node.widgets[1].value = 'eager')")
    assert_runs(editor, TEMPLATES[name])
    vae = editor.panel.locator(".amdk-card").nth(2)
    expect(vae).to_contain_text("conv" if name == "image_krea2_turbo_t2i" else "set to eager")
    editor.click_toggle()
    assert_runs(editor, TEMPLATES[name], enabled=False)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(editor, name):
    editor.open_from_templates(FOLDER, name)
    before = editor.saved()
    editor.click_action()
    assert editor.saved()["nodes"] == before["nodes"] and not overlaps(before)
    shrink(editor)
    editor.each_node("node => node.type === 'AMDKernelsVAE' && (node.widgets[1].value = 'eager')")
    assert_runs(editor, EXAMPLES[name])
    editor.click_toggle()
    assert_runs(editor, EXAMPLES[name], enabled=False)
    if name == "Flux":  # ComfyUI has the first run cached, so this time no node runs
        editor.click_toggle()
        assert_runs(editor, EXAMPLES[name])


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
    off, saved = editor.prompt(), editor.saved()
    if "definitions" in saved:  # the page keeps an outer node's values for as long as it is open
        editor.load_page()
    editor.open(saved)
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
    editor.open(editor.saved())
    before = editor.prompt()
    editor.click_action()
    assert_inserted(before, editor.prompt())
    editor.click_toggle()
    editor.open(editor.saved())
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


def test_a_muted_loader_gets_bypassed_nodes_and_no_loader_a_message(editor):
    editor.open(template("flux_schnell"))
    editor.each_node("node => { if (node.type === 'CheckpointLoaderSimple') node.mode = 2; }")
    editor.click_action()
    assert editor.each_node("node => node.type.startsWith('AMDKernels') && node.mode") == [4] * 3
    editor.command("Comfy.NewBlankWorkflow")
    editor.panel.get_by_role("button", name="Add to workflow").click()
    expect(editor.page.get_by_text("no connected model, CLIP or VAE loader").last).to_be_visible()
    assert not editor.saved()["nodes"] and not editor.saved()["groups"]
    expect(editor.panel.get_by_label("Last run")).to_contain_text("run the workflow")


@pytest.mark.parametrize("name", OURS)
def test_a_nodes_help_page_opens(editor, name):
    editor.command("Comfy.NewBlankWorkflow")
    editor.page.evaluate("name => { app.rootGraph.add(LiteGraph.createNode(name)); app.canvas.selectItems(); }", name)
    editor.page.get_by_role("button", name="Toggle properties panel").click()
    editor.page.get_by_role("tab", name="Info").click()
    expect(editor.page.get_by_text("Other branches of the graph keep their own")).to_be_visible()
    editor.page.get_by_role("button", name="Toggle properties panel").click()


def test_the_report_is_copied_or_offered(editor):
    editor.panel.get_by_role("button", name="Copy report").click()
    expect(editor.panel.get_by_role("status")).to_contain_text("Copied")
    text = editor.page.evaluate("navigator.clipboard.readText()")
    assert "ComfyUI AMD Kernels" in text and str(editor.server.folder) not in text and str(PACK) not in text
    editor.page.evaluate("delete Navigator.prototype.clipboard")  # as over plain HTTP
    editor.panel.get_by_role("button", name="Copy report").click()
    expect(editor.panel.locator("textarea")).to_have_value(text)


def test_the_panel_follows_the_theme(editor):
    red = r"getComputedStyle(document.querySelector('.amdk-panel')).color.match(/\d+/)[0]"
    for theme, text in (("light", "< 100"), ("dark", "> 200")):
        editor.page.evaluate("theme => app.extensionManager.setting.set('Comfy.ColorPalette', theme)", theme)
        editor.wait(f"{red} {text}")


MARKUP = "<b id=made>bold"
_SPOILED = f"""
class Raises(Right):
    def spoil(self, p, q, k):
        raise RuntimeError({MARKUP!r})
"""


def test_testing_again_shows_progress_bars_and_errors_as_text(browser, tmp_path):
    extra = {"kernels/faults.py": _SPOILED, "selftest/results.py": "KREA2_OPS = ('apply_rope',)"}
    extra["patches/needs.py"] = "usual_tasks = lambda gpu: []"
    root = alter(tmp_path, "Raises", "Right", extra=extra)
    (tmp_path / "custom_nodes").mkdir()
    (tmp_path / "custom_nodes/pack").symlink_to(root, target_is_directory=True)
    with Server(tmp_path, packs=()) as server:
        editor = Editor(browser, server)
        again = editor.panel.get_by_role("button", name="Test again")
        again.click()
        expect(editor.panel.get_by_role("progressbar")).to_be_visible()
        expect(again).to_be_disabled()
        assert server.request("/amd_kernels/test_again", {}) == {"started": False}
        expect(again).to_be_enabled()

        ((row,),) = (gpu["choices"] for gpu in server.request("/amd_kernels/report")["gpus"][:1])
        card = editor.panel.locator(".amdk-card", has_text="apply_rope")
        for text in (row["choice"], row["reason"], "Raises failed", MARKUP):
            expect(card).to_contain_text(text)
        expect(card.get_by_role("img", name=f"{row['speedup']:.2f} times")).to_be_visible()
        assert not editor.page.locator("#made").count() and not editor.errors
        assert launches(root) and server.process.pid not in {launch["pid"] for launch in launches(root)}
        editor.page.close()
