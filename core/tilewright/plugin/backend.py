"""For a `tw.Backend`: the description of its machine, and its code generator."""

from tilewright.dispatch.backend import Codegen, Finding
from tilewright.runtime.options import Options
from tilewright.target import GPUTarget

__all__ = ["Codegen", "Finding", "GPUTarget", "Options"]
