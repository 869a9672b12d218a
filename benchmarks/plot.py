"""Draws docs/speed.svg from the tables in the first section of docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"two threads": "#1f5fa8", "one thread": "#9cc3e8"}


def main() -> None:
    section = (DOCS / "performance.md").read_text().split("\n## ")[1]
    rows = re.findall(r"^\| ([^|]+) \|.*?([\d.]+)\xd7 \| ([\d.]+)\xd7 \|", section, re.MULTILINE)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 0.9 + 0.26 * len(rows)), layout="constrained")
    for column, (label, colour) in enumerate(COLOURS.items()):
        places = [n + 0.38 * (column - 0.5) for n in range(len(rows))]
        axes.barh(places, [float(row[1 + column]) for row in rows], 0.38, color=colour, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="speed, as a multiple of the faster of ONNX Runtime and OpenVINO")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
