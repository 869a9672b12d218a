"""Registers the `intel_graphics` target."""

import tilewright as tw
from tilewright_opencl.api import OpenCLTarget, opencl_backend

TILEWRIGHT_INTERFACE = 2
TILEWRIGHT_REQUIRES = ("opencl",)

INTEL_GRAPHICS = OpenCLTarget(
    name="intel_graphics",
    keys=("intel_graphics", "opencl", "gpu"),
    vendor="Intel",
    max_threads=256,
    max_extents=(256, 256, 256),
    shared_bytes=64 << 10,
    compute_units=48,
    simd_width=16,
    subgroup_sizes=(8, 16),
    registers=56,  # 128 registers of 32 bytes, over 16 lanes, less the thread's own.
)


@tw.hookimpl
def tilewright_register(registry: tw.Registry) -> None:
    registry.add_backend(opencl_backend(INTEL_GRAPHICS, "Intel GPUs, through OpenCL with sub-groups"))
    registry.add_templates_lazily("intel_graphics", _templates)


def _templates() -> list[type[tw.Template]]:
    from tilewright_intel_graphics.depthwise import Depthwise
    from tilewright_intel_graphics.subgroups import Subgroups

    return [Depthwise, *Subgroups.for_ops("conv2d", "dense")]
