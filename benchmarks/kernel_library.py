"""Time a kernel library's 3x3 convolution, whose sizes are arguments, against builds for each size.

Usage: kernel_library.py [TARGET [THREADS]]

"fixed" is the same variant built for one size. "constant" also knows the weights, so it packs them while compiling,
and may use Winograd's method.
All run in one process, in alternating bursts. A burst counts for its best run, and a ratio is the median over rounds.
"""

import argparse
import ctypes
import functools
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tables
import tilewright as tw
from tilewright.tools.kernel_library import read_spec

SPEC = {"variant": [{"op": "conv2d", "window": 3, "pads": 1, "bias": True, "activation": "relu"}]}
SIZES = [(1, 3, 224, 224, 32), (1, 64, 56, 56, 64), (1, 128, 28, 28, 128), (1, 256, 14, 14, 256), (1, 512, 7, 7, 512)]
SIZES += [(4, 128, 28, 28, 128), (1, 61, 37, 53, 67)]
ROUNDS = 11


def burst(run: Callable[[], object]) -> float:
    times: list[float] = []
    end = time.perf_counter() + 0.03
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def load(target: str, threads: int) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        archive, *_ = tw.export_kernels(SPEC, folder, target, threads=threads)
        whole = ["-Wl,--whole-archive", str(archive), "-Wl,--no-whole-archive"]
        shared = str(Path(folder, "kernels.so"))
        subprocess.run(["cc", "-shared", *whole, "-pthread", "-o", shared], check=True)
        library = ctypes.CDLL(shared)
    library.kernels_at.restype = ctypes.c_void_p
    return library


def compare(table: tables.Table, library: ctypes.CDLL, sizes: tuple[int, ...], target: str, threads: int) -> None:
    (variant,) = read_spec(SPEC)
    batch, channels, height, width, filters = sizes
    shapes = sizes[:4], (filters, channels, 3, 3), (filters,), (batch, filters, height, width)
    rng = np.random.default_rng(0)
    x, w, bias, y = (rng.standard_normal(shape, np.float32) for shape in shapes)

    start = ctypes.c_void_p(library.kernels_at(0)), (ctypes.c_int64 * 5)(*sizes)
    needed = ctypes.c_int64()
    assert library.kernels_workspace(*start, threads, ctypes.byref(needed)) == 0
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in (x, w, bias, y, np.empty(needed.value, np.uint8))]
    runs = [functools.partial(library.kernels_run, *start, *pointers, needed, threads)]
    assert runs[0]() == 0
    for weights, arrays in ((None, (x, w, bias)), (tw.constant(w), (x, bias))):
        graph = variant.graph(sizes, weights)
        kernel = tw.build([*graph.inputs.values()], graph.outputs["output"], target, threads=threads)
        np.testing.assert_allclose(kernel(*arrays), y, atol=1e-2)
        runs.append(functools.partial(kernel, *arrays, out=y))

    rounds = np.array([[burst(run) for run in runs] for _ in range(ROUNDS)])
    speeds = np.median(rounds[:, 1:] / rounds[:, :1], axis=0)
    shape = f" {tables.TIMES} ".join(map(str, sizes[:4]))
    table.add(f"{shape}, {filters}", tables.figure(1e3 * np.median(rounds[:, 0])), *(f"{x:.0%}" for x in speeds))
    table.show()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default="cpu")
    parser.add_argument("threads", nargs="?", type=int, default=1)
    tables.add_options(parser)
    args = parser.parse_args()
    library = load(args.target, args.threads)
    table = tables.Table("Input, and filters", "Library, ms", "Of the fixed build's speed", "Of the constant build's")
    for sizes in SIZES:
        compare(table, library, sizes, args.target, args.threads)
    tables.record(table, args, threads=args.threads)


if __name__ == "__main__":
    main()
