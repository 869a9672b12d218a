"""Registers the `adreno` target."""

import tilewright as tw
from tilewright_adreno.textures import AdrenoTarget
from tilewright_opencl.api import opencl_backend

TILEWRIGHT_INTERFACE = 2
TILEWRIGHT_REQUIRES = ("opencl",)

ADRENO = AdrenoTarget(
    name="adreno",
    keys=("adreno", "opencl", "gpu"),
    vendor="Adreno",
    max_threads=256,
    max_extents=(256, 256, 256),
    shared_bytes=32 << 10,
    compute_units=2,
    simd_width=64,
    registers=72,
)


@tw.hookimpl
def tilewright_register(registry: tw.Registry) -> None:
    registry.add_backend(opencl_backend(ADRENO, "Qualcomm Adreno GPUs, through OpenCL with textures"))
    registry.add_templates_lazily("adreno", _templates)


def _templates() -> list[type[tw.Template] | type[tw.Rule]]:
    from tilewright_adreno import rule, templates

    return [
        rule.Conv2d,
        templates.Blocked,
        templates.Depthwise,
        templates.Dense,
        *templates.Pool.for_ops("max_pool", "avg_pool"),
    ]
