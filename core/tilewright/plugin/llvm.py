"""For a code generator that goes through LLVM."""

from tilewright.codegen.llvm import LLVMCodegen
from tilewright.codegen.llvm.builder import Builder, Value
from tilewright.codegen.llvm.intrinsic import VectorIntrinsic
from tilewright.codegen.llvm.machine import compile_module

__all__ = ["Builder", "LLVMCodegen", "Value", "VectorIntrinsic", "compile_module"]
