"""What the browser asks of the pack."""

import asyncio
from contextlib import suppress
from typing import Any

from aiohttp import web

from ..dispatch.fingerprint import ROOT
from ..display import BadInput
from ..patches.selftest import host_facts, running_server
from ..selftest import service
from ..selftest.health import health
from ..selftest.report import format_report, report
from . import compare
from .status import last_prompt, last_runs


async def _field(request: web.Request, name: str) -> Any:
    """Of the body's JSON object, or None."""
    with suppress(ValueError, AttributeError):
        return (await request.json()).get(name)
    return None


def _refusal(message: str, status: int = 400) -> web.Response:
    return web.json_response({"error": message}, status=status)


async def _runs(request: web.Request) -> web.Response:
    return web.json_response(last_runs())


async def _last_run(request: web.Request) -> web.Response:
    prompts = await _field(request, "prompts")
    if not (isinstance(prompts, list) and all(isinstance(prompt, str) for prompt in prompts)):
        return _refusal("The body needs `prompts`, a list of their ids.")
    return web.json_response(last_prompt(prompts))


async def _progress(request: web.Request) -> web.Response:
    return web.json_response(service.status())


async def _report(request: web.Request) -> web.Response:
    data = await asyncio.to_thread(report, host_facts())  # it reads files
    # A remedy may need its paths, so the line is no part of the report itself.
    return web.json_response(data | {"text": format_report(data), "health": health(data["gpus"])})


async def _test_again(request: web.Request) -> web.Response:
    return web.json_response({"started": service.test_again()})


async def _stop_testing(request: web.Request) -> web.Response:
    return web.json_response({"stopped": service.stop_testing_again()})


async def _begin_comparison(request: web.Request) -> web.Response:
    try:
        passes = compare.begin(running_server().prompt_queue, await _field(request, "prompt"))
    except BadInput as error:
        return _refusal(str(error))
    return web.json_response({"passes": passes})


async def _comparison(request: web.Request) -> web.Response:
    return web.json_response(compare.status(running_server().prompt_queue))


async def _cancel_comparison(request: web.Request) -> web.Response:
    compare.cancel(running_server().prompt_queue)
    return await _comparison(request)


async def _manual(request: web.Request) -> web.Response:
    for page in ROOT.glob("docs/*.md"):
        if page.name == request.match_info["page"]:
            return web.Response(text=page.read_text("utf-8"))
    return _refusal("The manual has no such page.", 404)


def add_routes() -> None:
    """Once, however many copies of the pack are installed."""
    server = running_server()
    if server and not any(getattr(route, "handler", None) is _runs for route in server.routes):
        server.routes.get("/amd_kernels/runs")(_runs)
        server.routes.get("/amd_kernels/progress")(_progress)
        server.routes.get("/amd_kernels/report")(_report)
        server.routes.post("/amd_kernels/test_again")(_test_again)
        server.routes.post("/amd_kernels/stop_testing")(_stop_testing)
        server.routes.post("/amd_kernels/last_run")(_last_run)
        server.routes.post("/amd_kernels/compare")(_begin_comparison)
        server.routes.get("/amd_kernels/compare")(_comparison)
        server.routes.post("/amd_kernels/compare/cancel")(_cancel_comparison)
        server.routes.get("/amd_kernels/docs/{page}")(_manual)
