"""What the panel and the nodes say of the last run."""

from .editor import expect
from .workflows import open_example, sampling

OURS, OFF = "Sampling: our kernels", "off, stock ComfyUI"


def test_a_workflow_without_our_nodes_shows_what_the_pack_did(editor):
    editor.open_prompt(sampling())
    editor.run()
    assert editor.take_launches()
    expect(editor.last_run.locator(".amdk-card")).to_contain_text([OURS])
    expect(editor.last_run).to_contain_text("Krea2 (float8_e4m3fn): auto")


def test_bypassing_our_nodes_is_auto_and_deleting_one_takes_its_card(editor):
    editor.open_prompt(sampling())
    editor.click_action()
    editor.click_toggle()
    editor.run()
    expect(editor.last_run).to_contain_text(OFF)
    editor.each_node("node => { if (node.type === 'AMDKernelsModel') node.mode = 4; }")
    editor.run()
    expect(editor.last_run).to_contain_text(": auto")
    expect(editor.last_run).not_to_contain_text(OFF)
    expect(editor.page.locator(".amdk-status")).to_contain_text("not in the last run")

    editor.each_node("node => { node.mode = 0; }")
    editor.run()
    expect(editor.last_run).to_contain_text(OFF)
    editor.delete("node => node.type === 'AMDKernelsModel'")
    expect(editor.last_run.locator(".amdk-card")).to_have_count(0)


def test_each_tab_shows_its_own_run(editor):
    editor.open_prompt(sampling(kernel="eager"))
    first = editor.tab()
    with editor.holding_the_sampler() as until_held:
        prompt = editor.queue()
        until_held()
        expect(editor.last_run).to_contain_text("Running now")
        editor.command("Comfy.DuplicateWorkflow")
        expect(editor.last_run).to_contain_text("Run the workflow")
    editor.server.outputs(prompt)
    copy = editor.tab()
    expect(editor.page.locator(".amdk-status")).to_contain_text("Run the workflow")
    editor.set_widgets({"enabled": False})
    editor.run()
    for tab, text in ((copy, OFF), (first, ": eager"), (copy, OFF)):
        editor.show_tab(tab)
        for place in (editor.last_run, editor.page.locator(".amdk-status")):
            expect(place).to_contain_text(text)


def test_the_last_run_outlasts_a_reload_and_many_runs_of_a_node(editor):
    open_example(editor)
    editor.run()
    crowd = sampling()
    model, crowd.nodes = crowd.nodes["0"], editor.prompt() | {"many": {"class_type": "PreviewAny", "inputs": {}}}
    crowd.nodes["0th"] = model
    for at in range(258):
        inputs = {"model": [f"{at}th", 0], "enabled": False, "kernel": "auto"}
        crowd.nodes[f"{at + 1}th"] = {"class_type": "AMDKernelsModel", "inputs": inputs}
    crowd.nodes["many"]["inputs"]["source"] = ["258th", 0]
    editor.server.run(crowd)

    editor.set_widgets({"seed": 258258})
    editor.page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()")
    with editor.holding_the_sampler() as until_held:
        prompt = editor.queue()
        until_held()
        editor.load_page()
        expect(editor.last_run).to_contain_text("Running now")
    editor.server.outputs(prompt)
    cards = [OURS, "Text encoding: stock's kernels from the cache", "Decoding: stock's kernels"]
    expect(editor.last_run.locator(".amdk-card")).to_contain_text(cards)
    editor.load_page()
    expect(editor.last_run.locator(".amdk-card")).to_contain_text(cards)
    expect(editor.page.locator(".amdk-status", has_text=OURS)).to_have_count(1)


def test_after_a_cancel_in_the_sampler_the_vae_did_not_run(editor):
    open_example(editor)
    with editor.holding_the_sampler() as until_held:
        prompt = editor.queue()
        until_held()
        editor.command("Comfy.Interrupt")
        editor.server.history(prompt)
    expect(editor.last_run).to_contain_text("It was cancelled")
    expect(editor.last_run).to_contain_text("Decoding did not run")
    expect(editor.page.locator(".amdk-status", has_text="Decoding did not run")).to_have_count(1)
