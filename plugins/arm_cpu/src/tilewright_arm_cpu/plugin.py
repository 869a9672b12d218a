"""Registers the `arm_cpu` target."""

import tilewright as tw
from tilewright_arm_cpu import depthwise, micro_kernels, target
from tilewright_arm_cpu.codegen import ARMCodegen

TILEWRIGHT_INTERFACE = 2

_FORMER_NAMES = {
    "conv2d/spatial_pack": "conv2d/direct",
    "group_conv2d/spatial_pack": "group_conv2d/direct",
    **{name: name for name in ("conv2d/winograd", "conv2d/int8", "dense/pack", "dense/int8", "batch_matmul/pack")},
}
"""The templates that this plugin once had, which tuning logs may name, and those of `cpu` that do their work."""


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
    registry.add_micro_kernels(*micro_kernels.ALL)
    registry.add_templates(depthwise.Direct, depthwise.SpatialPack)
    registry.add_former_names({f"arm_cpu/{former}": f"cpu/{current}" for former, current in _FORMER_NAMES.items()})
