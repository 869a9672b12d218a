"""Registers the `cuda` target. Nothing here loads NVRTC or the driver until it is called."""

import tilewright as tw
from tilewright_cuda import templates
from tilewright_cuda.codegen import CUDACodegen
from tilewright_cuda.target import KEYS, describe, diagnose
from tilewright_cuda.tensor_cores import TensorCores

TILEWRIGHT_INTERFACE = 1


@tw.hookimpl
def tilewright_register(registry: tw.Registry) -> None:
    summary = "NVIDIA GPUs from sm_75 on, through NVRTC; cuda:sm_90 and the like name an architecture"
    registry.add_backend(
        tw.Backend(name="cuda", summary=summary, keys=KEYS, describe=describe, diagnose=diagnose, codegen=CUDACodegen())
    )
    products = ("conv2d", "group_conv2d", "dense", "batch_matmul")
    registry.add_templates(*templates.Direct.for_ops(*products, "deformable_conv2d"), *TensorCores.for_ops(*products))
    registry.add_templates(*templates.Int8.for_ops("conv2d", "group_conv2d"), templates.NarrowInt8)
    registry.add_templates(templates.Narrow, templates.Vector, templates.Depthwise, templates.DepthwiseInRegisters)
