"""Fails if modules import each other in a cycle. Imports inside functions and under TYPE_CHECKING count too.

The lint step runs this. import-linter holds packages to their layers, but its check for cycles among siblings does not
see one that passes through a package's own `__init__.py`.
"""

import graphlib
import sys
import tomllib
from pathlib import Path

import grimp


def main() -> None:
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    graph = grimp.build_graph(*settings["tool"]["importlinter"]["root_packages"], cache_dir=None)
    importers = {module: graph.find_modules_that_directly_import(module) for module in sorted(graph.modules)}
    try:
        graphlib.TopologicalSorter(importers).prepare()
    except graphlib.CycleError as problem:
        cycle = " imports ".join(problem.args[1])
        sys.exit(f"import cycle: {cycle}. Move what they share into a module of its own, below them.")
    print(f"No import cycle among {len(graph.modules)} modules.")


if __name__ == "__main__":
    main()
