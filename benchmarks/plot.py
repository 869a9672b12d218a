"""Draws docs/speed.svg from the races that docs/performance.md records for two threads."""

import matplotlib.pyplot as plt

import tables

RACES = {
    "race": ("five main models", "#1f5fa8"),
    "race-sizes": ("other sizes", "#9cc3e8"),
    "race-narrow": ("int8 and float16", "#d98324"),
    "race-families": ("other families", "#5a9367"),
}
"""The label and the colour of each table's bars."""


def main() -> None:
    races = {name: tables.read(name) for name in RACES}
    models = [row["Model"] for rows in races.values() for row in rows if row["Error"]]  # A mean has no error.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 0.9 + 0.2 * len(models)), layout="constrained")
    drawn = 0
    for name, (label, colour) in RACES.items():
        speeds = [float(row["Speed"].removesuffix(tables.TIMES)) for row in races[name] if row["Error"]]
        axes.barh(range(drawn, drawn + len(speeds)), speeds, 0.7, color=colour, label=label)
        drawn += len(speeds)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(models)), models)
    axes.set(ylim=(len(models) - 0.4, -0.6), xlabel="speed, as a multiple of the faster of ONNX Runtime and OpenVINO")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(RACES), frameon=False)
    figure.savefig(tables.PAGE.with_name("speed.svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
