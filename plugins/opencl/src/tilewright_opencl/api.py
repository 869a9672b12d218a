"""All that a plugin which builds on this one may import from it."""

from tilewright_opencl.backend import opencl_backend
from tilewright_opencl.dialect import OpenCLC
from tilewright_opencl.target import OpenCLTarget

__all__ = ["OpenCLC", "OpenCLTarget", "opencl_backend"]
