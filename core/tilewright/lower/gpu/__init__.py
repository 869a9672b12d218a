"""Lowering for a GPU, where each nest of a loop tree is a launch, and a flat kernel is the work of one thread."""

from collections.abc import Mapping

from tilewright.ir import kernel as flat
from tilewright.ir.kernel import FlatKernel, Grid
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import LoopTree
from tilewright.lower.buffers import Stored
from tilewright.lower.gpu.barriers import place_barriers
from tilewright.lower.gpu.guards import hoist_guards
from tilewright.lower.gpu.limits import index_reach, require_room
from tilewright.lower.gpu.memory import GPUBuffers
from tilewright.lower.gpu.subgroups import spread_over_lanes
from tilewright.lower.gpu.threads import ThreadFlattener
from tilewright.lower.halves import widen_halves
from tilewright.lower.power import expand_float64_powers
from tilewright.lower.unroll import unroll
from tilewright.target import GPUTarget


def lower_launches(tree: LoopTree, target: GPUTarget, name: str, stored: Mapping[Tensor, Stored]) -> list[FlatKernel]:
    buffers = GPUBuffers(tree, target, stored)
    kernels: list[FlatKernel] = []
    for axes, body, is_apart in ThreadFlattener(buffers).launches():
        body = spread_over_lanes(body, axes)
        body = body if is_apart else place_barriers(body, buffers.doubled)
        body = widen_halves(body, target)
        body = expand_float64_powers(body)
        grid = Grid(axes, index_reach(body, axes))
        body = hoist_guards(unroll(body))
        used = flat.uses(body)
        arguments = tuple(b for b in buffers.of.values() if b in used and b.scope in ("argument", "arena"))
        if body:
            kernels.append(FlatKernel(f"{name}_{len(kernels)}", arguments, body, grid=grid))
            require_room(kernels[-1], target)
    return kernels
