"""Our distributions. As a script, it writes pip constraints that pin each dependency at its lower bound."""

import itertools
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
FOLDERS = {"core": "."} | {name: f"plugins/{name}" for name in PLUGINS}


def project(name):
    return tomllib.loads((ROOT / FOLDERS[name] / "pyproject.toml").read_text())["project"]


def requirements(name):
    """With those of every extra."""
    return [*project(name)["dependencies"], *itertools.chain(*project(name).get("optional-dependencies", {}).values())]


if __name__ == "__main__":
    pins = {each.replace(">=", "==") for name in FOLDERS for each in requirements(name) if ">=" in each}
    Path(sys.argv[1]).write_text("".join(f"{pin}\n" for pin in sorted(pins)))
