"""The templates for GPUs that a plugin can subclass, and the steps that they are made of."""

from tilewright.backends.gpu.depthwise import SharedDepthwise
from tilewright.backends.gpu.int8 import Int8, NarrowInt8
from tilewright.backends.gpu.pool import Pool
from tilewright.backends.gpu.product import Product, ProductTemplate, Side
from tilewright.backends.gpu.registers import RegisterTiles
from tilewright.backends.gpu.stencil import Narrow, Stencil
from tilewright.backends.gpu.threads import (
    as_gpu,
    busy_threads,
    finisher,
    in_registers,
    most_threads,
    staged,
    thread_tiles,
    threads_knob,
    unroll_short,
)
from tilewright.backends.gpu.tiled import Tiled
from tilewright.backends.gpu.vector import Vector

__all__ = [
    "Int8", "Narrow", "NarrowInt8", "Pool", "Product", "ProductTemplate", "RegisterTiles", "SharedDepthwise", "Side",
    "Stencil", "Tiled", "Vector", "as_gpu", "busy_threads", "finisher", "in_registers", "most_threads", "staged",
    "thread_tiles", "threads_knob", "unroll_short",
]  # fmt: skip
