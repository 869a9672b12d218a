"""Counts the bytes of global memory, images included, that default kernels read for each multiply-add.

Usage: gpu_traffic.py [TARGET ...]

Oclgrind counts every load of every kernel of a layer, beside a schedule with one thread for each output. The layers
have their real sizes, since defaults depend on them, and Oclgrind is slow. So it runs a few blocks from all over each
grid, and their count is scaled to the whole. This says nothing of speed.
"""

import argparse
import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np

import tables
import tilewright as tw
from subgroup_shim import subgroups_in_local_memory
from tilewright.ir.kernel import Grid
from tilewright.runtime.device import KernelCall
from tilewright_opencl.dialect import OpenCLC
from tilewright_opencl.runtime import OpenCLDevice

BLOCKS = 4
WANTED = {"conv2d": 4, "dense": 4, "depthwise": 2}
# Channels, filters, the size of the map, the window and the stride; for dense, K, columns and rows.
LAYERS = [
    ("conv2d", 3, 32, 224, 3, 2),
    ("conv2d", 64, 64, 56, 3, 1),
    ("conv2d", 64, 128, 56, 3, 2),
    ("conv2d", 256, 256, 14, 3, 1),
    ("conv2d", 144, 24, 56, 1, 1),
    ("conv2d", 160, 960, 7, 1, 1),
    ("dense", 384, 384, 128, 1, 1),
    ("dense", 384, 1536, 32, 1, 1),
    ("depthwise", 144, 144, 56, 3, 1),
    ("depthwise", 96, 96, 112, 3, 2),
    ("depthwise", 960, 960, 7, 3, 1),
]


def layer(
    kind: str, channels: int, filters: int, size: int, window: int, stride: int, is_blocked: bool
) -> tuple[tw.Tensor, tw.Tensor, int]:
    """Its input, in the layout that it would have inside a model; its result; and its multiply-adds."""
    if kind == "dense":
        x = tw.placeholder((size, channels))
        return x, tw.ops.dense(x, tw.constant(np.ones((filters, channels), "float32"))), size * channels * filters
    groups = channels if kind == "depthwise" else 1
    wanted = "NCHW4c" if is_blocked else "NHWC"
    layout = "NCHW" if channels % 4 else wanted
    sizes = {"N": 1, "C": channels // 4 if "c" in layout else channels, "H": size, "W": size, "c": 4}
    x = tw.placeholder([sizes[letter] for letter in layout.replace("4", "")])
    w = tw.constant(np.ones((filters, channels // groups, window, window), "float32"))
    y = tw.ops.conv(
        x, w, stride=stride, padding=window // 2, groups=groups, layout=layout, weight_layout="OIHW", out_layout=wanted
    )
    return x, y, filters * (size // stride) ** 2 * channels // groups * window**2


def thread_per_output(y: tw.Tensor) -> tw.Schedule:
    s = tw.Schedule(y)
    for block in s.blocks[:-1]:
        s.compute_inline(block)
    product = s.output
    blocks, threads = s.split(s.fuse(*s.loops(product)[: y.ndim]), [None, 61])
    s.bind(blocks, "block.x")
    s.bind(threads, "thread.x")
    s.cache_write(product, "local", threads)
    return s


@contextlib.contextmanager
def sampling(scales: list[float]) -> Iterator[None]:
    """Launch only some blocks, and note for each launch how many each stands for."""
    position = OpenCLC.position
    prepared = OpenCLDevice._prepared

    def scattered(self: OpenCLC, axis: str, grid: Grid) -> str:
        if axis != "block.x":
            return position(self, axis, grid)
        return f"(get_group_id(0) + 1) * 2654435761ul % {grid.extent(axis)}"  # A prime, so that none comes twice.

    def fewer(self: OpenCLDevice, call: KernelCall) -> object:
        count = min(call.blocks[0], BLOCKS)
        scales.append(call.blocks[0] / count)
        return prepared(self, KernelCall(call.kernel, (count, *call.blocks[1:]), call.threads, call.arguments))

    with mock.patch.object(OpenCLC, "position", scattered), mock.patch.object(OpenCLDevice, "_prepared", fewer):
        yield


def printed_by(function: Callable[[], object]) -> str:
    sys.stdout.flush()
    with tempfile.TemporaryFile("w+") as file:
        saved = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            function()
        finally:
            os.dup2(saved, 1)
            os.close(saved)
        file.seek(0)
        return file.read()


def bytes_read(x: tw.Tensor, what: tw.Tensor | tw.Schedule, target: str) -> float:
    scales: list[float] = []
    with sampling(scales), subgroups_in_local_memory():
        kernel = tw.build([x], what, target, device="oclgrind")
        # Zeros are what the blocks that do not run leave too, so Winograd's guard finds no tile to redo.
        report = printed_by(lambda: kernel(np.zeros([int(str(size)) for size in x.shape], "float32")))
    total = 0.0
    for counts, scale in zip(report.replace(",", "").split("Instructions executed")[1:], scales, strict=True):
        sizes = [int(size) for size in re.findall(r"load (?:global|constant) \((\d+) bytes\)", counts)]
        sizes += [int(n) * int(lanes) * 4 for n, lanes in re.findall(r"(\d+) - call _Z\dvload(\d+)mPU3AS1", counts)]
        sizes += [int(n) * 16 for n in re.findall(r"(\d+) - call _Z11read_imagef", counts)]
        total += sum(sizes) * scale
    return total


def main() -> None:
    os.environ.update(OCLGRIND_INST_COUNTS="1", OCLGRIND_DATA_RACES="0")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["opencl", "mali", "intel_graphics", "adreno"])
    tables.add_options(parser)
    parser.set_defaults(hardware="Oclgrind")
    args = parser.parse_args()
    targets = args.targets
    table = tables.Table("Layer", "One thread per output", *targets)
    short = []
    for kind, *sizes in LAYERS:
        channels, filters, size, window, stride = sizes
        name = f"{kind} {channels} → {filters}, "
        name += f"{size} rows" if kind == "dense" else f"{size}², {window}²{'/2' * (stride - 1)}"
        x, y, products = layer(kind, channels, filters, size, window, stride, False)
        plain = bytes_read(x, thread_per_output(y), targets[0]) / products
        cells = []
        for target in targets:
            x, y, _ = layer(kind, channels, filters, size, window, stride, target == "adreno")
            ours = bytes_read(x, y, target) / products
            cells.append(f"{ours:.2f}")
            short += [f"{name} on {target}"] * (plain < WANTED[kind] * ours)
        table.add(name, f"{plain:.2f}", *cells)
        table.show()
    tables.record(table, args)
    if short:
        sys.exit(f"short of the aim: {'; '.join(short)}")


if __name__ == "__main__":
    main()
