"""Has LLVM turn IR text into an object file.

Run as a script, it does so for a parent process. It imports nothing of ours, so that it then starts quickly.
"""

import functools
import json
import struct
import sys
from typing import IO

import llvmlite.binding as llvm


@functools.cache
def plain_machine(triple: str, level: int = 2, *, is_for_jit: bool = True) -> llvm.TargetMachine:
    """The baseline processor of a family. Each function's attributes say which extensions it may use."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = "-neon,-d32,+vfp3d16" if triple.startswith("armv7") else ""
    options = {"jit": True} if is_for_jit else {"reloc": "pic", "codemodel": "small"}
    return llvm.Target.from_triple(triple).create_target_machine("", features, opt=level, **options)


def parse(text: str, machine: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    return llvm.parse_assembly(header + text, context)


def compile_module(text: str, triple: str, *, optimise: bool = True) -> bytes:
    machine = plain_machine(triple, 2 if optimise else 0)
    with llvm.create_context() as context, parse(text, machine, context) as module:
        module.verify()
        if optimise:
            optimise_module(module, machine)
        return bytes(machine.emit_object(module))


def assembly_of(text: str, triple: str) -> str:
    """The assembly of the object file that `compile_module` makes, for people to read."""
    machine = plain_machine(triple, 2)
    machine.set_asm_verbosity(True)
    with llvm.create_context() as context, parse(text, machine, context) as module:
        optimise_module(module, machine)
        return str(machine.emit_assembly(module))


def optimise_module(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """The emitter has already vectorised, unrolled, hoisted and shared, so LLVM's optimiser only makes SSA values."""
    _passes().run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


@functools.cache
def _passes() -> llvm.ModulePassManager:
    """The pass manager. One serves every module, since llvmlite never frees a pass manager."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    return passes


def send(stream: IO[bytes], message: bytes) -> None:
    """Write a message to a pipe, with its length in front."""
    stream.write(struct.pack("<Q", len(message)) + message)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes:
    """Read a message that `send` wrote. It raises `EOFError` if the pipe has closed or the message is damaged."""
    if len(header := stream.read(8)) == 8:
        (size,) = struct.unpack("<Q", header)
        if size < 1 << 31 and len(message := stream.read(size)) == size:
            return message
    raise EOFError


if __name__ == "__main__":
    while True:
        send(sys.stdout.buffer, compile_module(*json.loads(receive(sys.stdin.buffer))))
