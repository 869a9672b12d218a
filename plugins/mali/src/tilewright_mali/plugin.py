"""Registers the `mali` target."""

import tilewright as tw
from tilewright_opencl.api import OpenCLTarget, opencl_backend

TILEWRIGHT_INTERFACE = 2
TILEWRIGHT_REQUIRES = ("opencl",)

MALI = OpenCLTarget(
    name="mali",
    keys=("mali", "opencl", "gpu"),
    vendor="Mali",
    max_threads=256,
    max_extents=(256, 256, 256),
    shared_bytes=32 << 10,
    compute_units=8,
    simd_width=16,
    registers=64,
)


@tw.hookimpl
def tilewright_register(registry: tw.Registry) -> None:
    registry.add_backend(opencl_backend(MALI, "Arm Mali GPUs, through OpenCL"))
    registry.add_templates_lazily("mali", _templates)


def _templates() -> list[type[tw.Template]]:
    from tilewright_mali import templates, winograd

    return [templates.Depthwise, templates.Dense, templates.SpatialPack, winograd.Winograd]
