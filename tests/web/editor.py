"""ComfyUI's page, driven as a user drives it."""

import json
import shutil
import uuid
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest

sync_api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = sync_api.expect

PATIENCE = 180_000  # ms
SIDE = 16  # of a picture

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_FLAGS += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]  # nothing but our server
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Workflow.Persist": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.VueNodes.Enabled": False,
    "Comfy.VersionCompatibility.DisableWarnings": True,
    "Comfy.Notification.ShowVersionUpdates": False,
    "LiteGraph.Canvas.MaximumFps": 5,  # it is drawn on the CPU
}
_CENTRE = (640, 220)  # clear of the panel and of toasts
_GRAPHS = "[app.rootGraph, ...app.rootGraph.subgraphs.values()]"
_EACH_TOGGLE = """app.rootGraph.nodes.flatMap(node => (node.widgets ?? [])
    .filter(widget => widget.label === "AMD kernels" || node.title === "AMD kernels")
    .filter(widget => node.getSlotFromWidget(widget)?.link == null)
    .map(widget => %s))"""
_TOGGLES = _EACH_TOGGLE % "[node.pos[0] + node.size[0] / 2, node.pos[1] + widget.y + 10]"
_TOGGLE_VALUE = _EACH_TOGGLE % "widget.value" + "[0]"


@contextmanager
def open_browser():
    if not (chromium := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("no Chromium on PATH: on Debian, apt-get install chromium")
    expect.set_options(timeout=PATIENCE)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_FLAGS)


def link_packs(folder, *names, **others):
    """Into a server's custom_nodes: these packs of the browser tests, and `others` by their paths."""
    (folder / "custom_nodes").mkdir()
    for name, path in ({name: Path(__file__).parent / name for name in names} | others).items():
        (folder / "custom_nodes" / name).symlink_to(path, target_is_directory=True)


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
        self.last_run, self.comparison = map(self.panel.get_by_label, ("Last run", "Comparison"))
        self.load_page()

    def load_page(self):
        """And opens the panel."""
        self.page.goto(self.server.url)
        self.wait("window.app?.extensionManager?.workflow?.activeWorkflow && !app.extensionManager.spinner")
        self.show_panel()

    def show_panel(self, shown=True):
        if self.panel.is_visible() != shown:
            self.page.get_by_role("button", name="AMD kernels", exact=True).click()
        expect(self.panel).to_be_visible(visible=shown)

    def press(self, label):
        self.panel.get_by_role("button", name=label, exact=True).click()

    def wait(self, condition, argument=None):
        self.page.wait_for_function(condition, arg=argument, polling=100)

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def open(self, workflow):
        """In a new tab."""
        self.page.evaluate("workflow => app.loadGraphData(workflow).then(() => {})", workflow)

    def reopen(self, workflow=None):
        """Under a new id, by which the page would otherwise remember the values of widgets."""
        self.open((workflow or self.saved()) | {"id": str(uuid.uuid4())})

    def open_prompt(self, graph):
        """A `Graph`, as a workflow in a new tab."""
        self.page.evaluate("([nodes, name]) => app.loadApiJson(nodes, name)", [graph.nodes, uuid.uuid4().hex[:8]])
        self.wait("count => app.rootGraph.nodes.length === count", len(graph.nodes))
        self.set_widgets({"control_after_generate": "fixed"})

    def tab(self):
        return self.page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")

    def show_tab(self, name):
        self.page.locator(".workflow-tabs").get_by_text(name, exact=True).click()
        self.wait("name => app.extensionManager.workflow.activeWorkflow.filename === name", name)

    def close_other_tabs(self):
        """The page slows down with each one that is open."""
        self.page.evaluate("""async () => {
            const store = app.extensionManager.workflow;
            for (const workflow of [...store.openWorkflows])
                if (!store.isActive(workflow)) await store.closeWorkflow(workflow);
        }""")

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

    def set_kernel(self, kernel, *types):
        """Of our nodes of these types."""
        assign = "(node, [kernel, types]) => types.includes(node.type) && (node.widgets[1].value = kernel)"
        assert self.each_node(assign, [kernel, types])

    def shrink(self):
        """To a tiny picture from one step."""
        self.each_node("node => node.type === 'ResolutionSelector' && node.graph.remove(node)")
        self.each_node("node => node.widgets?.forEach(w => w.type === 'customtext' && (w.value = 'a'))")
        sizes = dict.fromkeys(("width", "height", "width_1", "height_1"), SIDE)
        self.set_widgets(sizes | {"steps": 1, "LLM_max_token": 1, "control_after_generate": "fixed"})

    def delete(self, condition):
        """Selects the root's nodes that meet it, and deletes them."""
        self.page.evaluate(f"app.canvas.selectItems(app.rootGraph.nodes.filter({condition}))")
        self.command("Comfy.Canvas.DeleteSelectedItems")

    def click_action(self):
        self.page.get_by_role("button", name="Add AMD kernels").click()

    def click_toggle(self, check=True):
        """With the mouse, on the canvas. There must be just one."""
        assert len(self.page.evaluate(_TOGGLES)) == 1
        before, value = self.prompt(), self.page.evaluate(_TOGGLE_VALUE)
        assert any(self._click_changes(value) for _ in range(3))
        assert not check or self.prompt() != before

    def _click_changes(self, value):
        """On a busy machine a click on the canvas is sometimes lost."""
        self._look_at(f"{_TOGGLES}[0]")
        canvas = self.page.locator("#graph-canvas")
        box = canvas.bounding_box()
        canvas.click(position={"x": _CENTRE[0] - box["x"], "y": _CENTRE[1] - box["y"]})  # waits out any overlay
        try:
            self.page.wait_for_function(f"value => {_TOGGLE_VALUE} !== value", arg=value, polling=100, timeout=5000)
        except sync_api.TimeoutError:
            warnings.warn("a click did not change the toggle", stacklevel=1)
        return self.page.evaluate(_TOGGLE_VALUE) != value

    def wait_for_the_toggle_in_view(self):
        """Until a click there would reach the canvas, and nothing that lies over it. Toasts go by themselves."""
        self.wait(f"""() => {{
            app.canvas.draw(true, true);
            return document.elementFromPoint(...app.canvasPosToClientPos({_TOGGLES}[0])) === app.canvas.canvas;
        }}""")

    def queue(self):
        """Clicks Run, and returns the prompt's id."""
        with self.page.expect_response(
            lambda answer: answer.url.endswith("/prompt") and answer.request.method == "POST"
        ) as sent:
            self.page.get_by_test_id("queue-button").click()
        answer = sent.value.json()
        assert sent.value.ok and not answer["node_errors"], answer
        return answer["prompt_id"]

    def run(self):
        """Returns what the nodes showed."""
        return self.server.outputs(self.queue())

    def take_launches(self):
        """Of our kernels since the last call, by name."""
        return self.server.request("/testing/take_launches", {})

    @contextmanager
    def holding_the_sampler(self):
        """Gives a function that waits until a sampler is being held."""
        (hold := self.server.folder / "hold").touch()
        try:
            yield lambda: self.server.wait(hold.read_text)
        finally:
            hold.unlink()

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
        """Puts this point of the graph at `_CENTRE`, at full size, until it stays there for two frames.

        ComfyUI moves the view itself in a later frame, which a busy machine may put off for any length of time.
        """
        self.wait(f"Boolean({point})")
        self.page.evaluate(
            f"""async ([left, top]) => {{
            const {{canvas}} = app, near = (value, axis) => Math.abs(value - canvas.ds.offset[axis]) < 1;
            const offset = () => {{
                const [x, y] = {point}, box = canvas.canvas.getBoundingClientRect();
                return [left - box.x - x, top - box.y - y];
            }};
            for (let tries = 0; tries < 100; tries++) {{
                [canvas.ds.scale, canvas.ds.offset] = [1, offset()];
                canvas.draw(true, true);
                await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)));
                if (canvas.ds.scale === 1 && offset().every(near)) return;
            }}
            throw new Error("the view does not hold still");
        }}""",
            _CENTRE,
        )
