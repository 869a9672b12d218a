"""Prints a device's flat kernels in any language of the C family. A plugin supplies the `Dialect`."""

from tilewright.codegen.c.dialect import Dialect
from tilewright.codegen.c.loops import LoopFacts
from tilewright.codegen.c.statements import print_kernel

__all__ = ["Dialect", "LoopFacts", "print_kernel"]
