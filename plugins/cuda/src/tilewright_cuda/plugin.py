"""Registers the `cuda` target. Nothing here loads NVRTC, the driver or the templates until it is called."""

import tilewright as tw
from tilewright_cuda.codegen import CUDACodegen
from tilewright_cuda.target import KEYS, describe, diagnose

TILEWRIGHT_INTERFACE = 2

_PRODUCTS = ("conv2d", "group_conv2d", "dense", "batch_matmul")
_NOW_UNDER_GPU = (
    *(f"{op}/direct" for op in (*_PRODUCTS, "deformable_conv2d")),
    "conv2d/int8",
    "group_conv2d/int8",
    "group_conv2d/int8_narrow",
    "group_conv2d/narrow",
    "dense/vector",
)
_FORMER_NAMES = {
    **{f"cuda/{name}": f"gpu/{name}" for name in _NOW_UNDER_GPU},
    "cuda/depthwise_conv2d/registers": "gpu/depthwise_conv2d/direct",
}
"""Release 0.1.0 had copies of these `gpu` templates under the `cuda` key, and its tuning logs name the copies."""


@tw.hookimpl
def tilewright_register(registry: tw.Registry) -> None:
    summary = "NVIDIA GPUs from sm_75 on, through NVRTC; cuda:sm_90 and the like name an architecture"
    registry.add_backend(
        tw.Backend(name="cuda", summary=summary, keys=KEYS, describe=describe, diagnose=diagnose, codegen=CUDACodegen())
    )
    registry.add_templates_lazily("cuda", _templates)
    registry.add_former_names(_FORMER_NAMES)


def _templates() -> list[type[tw.Template]]:
    from tilewright_cuda.depthwise import Depthwise
    from tilewright_cuda.tensor_cores import TensorCores

    return [*TensorCores.for_ops(*_PRODUCTS), Depthwise]
