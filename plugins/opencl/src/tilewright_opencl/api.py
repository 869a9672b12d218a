"""All that a plugin which builds on this one may import from it."""

import typing as _typing

from tilewright_opencl.backend import opencl_backend
from tilewright_opencl.target import OpenCLTarget

if _typing.TYPE_CHECKING:
    from tilewright_opencl.dialect import OpenCLC
else:

    def __getattr__(name):
        """`OpenCLC` is imported when it is first used, so that registering a target does not load the C printer."""
        if name != "OpenCLC":
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        from tilewright_opencl.dialect import OpenCLC

        return OpenCLC


__all__ = ["OpenCLC", "OpenCLTarget", "opencl_backend"]
