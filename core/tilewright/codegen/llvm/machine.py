"""Has LLVM turn IR text into an object file.

Run as a script, it does so for a parent process. It imports nothing of ours, so that it then starts quickly.
"""

import functools
import json
import struct
import sys
from collections.abc import Sequence
from typing import IO

import llvmlite.binding as llvm

Processor = Sequence[str]
"""A triple, a processor's name, and its features joined by commas."""


@functools.cache
def _machine(triple: str, model: str, features: str, level: int) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(model, features, opt=level, jit=True)


def compile_module(text: str, processor: Processor, *, optimise: bool = True) -> bytes:
    machine = _machine(*processor, 2 if optimise else 0)
    header = f'target triple = "{processor[0]}"\ntarget datalayout = "{machine.target_data}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
        module.verify()
        if optimise:
            optimise_module(module, machine)
        return bytes(machine.emit_object(module))


def optimise_module(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """The emitter has already vectorised, unrolled, hoisted and shared, so LLVM's optimiser only makes SSA values."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def send(stream: IO[bytes], message: bytes) -> None:
    stream.write(struct.pack("<Q", len(message)) + message)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes:
    if len(header := stream.read(8)) == 8:
        (size,) = struct.unpack("<Q", header)
        if size < 1 << 31 and len(message := stream.read(size)) == size:
            return message
    raise EOFError


if __name__ == "__main__":
    while True:
        send(sys.stdout.buffer, compile_module(*json.loads(receive(sys.stdin.buffer))))
