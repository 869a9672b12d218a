"""Many modules as one object file that needs only the C library, and a shared library of that."""

import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.codegen.llvm.library import features
from tilewright.codegen.llvm.library.builtins import emit_builtins
from tilewright.codegen.llvm.machine import optimise_module
from tilewright.errors import Error
from tilewright.target import Target

_LINKERS = ("cc", "ld.lld", "ld")


def one_object(plain: Iterable[str], kernels: Iterable[str], public: Collection[str], target: Target) -> bytes:
    """Only `kernels` may use the processor's extensions, so that the `plain` modules can call `tw_missing` first.

    Every name that is not `public` is private to the object, so that two of them link into one program.
    """
    needed = features.checkable(target)
    attributes = f'"target-features"="{",".join(f"+{feature}" for feature in needed)}" "tune-cpu"="{target.model}"'
    texts = [*plain, *(text.replace("attributes #0 = {", f"attributes #0 = {{ {attributes}") for text in kernels)]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(opt=2, reloc="pic", codemodel="small")
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + features.emit_check(needed), context) as module:
        for text in (*texts, emit_builtins(target)):
            module.link_in(llvm.parse_assembly(header + text, context))
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name not in public:
                value.linkage = "internal"
        module.verify()
        optimise_module(module, machine)
        return bytes(machine.emit_object(module))


def find_linker(target: Target) -> str:
    linker = next(filter(None, map(shutil.which, _LINKERS)), None)
    if linker is None:
        raise Error(f"an export needs a linker, and none of {', '.join(_LINKERS)} is on the PATH; apt-get install lld")
    return linker


def shared_library(code: bytes, linker: str) -> bytes:
    """It can never be unloaded, since its threads never end."""
    flags = ["-pthread", "-Wl,-z,nodelete"] if linker.endswith("/cc") else ["-z", "nodelete"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.o").write_bytes(code)
        command = [linker, "-shared", *flags, "model.o", "-o", "model.so"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Error(f"{linker} failed; repair it, or put another first on the PATH. Its log: {done.stderr[:2000]}")
        return Path(folder, "model.so").read_bytes()
