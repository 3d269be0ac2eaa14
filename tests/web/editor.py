"""ComfyUI's page, driven as a user drives it."""

import json
import shutil
from contextlib import contextmanager

PATIENCE = 180_000  # ms
NO_CHROMIUM = "no Chromium on PATH: on Debian, apt-get install chromium"

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_FLAGS += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]  # nothing but our server
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Workflow.Persist": False,
    "Comfy.Minimap.Visible": False,
    "Comfy.VueNodes.Enabled": False,
    "Comfy.VersionCompatibility.DisableWarnings": True,
    "Comfy.Notification.ShowVersionUpdates": False,
    "LiteGraph.Canvas.MaximumFps": 5,  # it is drawn on the CPU
}
_CENTRE = (640, 220)  # clear of the panel and of toasts
_GRAPHS = "[app.rootGraph, ...app.rootGraph.subgraphs.values()]"


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def open_browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE / 3)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS)


class Editor:
    def __init__(self, browser, server):
        self.server, self.errors = server, []
        server.request("/settings", _SETTINGS)
        options = {"viewport": {"width": 1280, "height": 720}, "reduced_motion": "reduce"}
        self.page = browser.new_page(permissions=["clipboard-read", "clipboard-write"], **options)
        self.page.set_default_timeout(PATIENCE)
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("console", lambda line: "AMDKernels" in line.text and self.errors.append(line.text))
        self.page.on("dialog", lambda dialog: dialog.accept())  # on leaving unsaved workflows
        self.panel = self.page.locator(".amdk-panel")
        self.load_page()

    def load_page(self):
        """And opens the panel."""
        self.page.goto(self.server.url)
        self.wait("window.app?.extensionManager?.workflow?.activeWorkflow && !app.extensionManager.spinner")
        self.page.get_by_role("button", name="AMD kernels", exact=True).click()

    def wait(self, condition, argument=None):
        self.page.wait_for_function(condition, arg=argument, polling=100)

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def open(self, workflow):
        self.page.evaluate("workflow => app.loadGraphData(workflow).then(() => {})", workflow)

    def open_from_templates(self, pack, name):
        self.command("Comfy.BrowseTemplates")
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_text(pack).first.click()
        dialog.get_by_test_id(f"template-workflow-{name}").click()
        dialog.wait_for(state="hidden")
        self.wait("name => app.extensionManager.workflow.activeWorkflow.filename.startsWith(name)", name)

    def saved(self):
        """The workflow as Save writes it."""
        return json.loads(self.page.evaluate("JSON.stringify(app.rootGraph.serialize())"))

    def prompt(self):
        """The workflow as Run sends it, with subgraphs flattened and bypassed nodes left out."""
        return self.page.evaluate("app.graphToPrompt().then(({output}) => output)")

    def each_node(self, function, argument=None):
        """`function(node, argument)` for every node, in subgraphs too. Returns the results that are not falsy."""
        nodes = f"{_GRAPHS}.flatMap(graph => graph.nodes)"
        return self.page.evaluate(f"it => {nodes}.map(node => ({function})(node, it)).filter(Boolean)", argument)

    def set_widgets(self, values):
        """By the widgets' labels or names, wherever they are."""
        set_all = """(node, values) => node.widgets?.forEach(widget => {
            const value = values[widget.label] ?? values[widget.name];
            if (value !== undefined) widget.value = value;
        })"""
        self.each_node(set_all, values)

    def click_action(self):
        self.page.get_by_role("button", name="Add AMD kernels").click()

    def click_toggle(self):
        """With the mouse, on the canvas. There must be just one."""
        toggles = """app.rootGraph.nodes.flatMap(node => (node.widgets ?? [])
            .filter(widget => widget.label === "AMD kernels" || node.title === "AMD kernels")
            .map(widget => [node.pos[0] + node.size[0] / 2, node.pos[1] + widget.y + 10]))"""
        assert len(self.page.evaluate(toggles)) == 1
        before = self.prompt()
        self._look_at(f"{toggles}[0]")
        self.page.mouse.click(*_CENTRE)
        assert self.prompt() != before

    def run(self):
        """Clicks Run, and returns the path of the saved image."""
        with self.page.expect_response(
            lambda answer: answer.url.endswith("/prompt") and answer.request.method == "POST"
        ) as sent:
            self.page.get_by_test_id("queue-button").click()
        answer = sent.value.json()
        assert sent.value.ok and not answer["node_errors"], answer
        outputs = self.server.outputs(answer["prompt_id"]).values()
        (image,) = (image for output in outputs for image in output.get("images", ()) if image["type"] == "output")
        return self.server.folder / "output" / image["subfolder"] / image["filename"]

    def node_status(self, name):
        """What a node shows, when its graph is the one on the screen."""
        return self.page.locator(".amdk-status:visible", has_text=name)

    def show_model_node(self):
        """Enters the subgraph that has it, if one does."""
        self.page.evaluate("""() => {
            const outer = app.rootGraph.nodes.find(node => node.subgraph);
            if (outer) app.canvas.openSubgraph(outer.subgraph, outer);
        }""")
        self._look_at("app.canvas.graph.findNodesByType('AMDKernelsModel')[0].pos")

    def show_root(self):
        self.page.evaluate("app.canvas.graph !== app.rootGraph && app.canvas.setGraph(app.rootGraph)")

    def _look_at(self, point):
        """Puts this point of the graph at `_CENTRE`, at full size, once ComfyUI has stopped moving the view itself."""
        self.wait(
            f"""([left, top]) => {{
            const {{canvas}} = app, [x, y] = {point}, box = canvas.canvas.getBoundingClientRect();
            const offset = [left - box.x - x, top - box.y - y];
            const near = (value, axis) => Math.abs(value - canvas.ds.offset[axis]) < 1;
            const still = canvas.ds.scale === 1 && offset.every(near);
            [canvas.ds.scale, canvas.ds.offset] = [1, offset];
            canvas.draw(true, true);
            return still;
        }}""",
            _CENTRE,
        )
