"""The templates and rules that any GPU can use. Plugins add the targets, and build their own templates from these.

They are imported only when a target with the key `gpu` or `serial` is first used, so a CPU compile loads none of them.
"""

from tilewright.dispatch.plugins import hookimpl
from tilewright.dispatch.registry import Registry
from tilewright.dispatch.template import Rule, Template

TILEWRIGHT_INTERFACE = 2


@hookimpl
def tilewright_register(registry: Registry) -> None:
    registry.add_templates_lazily("gpu", _gpu_templates)
    registry.add_templates_lazily("serial", _serial_rules)


def _gpu_templates() -> list[type[Template] | type[Rule]]:
    from tilewright.backends.gpu.templates import int8, pool, rows, rules, scan, stencil, steps, tiled, vector

    plain, grouped, depthwise = ([f"{kind}conv{rank}d" for rank in (1, 2, 3)] for kind in ("", "group_", "depthwise_"))
    return [
        *tiled.Tiled.for_ops(*plain, *grouped, "deformable_conv2d", "dense", "batch_matmul"),
        *int8.Int8.for_ops("conv2d", "group_conv2d"),
        int8.NarrowInt8,
        vector.Vector,
        *stencil.Stencil.for_ops(*depthwise),
        *stencil.Narrow.for_ops(*grouped),
        *pool.Pool.for_ops("max_pool", "avg_pool"),
        rules.ThreadElementwise,
        rules.ThreadReduction,
        rows.ThreadRows,
        steps.ThreadSteps,
        scan.ThreadScan,
    ]


def _serial_rules() -> list[type[Rule]]:
    from tilewright.backends.gpu.templates import serial

    return [serial.Loops, serial.PlainSteps, serial.PlainScan]
