"""Compile families of graphs with n and with 10n nodes, and print the ratio of the processor times. Linear is 10.

Usage: compile_scaling.py [FAMILY...] [--nodes 100] [--target cpu] [--device NAME] [--stage compile|cached|export]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import tables
import tilewright as tw
from growing_graphs import FAMILIES, build


def processor_seconds() -> float:
    """The processor time of this process, and of the children that it has waited for."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def measure(name: str, layers: int, args: argparse.Namespace) -> tuple[int, float]:
    """The number of nodes, and the seconds that the stage takes."""
    model = build(name, layers)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE_DIR"] = f"{folder}/cache"
        path = Path(folder, "model.onnx")
        path.write_bytes(model.SerializeToString())
        if args.stage == "cached":
            tw.compile(path, args.target, threads=1, device=args.device)
        start = processor_seconds()
        if args.stage == "export":
            tw.export(path, f"{folder}/export", args.target, threads=1, device=args.device)
            tw.load(f"{folder}/export", device=args.device)
        else:
            tw.compile(path, args.target, threads=1, device=args.device)
        return len(model.graph.node), processor_seconds() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--nodes", type=int, default=100)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--device")
    parser.add_argument("--stage", choices=["compile", "cached", "export"], default="compile")
    tables.add_options(parser)
    args = parser.parse_args()
    table = tables.Table("Family", "Nodes", "Smaller graph, s", "Larger graph, s", "Ratio")
    measure("diamonds", 1, args)  # The first compile pays for imports.
    for name in args.families or FAMILIES:
        per_layer = len(build(name, 2).graph.node) - len(build(name, 1).graph.node)
        layers = max(args.nodes // per_layer, 1)
        few, short = measure(name, layers, args)
        many, long = measure(name, 10 * layers, args)
        table.add(f"`{name}`", f"{few:,} and {many:,}", f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}")
        table.show()
    tables.record(table, args)


if __name__ == "__main__":
    main()
