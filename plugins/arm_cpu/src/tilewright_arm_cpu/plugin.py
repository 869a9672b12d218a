"""Registers the `arm_cpu` target."""

import tilewright as tw
from tilewright_arm_cpu import depthwise, int8, product, target
from tilewright_arm_cpu.codegen import ARMCodegen

TILEWRIGHT_INTERFACE = 1


@tw.hookimpl
def tilewright_register(registry: tw.Registry) -> None:
    registry.add_backend(
        tw.Backend(
            name="arm_cpu",
            summary="ARM processors with NEON; arm_cpu:cortex-a76 and the like name one",
            describe=target.describe,
            keys=("arm_cpu", "cpu"),
            claims_host=target.is_arm_host,
            diagnose=target.diagnose,
            codegen=ARMCodegen(),
        )
    )
    registry.add_templates(*product.SpatialPack.for_ops("conv2d", "group_conv2d"), product.Dense, product.BatchMatmul)
    registry.add_templates(int8.Conv, int8.Dense, product.Winograd, depthwise.Direct, depthwise.SpatialPack)
