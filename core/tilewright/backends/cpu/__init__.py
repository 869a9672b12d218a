"""The `cpu` target, and the templates and rules that any CPU can use."""

from tilewright.backends.cpu import (
    attention,
    chain,
    conv,
    dense,
    depthwise,
    int8,
    narrow,
    norm,
    planar,
    pool,
    rows,
    rules,
    steps,
    transposed,
    winograd,
)
from tilewright.backends.cpu.processors import describe, diagnose
from tilewright.codegen.llvm import LLVMCodegen
from tilewright.dispatch.backend import Backend
from tilewright.dispatch.plugins import hookimpl
from tilewright.dispatch.registry import Registry

TILEWRIGHT_INTERFACE = 1


@hookimpl
def tilewright_register(registry: Registry) -> None:
    summary = "this machine's processor, through LLVM; cpu:x86-64-v3 and the like name an older one"
    registry.add_backend(
        Backend(name="cpu", summary=summary, describe=describe, diagnose=diagnose, codegen=LLVMCodegen())
    )
    registry.add_templates(*conv.Direct.for_ops("conv1d", "conv2d", "conv3d"))
    registry.add_templates(*conv.Direct.for_ops("group_conv1d", "group_conv2d", "group_conv3d"))
    registry.add_templates(*depthwise.Direct.for_ops("depthwise_conv1d", "depthwise_conv2d", "depthwise_conv3d"))
    registry.add_templates(planar.Conv, planar.Depthwise, chain.Bands)
    for template in (transposed.Direct, transposed.Dot, transposed.Depthwise):
        registry.add_templates(*template.for_ops("conv1d_transpose", "conv2d_transpose", "conv3d_transpose"))
    registry.add_templates(*pool.Direct.for_ops("max_pool", "avg_pool"))
    registry.add_templates(dense.Pack, dense.NoPack, dense.BatchPack, attention.Fused, winograd.Winograd)
    registry.add_templates(int8.Dense, *int8.Conv.for_ops("conv1d", "conv2d", "conv3d", "group_conv1d", "group_conv2d"))
    for kind in ("", "group_"):
        registry.add_templates(*narrow.Strip.for_ops(*(f"{kind}conv{rank}d" for rank in (1, 2, 3))))
    registry.add_templates(norm.Pieces, *narrow.Dot.for_ops("conv1d", "conv2d", "conv3d"))
    registry.add_templates(rules.Elementwise, rules.Reduction, rows.Rows, steps.Steps)
