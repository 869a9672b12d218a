"""For a `tw.Backend`: the description of its machine, and its code generator."""

from tilewright.backends.gpu.target import GPUTarget
from tilewright.dispatch.backend import Codegen, Finding
from tilewright.runtime.options import Options

__all__ = ["Codegen", "Finding", "GPUTarget", "Options"]
