"""Graphs on a real server, from tiny files, through the stock loaders."""

import os

import pytest
import torch

from comfyui_amd_kernels.testbed.server import ServerError

from .helpers import difference
from .server import Graph, Server

SETTINGS = {
    "triton": {"enabled": True, "kernel": "triton"},
    "eager": {"enabled": True, "kernel": "eager"},
    "off": {"enabled": False, "kernel": "triton"},
}


@pytest.fixture(scope="module")
def bare_server(comfyui, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("bare"), packs=()) as server:
        yield server


def load(server, graph, tiny, name, format, lora=False):
    file = server.add("diffusion_models", f"{name}-{format}", tiny.weights(name, format))
    model = graph.add("UNETLoader", unet_name=file, weight_dtype="default")
    if not lora:
        return model
    file = server.add("loras", name, tiny.lora(name))
    return graph.add("LoraLoaderModelOnly", model=model, lora_name=file, strength_model=1.0)


def implementations(report, node):
    return {row["implementation"].partition("-")[0] for row in report["nodes"][node[0]]["served"]}


@pytest.mark.parametrize(
    ("name", "format", "lora"),
    [
        ("krea2", "bf16", False),
        pytest.param("krea2", "fp8", False, marks=pytest.mark.every_pair),
        pytest.param("krea2", "int8", False, marks=pytest.mark.every_pair),
        pytest.param("krea2", "fp8", True, marks=pytest.mark.every_pair),
        ("krea2", "int8", True),
        pytest.param("flux", "bf16", False, marks=pytest.mark.every_pair),
        ("flux", "int8", False),
    ],
)
def test_three_branches_of_one_model(server, bare_server, tiny, name, format, lora):
    graph, bare = Graph(), Graph()
    model = load(server, graph, tiny, name, format, lora)
    nodes = {label: graph.add("AMDKernelsModel", model=model, **setting) for label, setting in SETTINGS.items()}
    for label, node in nodes.items():
        graph.report(label, graph.sample(node, name))
    bare.report("stock", bare.sample(load(bare_server, bare, tiny, name, format, lora), name))
    result, stock = server.run(graph), bare_server.run(bare)["stock"]
    triton, eager, off = (result[label] for label in SETTINGS)

    assert "nodes" not in stock
    assert torch.equal(off["value"], stock["value"])
    assert difference(triton["value"], eager["value"]) < 0.02
    assert triton["launches"]["rope_kernel"] and (format == "bf16" or triton["launches"]["gemm_kernel"])
    assert not eager["launches"] and not off["launches"]
    assert "triton" in implementations(triton, nodes["triton"])
    assert implementations(eager, nodes["eager"]) <= {"eager", "stock"}
    assert implementations(eager, nodes["eager"]) and not implementations(off, nodes["off"])
    shown = [result["outputs"][node[0]]["text"][0] for node in nodes.values()]
    assert all(text.startswith(name.capitalize()) for text in shown)
    assert [text.partition(": ")[2] for text in shown] == ["triton", "eager", "off, stock ComfyUI"]


@pytest.mark.every_pair
@pytest.mark.latest
def test_prompt_to_image_without_a_model_node(server, tiny):
    graph = Graph()
    file = server.add("text_encoders", "qwen", tiny.weights("krea2_qwen"))
    clip = graph.add("CLIPLoader", clip_name=file, type="krea2")
    # The linears of 36 layers are slow to interpret.
    clip = graph.add("AMDKernelsCLIP", clip=clip, enabled=True, kernel="auto", linear="eager")
    latent = graph.sample(load(server, graph, tiny, "krea2", "fp8"))
    graph.nodes[latent[0]]["inputs"]["positive"] = graph.add("CLIPTextEncode", clip=clip, text="a")
    graph.report("latent", latent)
    result = server.run(graph)

    assert result["latent"]["value"].isfinite().all()
    sampling = result["latent"]["stages"][0]
    assert sampling["name"] == "Sampling" and sampling["node"] is None and sampling["served"]
    # On a GPU, `auto` may find that the host's kernels are the faster ones.
    assert result["latent"]["launches"] or torch.cuda.is_available()
    assert result["outputs"][clip[0]]["text"] == ["qwen3vl_4b (not quantized): auto, linear eager"]


def test_an_override_changes_its_family_alone(server, tiny):
    graph = Graph()
    model = load(server, graph, tiny, "krea2", "int8")
    node = graph.add("AMDKernelsModel", model=model, enabled=True, kernel="eager", rope="triton")
    graph.report("result", graph.sample(node))
    assert set(server.run(graph)["result"]["launches"]) == {"rope_kernel"}


def test_an_unknown_kernel_is_refused_by_name(server, tiny):
    graph = Graph()
    node = graph.add("AMDKernelsModel", model=load(server, graph, tiny, "krea2", "bf16"), enabled=True, kernel="fast")
    graph.report("result", graph.sample(node))
    with pytest.raises(ServerError, match=r"400.*kernel: 'fast' not in"):
        server.run(graph)


@pytest.mark.every_pair
def test_inputs_keep_the_order_that_saved_workflows_have(server):
    from comfyui_amd_kernels.dispatch.table import FAMILIES

    released = {
        "AMDKernelsModel": ["model", "rope", "linear", "quantize", "adaln", "conv", "attention", "fusion"],
        "AMDKernelsCLIP": ["clip", "rope", "linear", "quantize", "fusion"],
        "AMDKernelsVAE": ["vae", "conv"],
        "AMDKernelsUpscaleModel": ["upscale_model", "conv"],
    }
    assert set(FAMILIES) <= set(released["AMDKernelsModel"])
    for node, (first, *families) in released.items():
        info = server.request(f"/object_info/{node}")[node]
        assert info["input_order"]["required"] == [first, "enabled", "kernel"]
        assert info["input_order"]["optional"][: len(families)] == families
        inputs = info["input"]["required"] | info["input"]["optional"]
        assert inputs["enabled"][1]["default"] is True and inputs["kernel"][1]["default"] == "auto"
        assert all(options["tooltip"] for _, options in inputs.values())
        page = (server.folder / "custom_nodes/ComfyUI-AMD-Kernels/web/docs" / f"{node}.md").read_text()
        assert all(f"`{name}`" in page for name in inputs)


def test_two_copies_without_triton(tiny, tmp_path):
    (tmp_path / "site/triton").mkdir(parents=True)
    (tmp_path / "site/triton/__init__.py").write_text("raise ImportError('libtriton did not load')")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    with Server(tmp_path, packs=("one", "one.copy"), env={"PYTHONPATH": path}) as server:
        graph = Graph()
        model = load(server, graph, tiny, "krea2", "int8")
        nodes = {label: graph.add("AMDKernelsModel", model=model, **SETTINGS[label]) for label in ("triton", "eager")}
        for label, node in nodes.items():
            graph.report(label, graph.sample(node))
        result, health = server.run(graph), server.request("/amd_kernels/report")["health"]

    assert health["state"] == "broken" and "libtriton did not load" in health["line"]
    assert "Install the" in health["remedy"]
    assert difference(result["triton"]["value"], result["eager"]["value"]) < 0.02
    assert "triton" not in implementations(result["triton"], nodes["triton"])
    (line,) = (line for line in server.log.splitlines() if "AMD Kernels: serving" in line)
    assert "libtriton did not load" in line and "Install the" in line
    assert "(IMPORT FAILED)" not in server.log
