"""The templates for GPUs that a plugin can subclass, and the steps that they are made of."""

from tilewright.backends.contraction import Contraction, ProductTemplate, Side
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
from tilewright.backends.gpu.templates.tiled import Tiled, cost_of_adding_slices, occupied_threads
from tilewright.backends.gpu.templates.vector import Vector, estimate_for_any_rows

Product = Contraction
"""The name under which version 1 of the interface has it."""

__all__ = [
    "Contraction", "Int8", "Narrow", "NarrowInt8", "Pool", "Product", "ProductTemplate", "RegisterTiles",
    "SharedDepthwise", "Side", "Stencil", "Tiled", "Vector", "as_gpu", "busy_threads", "cost_of_adding_slices",
    "estimate_for_any_rows", "finisher", "in_registers", "most_threads", "occupied_threads", "staged", "thread_tiles",
    "threads_knob", "unroll_short",
]  # fmt: skip
