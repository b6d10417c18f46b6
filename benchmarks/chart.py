"""Draws each whole job's speed as a multiple of eager's."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def draw(speeds: dict[str, float], path: Path) -> None:
    figure = Figure(figsize=(8, 0.8 + 0.22 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    names = sorted(speeds, key=speeds.__getitem__, reverse=True)
    bars = axes.barh(names, [speeds[name] for name in names], 0.6, color="#1f6fb4")
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.set_xlabel("speed in a fusion block on the CPU, as a multiple of eager PyTorch's")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "npufuse"}):
        figure.savefig(path, metadata={"Date": None})
