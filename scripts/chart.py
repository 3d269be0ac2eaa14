"""Draws docs/speed-ups.svg from benchmarks/results. It needs matplotlib."""

import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parents[1]

# Label, file, the values that pick its row, and the speed-up's column.
BARS = (
    ("Krea2 int8 step", "step", {"model": "krea2 int8"}, "speed-up"),
    ("Flux.1 int8 step", "step", {"model": "flux int8"}, "speed-up"),
    ("LTX 2 int8 step", "step", {"model": "ltx int8"}, "speed-up"),
    ("Wan fp8 step", "step", {"model": "wan fp8"}, "speed-up"),
    ("Krea2 Q4_K with a LoRA", "workflows", {"workflow": "Krea2 Q4_K, LoRA", "stage": "whole"}, "over fastest"),
    ("Qwen3-4B fp8's kernels, 100 tokens", "encoding", {"encoder": "qwen3-4b fp8", "tokens": 100}, "speed-up"),
    ("Krea2 VAE decode", "vae", {"case": "krea2 decode"}, "over cuDNN"),
    ("Flux VAE decode", "vae", {"case": "flux decode"}, "over cuDNN"),
)


def stored(name: str) -> dict[str, Any]:
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text("utf-8"))


def main() -> None:
    values = [
        next(row[column] for row in stored(name)["rows"] if wanted.items() <= row.items())
        for _, name, wanted, column in BARS
    ]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    axes.bar_label(axes.barh([bar[0] for bar in BARS], values, color="#3572a5"), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel(f"Over the fastest stock set-up, on an {stored('vae')['GPU']}")
    figure.savefig(ROOT / "docs" / "speed-ups.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
