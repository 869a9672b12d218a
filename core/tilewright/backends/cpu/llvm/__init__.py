"""Machine code for CPUs, by way of LLVM IR written as text."""

from collections.abc import Iterable

from tilewright.backends.cpu.llvm.builtins import emit_builtins
from tilewright.backends.cpu.llvm.entry import emit_plan
from tilewright.backends.cpu.llvm.machine import assembly_of, compile_module
from tilewright.backends.cpu.llvm.pool import emit_pool
from tilewright.backends.cpu.llvm.statements import emit_kernel
from tilewright.backends.cpu.llvm.workers import compile_modules
from tilewright.dispatch.backend import Codegen
from tilewright.ir.kernel import FlatKernel
from tilewright.runtime import abi
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.plan import Plan
from tilewright.target import Target
from tilewright.target.extensions import family

__all__ = ["LLVMCodegen"]

_LONG_SYMBOL = "kernel".ljust(63, "_")
"""Every kernel is compiled under this name, which leaves room in its object file for any other."""


def _padded(name: str) -> bytes:
    assert len(name) <= len(_LONG_SYMBOL)
    return name.encode().ljust(len(_LONG_SYMBOL) + 1, b"\0")


class LLVMCodegen(Codegen):
    loader = "tilewright.runtime.native:NativeExecutable"

    def compile(self, kernels: Iterable[FlatKernel], count: int, target: Target) -> list[bytes]:
        if target.is_export:  # They will be compiled together, by `package`.
            return [emit_kernel(kernel, target).encode() for kernel in kernels]
        names = []

        def text_of(kernel: FlatKernel) -> str:
            names.append(kernel.name)
            return emit_kernel(kernel, target, _LONG_SYMBOL)

        objects = compile_modules(map(text_of, kernels), count, target.triple, target.threads)
        return [self.renamed(code, _LONG_SYMBOL, name) for code, name in zip(objects, names, strict=True)]

    def renamed(self, code: bytes, old: str, new: str) -> bytes:
        """Overwrite the name in the object file's table of strings, which comes after its code and constants."""
        before, found, after = code.rpartition(_padded(old))
        assert found, f"the object file has no symbol '{old}'"
        return before + _padded(new) + after

    def link(self, plan: Plan, kernels: dict[str, bytes], target: Target) -> dict[str, bytes]:
        if target.is_export:  # The Plan is compiled with the functions that call it, by `package`.
            return kernels | {abi.POOL_OBJECT: emit_pool(target).encode()}
        texts = {abi.ENTRY: emit_plan(plan, target), abi.POOL_OBJECT: emit_pool(target)}
        code = kernels | {name: compile_module(text, target.triple, optimise=False) for name, text in texts.items()}
        if family(target.triple) == "arm":
            code["builtins"] = compile_module(emit_builtins(target), target.triple)
        return code

    def source(self, kernel: FlatKernel, target: Target) -> str:
        return emit_kernel(kernel, target)

    def assembly(self, kernel: FlatKernel, target: Target) -> str:
        return assembly_of(emit_kernel(kernel, target), target.triple)

    def package(self, artifact: Artifact, name: str, target: Target) -> dict[str, bytes]:
        from tilewright.backends.cpu.llvm.library import package

        return package(artifact, name, target)
