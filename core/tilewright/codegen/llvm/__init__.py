"""Machine code for CPUs, by way of LLVM IR written as text."""

from collections.abc import Iterable

from tilewright.codegen.llvm.entry import emit_entry
from tilewright.codegen.llvm.machine import Processor, compile_module
from tilewright.codegen.llvm.pool import emit_pool
from tilewright.codegen.llvm.statements import emit_kernel
from tilewright.codegen.llvm.workers import compile_modules
from tilewright.ir.kernel import FlatKernel
from tilewright.runtime import abi
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.plan import Plan
from tilewright.target import Target

__all__ = ["LLVMCodegen"]


class LLVMCodegen:
    loader = "tilewright.runtime.native:NativeExecutable"

    def compile(self, kernels: Iterable[FlatKernel], count: int, target: Target) -> list[bytes]:
        if target.is_export:  # They will be compiled together, by `package`.
            return [emit_kernel(kernel).encode() for kernel in kernels]
        return compile_modules(map(emit_kernel, kernels), count, _processor(target), target.threads)

    def link(self, plan: Plan, kernels: dict[str, bytes], target: Target) -> dict[str, bytes]:
        texts = {abi.ENTRY: emit_entry(plan), abi.POOL_OBJECT: emit_pool(target)}
        if target.is_export:
            return kernels | {name: text.encode() for name, text in texts.items()}
        return kernels | {
            name: compile_module(text, _processor(target), optimise=False) for name, text in texts.items()
        }

    def package(self, artifact: Artifact, name: str, target: Target) -> dict[str, bytes]:
        from tilewright.codegen.llvm.library import package

        return package(artifact, name, target)


def _processor(target: Target) -> Processor:
    return target.triple, target.model, ",".join(target.features)
