"""The templates for GPUs that a plugin can subclass, and the steps that they are made of."""

from tilewright.backends.gpu.depthwise import SharedDepthwise
from tilewright.backends.gpu.int8 import Int8, NarrowInt8
from tilewright.backends.gpu.pool import Pool
from tilewright.backends.gpu.product import Product, ProductTemplate, Side, channels_last
from tilewright.backends.gpu.registers import RegisterTiles, schedule_tiles, tile_knobs, tile_stages
from tilewright.backends.gpu.stencil import Narrow, Stencil
from tilewright.backends.gpu.threads import (
    busy_threads,
    finisher,
    in_registers,
    most_threads,
    staged,
    thread_tiles,
    threads_knob,
    unroll_short,
)
from tilewright.backends.gpu.threads import gpu as as_gpu
from tilewright.backends.gpu.tiled import Tiled
from tilewright.backends.gpu.vector import Vector

__all__ = [
    "Int8", "Narrow", "NarrowInt8", "Pool", "Product", "ProductTemplate", "RegisterTiles", "SharedDepthwise", "Side",
    "Stencil", "Tiled", "Vector", "as_gpu", "busy_threads", "channels_last", "finisher", "in_registers", "most_threads",
    "schedule_tiles", "staged", "thread_tiles", "threads_knob", "tile_knobs", "tile_stages", "unroll_short",
]  # fmt: skip
