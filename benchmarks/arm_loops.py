"""Reads the inner loops of arm_cpu's default kernels: their spills, and their rate in llvm-mca's model of a core.

Usage: arm_loops.py [--show] [PROCESSOR...]

Spills are counted in every loop of sums, those of edge tiles too. The rate is the full tile's: the share of the model's
peak, which is measured on a loop of nothing but independent multiply-adds. The model has no caches, so this is a bound
on the real speed and no measure of it.
"""

import argparse
import functools
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator

import llvmlite.binding as llvm
import numpy as np

import tables
import tilewright as tw
from tilewright.backends.cpu.llvm import machine
from tilewright.compiler.pipeline import compile_graph
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.options import Options

WANTED = 0.85
# Channels, filters, the size of the map, the window and the stride; for dense, K, columns and rows.
LAYERS = [
    ("conv2d", 3, 32, 224, 3, 2),
    ("conv2d", 3, 64, 224, 7, 2),
    ("conv2d", 64, 64, 56, 3, 1),
    ("conv2d", 64, 128, 56, 3, 2),
    ("conv2d", 512, 512, 7, 3, 1),
    ("conv2d", 144, 24, 56, 1, 1),
    ("conv2d", 160, 960, 7, 1, 1),
    ("conv2d", 1024, 256, 14, 1, 1),
    ("dense", 384, 384, 128, 1, 1),
    ("dense", 1536, 384, None, 1, 1),
    ("dense", 768, 3072, 197, 1, 1),
]
_PRODUCTS = {"fmla": "v{}.4s, v30.4s, v31.s[0]", "sdot": "v{}.4s, v30.16b, v31.4b[0]"}


def layer(kind: str, depth: int, filters: int, size: int | None, window: int, stride: int, dtype: str) -> tw.Graph:
    rows = size or tw.dim("rows")
    wide = "int32" if dtype == "int8" else None
    if kind == "dense":
        x = tw.placeholder((rows, depth), dtype)
        return tw.Graph([x], tw.ops.dense(x, tw.constant(np.ones((filters, depth), dtype)), out_dtype=wide))
    x = tw.placeholder((1, rows, rows, depth), dtype)
    w = np.ones((window, window, depth, filters), dtype)
    y = tw.ops.conv2d_nhwc(x, tw.constant(w), stride=stride, padding=window // 2, out_dtype=wide)
    return tw.Graph([x], tw.ops.relu(y))


def assembly(graph: tw.Graph, processor: str, triple: str = "aarch64-unknown-linux-gnu") -> str:
    artifact = compile_graph(graph, Options(f"arm_cpu:{processor}", 4, is_export=True))
    assert isinstance(artifact, Artifact)
    plain = machine.plain_machine(triple, is_for_jit=False)
    texts = []
    plain.set_asm_verbosity(True)
    for text in (text for name, text in artifact.code.items() if name.startswith("kernel")):
        with llvm.create_context() as context, machine.parse(text.decode(), plain, context) as module:
            machine.optimise_module(module, plain)
            texts.append(plain.emit_assembly(module))
    return "\n".join(texts)


def inner_loops(text: str) -> Iterator[list[str]]:
    """The instructions of each loop that is one basic block."""
    for label, block in re.findall(r"^(\.LBB\w+):.*\n((?:\s.*\n)*)", text, re.MULTILINE):
        lines = [line.strip() for line in block.splitlines() if re.match(r"\t\w", line)]
        if ends := [n for n, line in enumerate(lines) if line.split()[-1] == label]:
            yield [f"{label}:", *lines[: ends[0] + 1]]


def sum_loops(text: str, instruction: str) -> list[list[str]]:
    """The inner loops that multiply by a lane of data. Winograd's transforms and the epilogues have whole vectors."""
    return [loop for loop in inner_loops(text) if any(re.match(rf"{instruction}\s.*\[\d\]", line) for line in loop)]


def count(loop: list[str], *instructions: str) -> int:
    return sum(line.split()[0] in instructions for line in loop)


def spills(loop: list[str]) -> int:
    """A loop of sums has nothing to store, and nothing to load from the stack."""
    return sum(bool(re.search(r"^st|\[sp\b|Spill|Reload", line)) for line in loop)


def cycles(loop: list[str], processor: str) -> float:
    tool = shutil.which("llvm-mca-19") or shutil.which("llvm-mca")
    if tool is None:
        sys.exit("llvm-mca is not on the PATH; apt-get install llvm-19")
    command = [tool, "-mtriple=aarch64", f"-mcpu={processor}", "-iterations=200", "-all-views=false", "-summary-view"]
    report = subprocess.run(command, input="\n".join(loop), capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / 200


@functools.cache
def peak(instruction: str, processor: str) -> float:
    return 96 / cycles([f"{instruction} {_PRODUCTS[instruction].format(n % 24)}" for n in range(96)], processor)


def read_loops(processor: str, dtype: str, instruction: str, is_shown: bool) -> tuple[list[float], list[int]]:
    """For each layer, the share of the peak rate that its main loop reaches, and the spills in its loops of sums."""
    print(f"{processor} in {dtype}: the peak is {peak(instruction, processor):.2f} {instruction} a cycle")
    rates: list[float] = []
    spilled = []
    for kind, depth, filters, size, window, stride in LAYERS:
        name = f"{kind} {depth} → {filters}, "
        name += f"{size or 'open'} rows" if kind == "dense" else f"{size}², {window}²{'/2' * (stride - 1)}"
        loops = sum_loops(assembly(layer(kind, depth, filters, size, window, stride, dtype), processor), instruction)
        loop = max(loops, key=lambda loop: count(loop, instruction), default=[])
        products = count(loop, instruction)
        rates.append(products / cycles(loop, processor) / peak(instruction, processor) if products else 0)
        spilled.append(sum(map(spills, loops)))
        print(f"    {name:36}{products:3} in the loop {spilled[-1]:3} spills {rates[-1]:5.0%}", flush=True)
        if is_shown:
            print("\n".join(loop), file=sys.stderr)
    return rates, spilled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("processors", nargs="*", default=["neoverse-n1"])
    parser.add_argument("--show", action="store_true", help="print the loops")
    tables.add_options(parser)
    parser.set_defaults(hardware="llvm-mca's model of each core")
    args = parser.parse_args()
    table = tables.Table("Core", "Instruction", "Share of the peak rate", "Layers with spills", labels=2)
    short = []
    for processor in args.processors:
        has_sdot = processor not in ("cortex-a53", "cortex-a72")
        for dtype, instruction in [("float32", "fmla"), ("int8", "sdot")][: 2 if has_sdot else 1]:
            rates, spilled = read_loops(processor, dtype, instruction, args.show)
            table.add(processor, f"`{instruction}`", f"{min(rates):.0%} to {max(rates):.0%}", sum(map(bool, spilled)))
            if min(rates) < WANTED or any(spilled):
                short.append(f"{processor} in {dtype}")
    table.show()
    tables.record(table, args)
    if short:
        sys.exit(f"short of the aim: {'; '.join(short)}")


if __name__ == "__main__":
    main()
