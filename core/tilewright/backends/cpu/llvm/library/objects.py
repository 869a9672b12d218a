"""Many modules as one object file that needs only the C library, and a shared library of that."""

import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.backends.cpu.llvm.builtins import emit_builtins
from tilewright.backends.cpu.llvm.library import features
from tilewright.backends.cpu.llvm.machine import optimise_module, parse, plain_machine
from tilewright.errors import Error
from tilewright.target import Target
from tilewright.target.extensions import family

_CROSS_LINKERS = {"aarch64": "aarch64-linux-gnu-ld", "arm": "arm-linux-gnueabihf-ld", "x86_64": "x86_64-linux-gnu-ld"}


def renamed(text: str, old: str, new: str, target: Target) -> str:
    """Return a module in which one function has another name."""
    with (
        llvm.create_context() as context,
        parse(text, plain_machine(target.triple, is_for_jit=False), context) as module,
    ):
        module.get_function(old).name = new
        return str(module)


def one_object(modules: Iterable[str], public: Collection[str], target: Target) -> bytes:
    """Only kernels may use the processor's extensions, so that the other modules can call `tw_missing` first.

    Every name that is not `public` is private to the object, so that two of them link into one program.
    """
    machine = plain_machine(target.triple, is_for_jit=False)
    llvm.initialize_native_asmparser()
    with llvm.create_context() as context, parse(features.emit_check(target), machine, context) as module:
        for text in (*modules, emit_builtins(target)):
            module.link_in(parse(text, machine, context))
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name not in (*public, "llvm.global_dtors"):
                value.linkage = "internal"
        module.verify()
        optimise_module(module, machine)
        return bytes(machine.emit_object(module))


def find_linker(target: Target) -> str:
    """lld links for any processor, and the system's own tools for this one."""
    is_native = family(target.triple) == family(llvm.get_process_triple())
    names = ("cc", "ld.lld", "ld") if is_native else ("ld.lld", _CROSS_LINKERS[family(target.triple)])
    linker = next(filter(None, map(shutil.which, names)), None)
    if linker is None:
        raise Error(f"a linker is needed, and none of {', '.join(names)} is on the PATH; apt-get install lld")
    return linker


def shared_library(code: bytes, linker: str) -> bytes:
    """It names no C library, so an older one serves."""
    flags = ["-nostdlib"] if linker.endswith("/cc") else []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.o").write_bytes(code)
        command = [linker, "-shared", *flags, "model.o", "-o", "model.so"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Error(f"{linker} failed; repair it, or put another first on the PATH. Its log: {done.stderr[:2000]}")
        return Path(folder, "model.so").read_bytes()
