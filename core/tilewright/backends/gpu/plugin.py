"""The templates and rules that any GPU can use. Plugins add the targets, and build their own templates from these."""

from tilewright.backends.gpu.templates import int8, pool, rows, rules, serial, stencil, steps, tiled, vector
from tilewright.dispatch.plugins import hookimpl
from tilewright.dispatch.registry import Registry

TILEWRIGHT_INTERFACE = 1


@hookimpl
def tilewright_register(registry: Registry) -> None:
    plain, grouped, depthwise = ([f"{kind}conv{rank}d" for rank in (1, 2, 3)] for kind in ("", "group_", "depthwise_"))
    registry.add_templates(*tiled.Tiled.for_ops(*plain, *grouped, "deformable_conv2d", "dense", "batch_matmul"))
    registry.add_templates(*int8.Int8.for_ops("conv2d", "group_conv2d"), int8.NarrowInt8, vector.Vector)
    registry.add_templates(*stencil.Stencil.for_ops(*depthwise), *stencil.Narrow.for_ops(*grouped))
    registry.add_templates(*pool.Pool.for_ops("max_pool", "avg_pool"))
    registry.add_templates(rules.Elementwise, rules.Reduction, rows.Rows, steps.Steps, serial.Loops, serial.Steps)
