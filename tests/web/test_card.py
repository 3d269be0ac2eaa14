"""The self-test as the page shows it. The server's pack takes the CPU for a card, and has faulty kernels."""

import pytest
from host.server import PACK, Server
from selftest.altered import alter, launches

from .editor import Editor, expect, link_packs, open_browser
from .workflows import sampling

ERROR = r"<b id=made>cannot copy C:\Users\Ann Mary Lee\x.pyd to /home/Ann Mary Lee"
_PLANS = f"""
class Raises(Right):
    def spoil(self, p, q, k):
        raise RuntimeError({ERROR!r})

class Waits(InCompiler):
    def first(self):
        if (ROOT / "broken").exists():
            raise RuntimeError("PassManager::run failed")

    def spoil(self, p, q, k):
        while (ROOT / "wait").exists():
            time.sleep(0.02)
"""
_NEEDS = """
usual_tasks, decoder_tasks = lambda gpu: [], None
tasks_of = lambda patcher, gpu, setting: [Task(OPS["apply_rope"], dtype) for dtype in (torch.bfloat16, torch.float32)]
"""
# The card is full while another program has it, or while a model is loaded on a small one.
_MEMORY = """
def _free(gpu, wanted=0, root=Path(__file__).parents[1]):
    is_taken = (root / "small").exists() and comfy.model_management.loaded_models()
    return 0 if is_taken or (root / "full").exists() else torch.inf

room.free_memory = _free
"""
_RDNA2 = """
_card_of = gpu_of
gpu_of = cache(
    lambda device: (gpu := _card_of(device)) and Gpu(device, gpu.arch, gpu.tuning._replace(torch_int_mm=False))
)
"""
ALTERATIONS = {
    "kernels/faults.py": _PLANS,
    "kernels/gpu.py": _RDNA2,
    "patches/needs.py": _NEEDS,
    "patches/selftest.py": _MEMORY,
    "children/compilers.py": "RAM_TO_STAY = 2**60",
}


@pytest.fixture(scope="module")
def card(tiny, tmp_path_factory):
    """The tests that use it are the steps of one story."""
    folder = tmp_path_factory.mktemp("card")
    root = alter(folder, "Raises", "Waits", extra=ALTERATIONS)
    (root / "docs").symlink_to(PACK / "docs", target_is_directory=True)
    link_packs(folder, pack=root)
    with open_browser() as browser, Server(folder, "--disable-dynamic-vram", packs=()) as server:
        server.add("diffusion_models", "krea2_turbo_fp8_scaled", tiny.weights("krea2", "fp8"))
        editor = Editor(browser, server)
        yield editor, root
        assert not editor.errors


def test_the_first_run_says_testing_on_the_node_and_leaves_the_samplers_bar_alone(card):
    editor, root = card
    editor.open_prompt(sampling(kernel="eager", rope="auto"))
    editor.show_panel(False)
    editor.page.evaluate(
        "window.bars = [], app.api.addEventListener('progress', ({detail}) => bars.push(detail.value))"
    )
    (root / "wait").touch()
    prompt = editor.queue()
    expect(editor.page.locator(".amdk-status")).to_contain_text("Testing this GPU, 1 of 2")
    badges = "node => node.badges.some(badge => (badge.text ?? badge()?.text)?.includes('Testing')) && node.type"
    assert editor.each_node(badges) == ["KSampler"]
    editor.show_panel()
    expect(editor.panel.locator(".amdk-health")).to_contain_text("Testing this GPU, 1 of 2")
    (root / "wait").unlink()
    editor.server.outputs(prompt)
    expect(editor.page.locator(".amdk-status")).not_to_contain_text("Testing")
    expect(editor.panel.locator(".amdk-health")).to_contain_text("Working")
    assert not editor.each_node(badges) and editor.page.evaluate("bars") == [1]


def test_an_error_is_shown_as_text_and_without_its_paths(card):
    editor, _ = card
    row = editor.server.request("/amd_kernels/report")["gpus"][0]["choices"][0]
    shown = editor.panel.locator(".amdk-card", has_text=f"apply_rope {row['dtype']}")
    for text in (row["choice"], row["reason"], "Raises failed", "<b id=made>cannot copy <path> to <path>, on 'tiny'"):
        expect(shown).to_contain_text(text)
    expect(shown.get_by_role("img", name=f"{row['speedup']:.2f} times")).to_be_visible()
    assert not editor.page.locator("#made").count()


def test_a_comparison_first_says_that_stock_may_crash(card):
    editor, _ = card
    editor.press("Compare with stock")
    expect(editor.comparison).to_contain_text("Stock ComfyUI is known to crash here. With an int8")
    assert editor.server.request("/amd_kernels/compare") == {"state": "none"}
    editor.press("Compare anyway")
    expect(editor.comparison).to_contain_text("Whole run")


def test_testing_again_waits_for_a_full_gpu_can_be_stopped_and_says_when_it_has_finished(card):
    editor, root = card
    section, tested = editor.panel.get_by_label("Self-test"), len(launches(root))
    (root / "full").touch()
    editor.press("Test again")
    expect(section).to_contain_text("Testing again is waiting: less than 2 GiB")
    assert editor.server.request("/amd_kernels/test_again", {}) == {"started": False}
    editor.press("Stop")
    expect(section).to_contain_text("was stopped after 0 tests")

    editor.press("Test again")
    expect(section).to_contain_text("Testing again is waiting")
    (root / "small").touch()
    editor.set_widgets({"seed": 0})
    editor.run()  # its model stays on the card, until the tests ask for room
    (root / "full").unlink()
    expect(section).to_contain_text("has finished: 2 tests repeated")
    assert {launch["pid"] for launch in launches(root)[tested:]} - {editor.server.process.pid}
    (root / "small").unlink()
    editor.set_widgets({"seed": 258})
    editor.run()  # the model loads again


def test_when_no_kernel_compiles_the_first_line_says_so_with_the_remedy(card):
    editor, root = card
    (root / "broken").touch()
    editor.press("Test again")
    line = editor.panel.locator("header .amdk-broken")
    expect(line).to_contain_text("Not working. None of our kernels has passed")
    expect(line).to_contain_text("Install the Triton that matches")
    line.get_by_role("link", name="Troubleshooting").click()
    expect(editor.page.locator(".amdk-manual").get_by_role("heading", name="Troubleshooting")).to_be_visible()
