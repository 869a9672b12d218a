"""Machine code for CPUs, by way of LLVM IR written as text."""

from tilewright.codegen.llvm.entry import emit_entry
from tilewright.codegen.llvm.machine import compile_module
from tilewright.codegen.llvm.pool import emit_pool
from tilewright.codegen.llvm.statements import emit_kernel
from tilewright.ir.kernel import FlatKernel
from tilewright.runtime import abi
from tilewright.runtime.plan import Plan
from tilewright.target import Target

__all__ = ["LLVMCodegen"]


class LLVMCodegen:
    loader = "tilewright.runtime.native:NativeExecutable"

    def source(self, kernel: FlatKernel, target: Target) -> str:
        return emit_kernel(kernel)

    def compile(self, source: str, target: Target) -> bytes:
        return compile_module(source, target)

    def link(self, plan: Plan, kernels: dict[str, bytes], target: Target) -> dict[str, bytes]:
        entry, pool = (compile_module(text, target, optimise=False) for text in (emit_entry(plan), emit_pool(target)))
        return {**kernels, abi.ENTRY: entry, abi.POOL_OBJECT: pool}
