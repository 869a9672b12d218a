"""For a code generator whose language is of the C family."""

from tilewright.backends.gpu.c import Dialect, LoopFacts, print_kernel

__all__ = ["Dialect", "LoopFacts", "print_kernel"]
