"""For a code generator that goes through LLVM."""

from tilewright.backends.cpu.llvm import LLVMCodegen
from tilewright.backends.cpu.llvm.builder import Builder, Value
from tilewright.backends.cpu.llvm.intrinsic import VectorIntrinsic
from tilewright.backends.cpu.llvm.machine import compile_module

__all__ = ["Builder", "LLVMCodegen", "Value", "VectorIntrinsic", "compile_module"]
