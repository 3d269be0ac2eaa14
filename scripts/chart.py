"""Draws docs/speed-ups.svg from benchmarks/results. It needs matplotlib."""

import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parents[1]

# Label, file, the values that pick its row, and the speed-up's column.
BARS = (
    ("Prompt enhancer token", "token", {"choice": "pack"}, "wall speed-up"),
    ("Krea2 VAE decode", "vae", {"case": "krea2 decode"}, "over cuDNN"),
    ("Flux VAE decode", "vae", {"case": "flux decode"}, "over cuDNN"),
    ("apply_rope", "ops", {"op": "apply_rope", "case": "Krea2"}, "speed-up"),
    ("rms_rope", "ops", {"op": "rms_rope", "case": "Krea2"}, "speed-up"),
    ("int8_linear", "ops", {"op": "int8_linear", "case": "Krea2, N 6144, K 6144"}, "speed-up"),
)


def stored(name: str) -> dict[str, Any]:
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text("utf-8"))


def main() -> None:
    values = [
        next(row[column] for row in stored(name)["rows"] if wanted.items() <= row.items())
        for _, name, wanted, column in BARS
    ]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    figure, axes = plt.subplots(figsize=(7, 2.4), layout="constrained")
    axes.bar_label(axes.barh([bar[0] for bar in BARS], values, color="#3572a5"), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel(f"Times as fast as the fastest stock choice, on an {stored('vae')['GPU']}")
    figure.savefig(ROOT / "docs" / "speed-ups.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
