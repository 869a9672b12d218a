"""Registers the `opencl` target, which uses the core's `gpu` templates as they are."""

import tilewright as tw
from tilewright_opencl.backend import opencl_backend
from tilewright_opencl.target import OpenCLTarget

TILEWRIGHT_INTERFACE = 2

OPENCL = OpenCLTarget(name="opencl", keys=("opencl", "gpu"), shared_bytes=32 << 10, compute_units=16, registers=96)


@tw.hookimpl
def tilewright_register(registry: tw.Registry) -> None:
    registry.add_backend(opencl_backend(OPENCL, "any OpenCL 1.2 device, with the general GPU templates"))
