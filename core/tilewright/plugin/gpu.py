"""The templates for GPUs that a plugin can subclass, and the steps that they are made of."""

from tilewright.backends.contraction import Product, ProductTemplate, Side
from tilewright.backends.gpu.templates.depthwise import SharedDepthwise
from tilewright.backends.gpu.templates.int8 import Int8, NarrowInt8
from tilewright.backends.gpu.templates.pool import Pool
from tilewright.backends.gpu.templates.registers import RegisterTiles
from tilewright.backends.gpu.templates.stencil import Narrow, Stencil
from tilewright.backends.gpu.templates.threads import (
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
from tilewright.backends.gpu.templates.tiled import Tiled
from tilewright.backends.gpu.templates.vector import Vector

__all__ = [
    "Int8", "Narrow", "NarrowInt8", "Pool", "Product", "ProductTemplate", "RegisterTiles", "SharedDepthwise", "Side",
    "Stencil", "Tiled", "Vector", "as_gpu", "busy_threads", "finisher", "in_registers", "most_threads", "staged",
    "thread_tiles", "threads_knob", "unroll_short",
]  # fmt: skip
