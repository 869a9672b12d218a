"""Primitives that take a reduction apart. They work for any tuple of accumulators."""

from dataclasses import replace

from tilewright.ir import expr
from tilewright.ir.index import ZERO, Var
from tilewright.ir.interval import Interval
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop, Storage, loops_around, nest
from tilewright.schedule.base import BlockRef, ScheduleBase, ScheduleError, primitive
from tilewright.schedule.mirror import initialiser, mirror


class ReductionPrimitives(ScheduleBase):
    @primitive
    def decompose_reduction(self, block: BlockRef, loop: Loop) -> Block:
        """Store a reduction's identity in a block of its own, just before `loop`, and return that block.

        Without this, the identity is stored just before the outermost reduction loop.
        """
        name = "decompose_reduction"
        block = self._block_to_change(name, block)
        self._require_live(name, loop)
        if block.reducer is None or not block.initialises:
            raise ScheduleError(name, block, "it is decomposed already" if block.reducer else "it is not a reduction")
        around = loops_around(block)
        reducing = block.reduction_loops
        legal = around[: around.index(reducing[0]) + 1] if reducing else around
        # A loop that also runs a consumer or reuses the tile cannot be lifted over.
        users = self.tree.consumers(block)
        legal = [outer for outer in legal if not any(outer in loops_around(user) for user in users)]
        if loop not in legal:
            reason = f"it must hold all the reduction loops of {block!r}, and none of its consumers"
            raise ScheduleError(name, loop, reason, legal)
        init = initialiser(block, self._unique_name("block", f"{block.name}.init"))
        self.tree.insert(mirror(block, loop, init, lambda name: self._unique_name("loop", name)), loop)
        block.initialises = False
        return init

    @primitive
    def rfactor(self, loop: Loop) -> Block:
        """Keep a partial result for each iteration of a reduction loop, which can then be parallel or a vector.

        The loops stay with a new block, which is returned; its tensors have `loop` as one more, last axis. The
        original block gets copies of the spatial loops and an innermost one that folds the partial results.
        """
        name = "rfactor"
        self._require_live(name, loop)
        if loop.reduces is None:
            raise ScheduleError(name, loop, "it is not a reduction loop")
        block = self._block_to_change(name, loop.reduces)
        top = self._own_nest(name, block, moving=False)
        reducing = block.reduction_loops

        axes = {other.var: Var(other.name, other.extent) for other in reducing}
        to_axes = Rewriter({var: axis.index for var, axis in axes.items()})
        rebind = Rewriter({axis: to_axes.index(block.bind(axis.index)) for axis in block.reduce_axes})
        tails = [guard for guard in block.guards if not guard.uses.isdisjoint(axes)]
        stem = f"{block.name}.partial"
        names = [stem] if len(block.tensors) == 1 else [f"{stem}.{n}" for n in range(len(block.tensors))]
        tensors = [Tensor(n, (*t.shape, loop.extent), t.dtype) for n, t in zip(names, block.tensors, strict=True)]
        partial = self._new_block(tensors, (*block.axes, axes[loop.var]), [*map(rebind.expr, block.values)])
        partial.reduce_axes = tuple(axis for var, axis in axes.items() if var is not loop.var)
        partial.domain = (*map(rebind.index, block.domain), *map(to_axes.index, tails))
        partial.reducer = block.reducer
        partial.placed = block.placed
        partial.steps = [*block.steps, Rewriter({axis: var.index for var, axis in axes.items()})]
        partial.guards = [guard for guard in block.guards if guard not in tails]
        if (region := self.tree.storage_of(block.tensors[0]).region) is not None:
            for tensor in tensors:
                self.tree.storage[tensor] = Storage(region=(*region, Interval(ZERO, loop.var.extent - 1)))

        source = replace(block)
        self.tree.insert([partial], block)
        self.tree.remove(block)
        part = Var(loop.name, loop.extent)
        folding = self._new_loop(loop.name, loop.extent, block.tensors[0])
        block.values = tuple(expr.load(t, [*(axis.index for axis in block.axes), part.index]) for t in tensors)
        block.reduce_axes = (part,)
        block.domain = ()
        block.steps = [Rewriter({part: folding.var.index})]
        block.parent = None
        self.tree.insert(mirror(source, top, block, lambda name: self._unique_name("loop", name)), top, after=True)
        self.tree.insert([folding], block)
        self.tree.remove(block)
        nest([folding], [block])
        for other in reducing:
            other.reduces = None if other is loop else tensors[0]
        return partial
