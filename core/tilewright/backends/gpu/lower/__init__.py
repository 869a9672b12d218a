"""Lowering for a GPU, where each nest of a loop tree is a launch, and a flat kernel is the work of one thread."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.backends.gpu.lower.barriers import place_barriers
from tilewright.backends.gpu.lower.guards import hoist_guards
from tilewright.backends.gpu.lower.limits import index_reach, require_room
from tilewright.backends.gpu.lower.memory import GPUBuffers, suits_texture, texture_for
from tilewright.backends.gpu.lower.subgroups import spread_over_lanes
from tilewright.backends.gpu.lower.threads import ThreadFlattener
from tilewright.backends.gpu.target import GPUTarget
from tilewright.errors import LimitError
from tilewright.ir import kernel as flat
from tilewright.ir.dtype import DType
from tilewright.ir.kernel import FlatKernel, Grid
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import LoopTree
from tilewright.lower import Lowering
from tilewright.lower.buffers import Stored
from tilewright.lower.float16 import widen_16_bit_floats
from tilewright.lower.power import expand_float64_powers
from tilewright.lower.storage_types import expand_storage_types
from tilewright.lower.unroll import unroll


class GPULowering(Lowering[GPUTarget]):
    def lower(self, tree: LoopTree, name: str, stored: Mapping[Tensor, Stored]) -> list[FlatKernel]:
        """Make a kernel for each nest."""
        buffers = GPUBuffers(tree, self.target, stored)
        kernels: list[FlatKernel] = []
        for axes, body, is_apart in ThreadFlattener(buffers).launches():
            body = expand_storage_types(body)
            body = spread_over_lanes(body, axes)
            body = body if is_apart else place_barriers(body, buffers.doubled)
            body = widen_16_bit_floats(body, self.target)
            body = expand_float64_powers(body)
            grid = Grid(axes, index_reach(body, axes))
            body = hoist_guards(unroll(body))
            used = flat.uses(body)
            arguments = tuple(b for b in buffers.of.values() if b in used and b.scope in ("argument", "arena"))
            if body:
                kernels.append(FlatKernel(f"{name}_{len(kernels)}", arguments, body, grid=grid))
                require_room(kernels[-1], self.target)
        return kernels

    def storage(self, tensor: Tensor, dtype: DType, uses: Sequence[tuple[LoopTree, Tensor]]) -> Stored:
        """A tensor goes into a texture if the target has one for it, and every kernel takes it a texel at a time."""
        texture = texture_for(tensor, Stored(dtype), self.target)
        return Stored(dtype, texture) if texture and suits_texture(uses) else Stored(dtype)

    def target_within(self, limit: LimitError) -> GPUTarget | None:
        """A kernel's registers may leave room for fewer threads in a block than the device allows."""
        if limit.threads and 0 < limit.threads < self.target.max_threads:
            return replace(self.target, max_threads=limit.threads)
        return None
