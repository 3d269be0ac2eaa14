"""How the pack fits the ComfyUI beside it. A child loads both, so that one that crashes still gets its report."""

from contextlib import closing, suppress
from importlib import import_module

from .. import install
from ..children import serving
from ..children.blame import summary
from ..children.child import Lost
from ..children.pool import Pool
from ..internals.fit import left_out
from ..selftest.anonymous import anonymous
from ..testbed.comfyui import find_comfyui, import_comfyui

SECONDS = 120


def fit_of_comfyui() -> tuple[str, dict[str, str]]:
    """Its version, or why there is none, and the parts of the pack that a server would leave out."""
    if find_comfyui() is None:
        return "not found, so not checked: set COMFYUI_PATH", {}
    try:
        with closing(Pool(".cli.report_fit", SECONDS)) as pool:
            ((reply, _),) = pool.map(lambda ask, request: ask(request), [{}], 1)
    except Lost as lost:
        reply = {"raised": f"it {lost}"}
    if "raised" in reply:
        return anonymous(f"does not load ({reply['raised']})"), {}
    return reply["version"], reply["left_out"]


def _answer() -> serving.Reply:
    try:
        import_comfyui("--cpu")
        install()
    except Exception as error:  # a broken install may raise anything
        return {"raised": summary(error)}
    version = "unknown"
    with suppress(ImportError):
        version = import_module("comfyui_version").__version__
    return {"version": version, "left_out": left_out()}


def serve() -> None:
    serving.serve(_answer)
