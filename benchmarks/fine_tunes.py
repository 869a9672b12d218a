"""Time the compile of a model from an empty cache, and then that of the same graph with other weights.

Usage: fine_tunes.py MODEL.onnx... [--threads 2]

Each compile has a process of its own, and is timed from importing tilewright until the model is ready to run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import tables

COMPILE = """
import sys, time, numpy
start = time.perf_counter()
import tilewright as tw
labels = []
tw.compile(sys.argv[1], threads=int(sys.argv[2]), progress=lambda done, total, what: labels.append(what))
print(time.perf_counter() - start, labels.index("weights") - 1 if labels else 0)
"""


def write_fine_tune(source: Path, path: Path) -> None:
    """Save the model with a little noise on each float32 weight of two axes or more."""
    model = onnx.load(source)
    rng = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
            values = numpy_helper.to_array(tensor)
            noise = rng.standard_normal(values.shape, np.float32) / 100
            tensor.CopyFrom(numpy_helper.from_array(values * (1 + noise), tensor.name))
    onnx.save(model, path)


def compile_in_new_process(path: Path, threads: int, cache: Path) -> tuple[float, int]:
    """The seconds that a compile takes, and the number of kernels that it builds."""
    command = [sys.executable, "-c", COMPILE, str(path), str(threads)]
    env = {**os.environ, "TILEWRIGHT_CACHE_DIR": str(cache)}
    seconds, kernels = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.split()
    return float(seconds), int(kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    tables.add_options(parser)
    args = parser.parse_args()
    table = tables.Table("Model", "Empty cache, s", "Kernels built", "Fine-tune, s", "Kernels built again", "Warm, s")
    for model in args.models:
        with tempfile.TemporaryDirectory() as folder:
            fine_tune = Path(folder, "fine_tune.onnx")
            write_fine_tune(model, fine_tune)
            cache = Path(folder, "cache")
            cold, built = compile_in_new_process(model, args.threads, cache)
            tuned, built_again = compile_in_new_process(fine_tune, args.threads, cache)
            warm, _ = compile_in_new_process(fine_tune, args.threads, cache)
        table.add(model.stem, f"{cold:.2f}", str(built), f"{tuned:.2f}", str(built_again), f"{warm:.2f}")
        table.show()
    tables.record(table, args)


if __name__ == "__main__":
    main()
