"""The `cpu` target, and the templates and rules that any CPU can use."""

from tilewright.backends.cpu import micro_kernels
from tilewright.backends.cpu.blocks import micro_kernels as block_kernels
from tilewright.backends.cpu.blocks.int8_precision import quantise_convolution, quantise_dense
from tilewright.backends.cpu.blocks.rewrites import gate_block_products, pack_block_weights
from tilewright.backends.cpu.blocks.template import BlockDense, BlockRows
from tilewright.backends.cpu.deformable import multiply_samples
from tilewright.backends.cpu.llvm import LLVMCodegen
from tilewright.backends.cpu.processors import describe, diagnose
from tilewright.backends.cpu.templates import (
    attention,
    chain,
    compaction,
    conv,
    dense,
    depthwise,
    grouped_attention,
    int8_depthwise,
    int8_winograd,
    narrow,
    norm,
    planar,
    pool,
    recurrent,
    rows,
    rules,
    sampling,
    scan,
    scatters,
    steps,
    transposed,
    winograd,
)
from tilewright.backends.cpu.widening import widen_activation
from tilewright.dispatch.backend import Backend
from tilewright.dispatch.plugins import hookimpl
from tilewright.dispatch.registry import Registry

TILEWRIGHT_INTERFACE = 2


@hookimpl
def tilewright_register(registry: Registry) -> None:
    summary = "this machine's processor, through LLVM; cpu:x86-64-v3 and the like name an older one"
    registry.add_backend(
        Backend(name="cpu", summary=summary, describe=describe, diagnose=diagnose, codegen=LLVMCodegen())
    )
    plain, grouped, per_channel = ([f"{kind}conv{n}d" for n in (1, 2, 3)] for kind in ("", "group_", "depthwise_"))
    registry.add_templates(*conv.Conv.for_ops(*plain, *grouped), *depthwise.Depthwise.for_ops(*per_channel))
    registry.add_templates(planar.Conv, planar.Depthwise, chain.Bands)
    for template in (transposed.PhasedProduct, transposed.PhasedDot, transposed.PhasedDepthwise):
        registry.add_templates(*template.for_ops(*(f"{op}_transpose" for op in plain)))
    registry.add_templates(*pool.Pool.for_ops("max_pool", "avg_pool"))
    registry.add_templates(dense.Dense, dense.NoPack, dense.BatchMatmul, winograd.Winograd)
    registry.add_templates(*attention.Fused.for_ops("attention", "flex_attention"))
    registry.add_templates(grouped_attention.Spans)
    registry.add_templates(dense.Int8Dense, *conv.Int8Conv.for_ops(*plain, "group_conv1d", "group_conv2d"))
    registry.add_templates(dense.SmallWeightsDense, *conv.SmallWeightsConv.for_ops("conv2d"))
    registry.add_templates(int8_winograd.Int8Winograd, *int8_depthwise.Int8Depthwise.for_ops(*per_channel))
    registry.add_rewrites(multiply_samples, widen_activation)
    registry.add_rewrites(quantise_dense, quantise_convolution, gate_block_products, pack_block_weights)
    registry.add_templates(BlockDense, BlockRows)
    registry.add_micro_kernels(*micro_kernels.X86, *block_kernels.BUILT_IN)
    registry.add_templates(*narrow.Strip.for_ops(*plain, *grouped), *narrow.Dot.for_ops(*plain), norm.Pieces)
    registry.add_templates(recurrent.Tiles, compaction.InOrder, sampling.Channels, scatters.Slices)
    registry.add_templates(rules.Elementwise, rules.Reduction, rows.Rows, steps.SerialRule, scan.ScanRule)
