"""For a `tw.Backend`: the description of its machine, and its code generator."""

import typing as _typing

from tilewright.dispatch.backend import Codegen, Finding
from tilewright.runtime.options import Options

__all__ = ["Codegen", "Finding", "GPUTarget", "Options"]

if _typing.TYPE_CHECKING:
    from tilewright.backends.gpu.target import GPUTarget
else:

    def __getattr__(name):
        """`GPUTarget` is imported when it is first used, so that a CPU's plugin loads nothing of the GPUs."""
        if name != "GPUTarget":
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        from tilewright.backends.gpu.target import GPUTarget

        return GPUTarget
