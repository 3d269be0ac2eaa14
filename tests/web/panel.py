"""The panel itself."""

from host.server import PACK

from .editor import expect


def test_the_panel_starts_with_one_line(editor):
    expect(editor.panel.locator("header .amdk-health")).to_contain_text("Working")


def test_a_hidden_panel_asks_nothing(editor):
    def requests_in_one_period():
        return editor.page.evaluate("""async () => {
            const {api} = app, {fetchApi} = api, asked = [];
            api.fetchApi = (route, ...more) => (asked.push(route), fetchApi.call(api, route, ...more));
            await new Promise(done => setTimeout(done, 1200));
            api.fetchApi = fetchApi;
            return asked.filter(route => route.includes("amd_kernels/progress"));
        }""")

    with editor.page.expect_request("**/amd_kernels/progress"):
        pass
    editor.page.get_by_role("button", name="Node Library").click()
    expect(editor.panel).to_be_hidden()
    assert not requests_in_one_period()
    editor.show_panel()
    editor.command("Workspace.ToggleFocusMode")
    expect(editor.panel).to_be_hidden()
    assert not requests_in_one_period()
    with editor.page.expect_request("**/amd_kernels/progress"):
        editor.command("Workspace.ToggleFocusMode")


def test_the_report_is_copied_or_offered(editor):
    editor.press("Copy report")
    expect(editor.panel.get_by_label("Self-test").get_by_role("status")).to_contain_text("Copied")
    text = editor.page.evaluate("navigator.clipboard.readText()")
    assert "ComfyUI AMD Kernels" in text and str(editor.server.folder) not in text and str(PACK) not in text
    # As over plain HTTP.
    editor.page.evaluate("void Object.defineProperty(navigator, 'clipboard', {value: undefined, configurable: true})")
    editor.press("Copy report")
    expect(editor.panel.locator("textarea")).to_have_value(text)
    editor.page.evaluate("delete navigator.clipboard")


def test_the_panel_follows_the_theme(editor):
    red = r"getComputedStyle(document.querySelector('.amdk-panel')).color.match(/\d+/)[0]"
    for theme, text in (("light", "< 100"), ("dark", "> 200")):
        editor.page.evaluate("theme => app.extensionManager.setting.set('Comfy.ColorPalette', theme)", theme)
        editor.wait(f"{red} {text}")
