"""For a code generator whose language is of the C family."""

from tilewright.codegen.c import Dialect, LoopFacts, print_kernel

__all__ = ["Dialect", "LoopFacts", "print_kernel"]
