"""A real ComfyUI server, whose pack has faulty kernels. On a GPU, their stray stores are real ones."""

import asyncio
import json
import re
from contextlib import contextmanager

import psutil
import pytest
from host.server import Graph, Server

from comfyui_amd_kernels.dispatch.scope import Setting
from harness import needs_gpu

from .altered import PATIENCE, alter, is_running, launches, wait_for

FAULTS = ("Faults", "WritesPastOutput", "WrongNumbers")
# Notes each load, with the children that are alive at its start and at its end.
WATCH_LOADS = """
import json, psutil

def _watched(patcher, *args, _load=comfy.model_patcher.ModelPatcher.load, **kwargs):
    alive = psutil.Process().children(recursive=True)
    _load(patcher, *args, **kwargs)
    alive += psutil.Process().children(recursive=True)
    workers = [child.pid for child in alive if "keeper.py" not in str(child.cmdline())]
    tested = sorted({subject[:2] for each in service.SCHEDULES.values() for subject in each.store.trials()})
    print("LOAD", json.dumps({"children": len(workers), "tested": tested}), flush=True)

comfy.model_patcher.ModelPatcher.load = _watched
"""
ALTERATIONS = {
    "selftest/service.py": "WAIT_SECONDS = 280",
    "children/compilers.py": "RAM_TO_STAY = 2**60",
    "dispatch/table.py": "OPS.update({name: replace(op, cases=op.cases[:1]) for name, op in OPS.items()})",
    "patches/selftest.py": WATCH_LOADS,
}


@contextmanager
def altered_server(folder, tiny, plans, usual):
    """Its tests in the background are those of the `usual` ops."""
    needs = f"usual_tasks = lambda gpu: _tasks(gpu, {usual}, torch.bfloat16, Setting()); decoder_tasks = None"
    root = alter(folder, *plans, extra=ALTERATIONS | {"patches/needs.py": needs})
    (folder / "custom_nodes").mkdir()
    (folder / "custom_nodes" / "pack").symlink_to(root, target_is_directory=True)
    with Server(folder, "--disable-dynamic-vram", packs=()) as server:
        server.add("diffusion_models", "krea2", tiny.weights("krea2", "fp8"))
        server.add("loras", "lora", tiny.lora("krea2"))
        yield server, root


@pytest.fixture(scope="module")
def faulty(tiny, tmp_path_factory):
    with altered_server(tmp_path_factory.mktemp("faulty"), tiny, (*FAULTS, "Right"), usual=[]) as started:
        yield started


def loads(server):
    return [json.loads(line) for line in re.findall(r"^LOAD (.*)", server.log, re.MULTILINE)]


def sampling(**settings):
    graph = Graph()
    model = graph.add("UNETLoader", unet_name="krea2.safetensors", weight_dtype="default")
    model = graph.add("LoraLoaderModelOnly", model=model, lora_name="lora.safetensors", strength_model=1.0)
    node = graph.add("AMDKernelsModel", model=model, **{"enabled": True, "kernel": "auto"} | settings)
    graph.report("latent", graph.sample(node if settings else model))
    return graph


def test_the_wait_shows_progress_and_can_be_cancelled(faulty):
    import aiohttp

    server, _ = faulty
    server.request("/queue")

    async def queue_and_watch():
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{server.url}/ws?clientId=me") as socket:
            prompt = server.request("/prompt", {"prompt": sampling().nodes, "client_id": "me"})["prompt_id"]
            while (message := await socket.receive_json(timeout=PATIENCE))["type"] != "amd_kernels.testing":
                pass
            return prompt, message["data"]["testing"]

    prompt, progress = asyncio.run(queue_and_watch())
    assert "AMD Kernels: testing" in server.log
    assert progress["op"] == 1 and sampling().nodes[progress["node"]]["class_type"] == "KSampler"
    server.request("/interrupt", {})
    history = wait_for(lambda: server.request(f"/history/{prompt}").get(prompt))
    assert "execution_interrupted" in [kind for kind, _ in history["status"]["messages"]]


def test_the_next_prompt_finishes_with_the_right_image_and_no_child_meets_a_load(faulty):
    server, root = faulty
    auto = server.run(sampling())["latent"]
    (load,) = loads(server)
    (file,) = (server.folder / "user" / "__amd_kernels").glob("*.json")
    trials = json.loads(file.read_text())["trials"]
    # All that the run has used was tested before its load: the merge of its LoRA too.
    assert sorted({(trial["op"], trial["dtype"]) for trial in trials}) == [tuple(task) for task in load["tested"]]
    assert {"stochastic_rounding_fp8", "dequantize_per_tensor_fp8", "fp8_linear"} <= {op for op, _ in load["tested"]}
    assert not server.request("/amd_kernels/progress")["put_off"]

    stock = server.run(sampling(enabled=False))["latent"]["value"]
    ours = server.run(sampling(kernel="triton", fusion="eager"))["latent"]
    for result in (auto, ours):
        assert (result["value"] - stock).norm() / stock.norm() < 0.03
    assert ours["launches"]
    assert {launch["plan"] for launch in launches(root) if launch["pid"] == server.process.pid} == {"Right"}

    assert [load["children"] for load in loads(server)] == [0, 0, 0]
    assert {trial["candidate"] for trial in trials if trial["outcome"] == "failed"} == set(FAULTS)
    assert all(f"{plan} is not used for apply_rope" in server.log for plan in FAULTS)

    server.process.kill()
    wait_for(lambda: not any(is_running(launch["pid"]) for launch in launches(root)))


@needs_gpu
def test_testing_again_with_a_model_loaded_and_then_comparing(tiny, tmp_path):
    with altered_server(tmp_path, tiny, ("Right",), usual=[]) as (server, root):
        server.run(sampling())
        before = len(launches(root))
        assert server.request("/amd_kernels/test_again", {})["started"]
        server.wait(lambda: not server.request("/amd_kernels/progress")["testing_again"])
        again = server.request("/amd_kernels/progress")["again"]
        assert again["state"] == "finished" and again["done"] == again["total"] > 3 and len(launches(root)) > before

        for body in server.request("/amd_kernels/compare", {"prompt": sampling().nodes})["passes"]:
            server.request("/prompt", body)
        server.wait(lambda: server.request("/amd_kernels/compare")["state"] != "running")
        result = server.request("/amd_kernels/compare")
        assert result["state"] == "finished", result
        assert all(result[side]["stages"]["Sampling"] > 0 and result[side]["peak_memory"] > 0 for side in ("off", "on"))
        assert not result["on"]["waited_for_tests"]


def test_an_idle_server_tests_by_itself_gives_way_to_a_prompt_and_goes_on(tiny, tmp_path):
    with altered_server(tmp_path, tiny, ("HangsOnce",), usual=["apply_rope"]) as (server, root):
        server.wait((root / "hung").exists)
        worker = launches(root)[0]["pid"]
        assert [each["task"] for each in server.request("/amd_kernels/progress")["testing"]] == [
            "apply_rope in bfloat16"
        ]
        server.run(sampling(enabled=False))
        assert not is_running(worker) and loads(server) == [{"children": 0, "tested": []}]
        server.wait(lambda: "the tests have finished" in server.log)
        (row,) = server.request("/amd_kernels/report")["gpus"][0]["choices"]
        assert not row["failures"] and "HangsOnce" in row["seconds"]
        assert not psutil.Process(server.process.pid).children()


def needed(patcher, device, **setting):
    from comfyui_amd_kernels.kernels.gpu import gpu_of
    from comfyui_amd_kernels.patches.needs import tasks_of

    return {(task.op.name, task.dtype) for task in tasks_of(patcher, gpu_of(device), Setting(**setting))}


@pytest.mark.parametrize(("room", "tests"), [((True, False), 0), ((False,), 1)])
def test_an_encoder_that_has_run_with_room_is_not_tested_for_what_it_never_called(
    installed, tiny, monkeypatch, room, tests
):
    """On a small card the first prompt finds room, and the second finds the diffusion model there."""
    from comfyui_amd_kernels.kernels.gpu import gpu_of
    from comfyui_amd_kernels.patches import runs, selftest

    clip, tested = runs.bind_clip(tiny.clip("fp8"), runs.Binding(Setting())), []
    monkeypatch.setattr(selftest, "_card", gpu_of)
    monkeypatch.setattr(selftest.service, "lacks_verdicts", lambda gpu, tasks: True)
    monkeypatch.setattr(selftest.service, "test_before_load", lambda gpu, tasks, *_: tested.append(tasks))
    for has_room in room:
        monkeypatch.setattr(selftest.room, "has_room", lambda *_, answer=has_room: answer)
        with runs.begin_run(None):
            clip.load_model(clip.tokenize("sea"))
    assert len(tested) == tests and all(tested)


@pytest.mark.every_pair
@pytest.mark.parametrize(("name", "format"), [("krea2", "int8"), ("flux", "fp8"), ("krea2", "fp8_unscaled")])
def test_every_op_of_a_run_is_known_before_its_model_loads(installed, tiny, device, monkeypatch, name, format):
    from comfyui_amd_kernels.dispatch import decide

    model, used, ranking = tiny.with_lora(tiny.model(name, format), name), set(), decide.ranking
    expected = needed(model, device)
    monkeypatch.setattr(
        decide, "ranking", lambda op, gpu, dtype, *more: used.add((op.name, dtype)) or ranking(op, gpu, dtype, *more)
    )
    tiny.sample(model)
    assert {"fused_rows", "fused_rope"} <= {op for op, _ in used} and used <= expected and len(expected - used) <= 7
    assert not needed(model, device, kernel="triton")
