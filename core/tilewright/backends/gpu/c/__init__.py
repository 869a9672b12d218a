"""Prints a device's flat kernels in any language of the C family. A plugin supplies the `Dialect`."""

from tilewright.backends.gpu.c.dialect import Dialect
from tilewright.backends.gpu.c.loops import LoopFacts
from tilewright.backends.gpu.c.statements import print_kernel

__all__ = ["Dialect", "LoopFacts", "print_kernel"]
