"""Flattens a loop tree into what one thread does in each launch.

    for b in block.x(5):
        for v in vthread(2):                   for v in unrolled(2):
            for t in thread.x(32):      ->         y[block.x*64 + v*32 + thread.x] = ...
                y[b*64 + v*32 + t] = ...

A launch has as many threads on an axis as its longest loop there, and shorter loops guard their stores. Where several
threads would write the same thing to memory that they share, the first does.
"""

from collections.abc import Iterator
from dataclasses import replace

from tilewright.backends.gpu.lower.all_reduce import all_reduce
from tilewright.backends.gpu.lower.double_buffer import fetch_ahead
from tilewright.backends.gpu.lower.memory import GPUBuffers
from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.division import ravel
from tilewright.ir.guards import less_than
from tilewright.ir.index import ONE, ZERO, Index, Var, as_index, volume
from tilewright.ir.kernel import Allocate, Body, Buffer, For, Prefetch, Store, rewrite, uses
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tree import (
    BLOCK_AXES,
    THREAD_AXES,
    VIRTUAL,
    Block,
    Loop,
    LoopKind,
    PrefetchHint,
    StepBlock,
    TreeNode,
    blocks_in,
    loops_around,
    loops_in,
)
from tilewright.lower.flatten import Flattener, LoopContext


class ThreadFlattener(Flattener):
    def __init__(self, buffers: GPUBuffers) -> None:
        super().__init__(buffers)
        self._doubled = buffers.doubled
        self._axes: dict[str, Var] = {}
        self._partials: dict[Block, tuple[expr.Expr, ...]] = {}
        self._across_threads: dict[TreeNode, Block] = {}
        for block in blocks_in(self.tree.body):
            if any(loop.thread for loop in block.reduction_loops):
                self._across_threads[block.reduction_loops[0]] = block
                self.before.pop(block.reduction_loops[0], None)

    def launches(self) -> Iterator[tuple[dict[str, Var], Body, bool]]:
        """For each launch: its axes, its body, and whether its threads are independent and so need no barriers."""
        for nest in self.tree.body:
            for root in (*self.before.get(nest, ()), nest):
                self._axes = self._axes_of(root)
                yield self._axes, self.node(root, LoopContext()), _is_apart(root)

    def _axes_of(self, root: TreeNode) -> dict[str, Var]:
        extents: dict[str, Index] = {}
        for loop in loops_in([root]):
            if loop.kind is LoopKind.PARALLEL:
                raise Error(f"{loop!r} is parallel, but '{self.target}' is a GPU; bind it to 'block.x' instead")
            if loop.thread is None or loop.thread == VIRTUAL:
                continue
            if loop.thread not in self.target.thread_axes:
                axes = ", ".join(self.target.thread_axes) or "none"
                raise Error(f"{loop!r} is bound to '{loop.thread}', but the axes of '{self.target}' are {axes}")
            if loop.thread in BLOCK_AXES and blocks_in([loop]) != blocks_in([root]):
                raise Error(f"{loop!r} must hold all of its nest, since blocks cannot wait for each other")
            known = extents.setdefault(loop.thread, loop.var.extent)
            if loop.thread == "lane" and known is not loop.var.extent:
                raise Error(f"{loop!r} has {loop.extent} lanes, and another loop of its nest has {known}")
            extents[loop.thread] = max(known, loop.var.extent, key=lambda extent: extent.const)
        return {axis: Var(axis, extent) for axis, extent in extents.items() if extent is not ONE}

    def node(self, node: TreeNode, context: LoopContext) -> Body:
        if isinstance(node, Block) and node in self._partials:
            assert node.reducer is not None
            values = node.reducer.combine(self._partials[node], [*map(node.bind_expr, node.values)])
            return self.store(Store(self._partials[node], values, node.conditions), context)
        if node in self._across_threads:
            return self._reduce_across_threads(node, self._across_threads.pop(node), context)
        if not isinstance(node, Loop) or node.thread is None:
            return super().node(node, context)
        if context.lane is not None:
            raise Error(f"{node!r} is bound to '{node.thread}' inside a vector; reorder them")
        if node.thread != VIRTUAL:
            context = context.replacing(node, self._axes[node.thread].index if node.thread in self._axes else ZERO)
        return self.body(node, replace(context, bound=(*context.bound, node))) if node.var.extent.hi > 0 else ()

    def loop(self, loop: Loop, context: LoopContext) -> Body:
        body = super().loop(loop, context)
        doubled = self._doubled.intersection(self.buffers.allocated_in.get(loop, ()))
        return fetch_ahead(body[0], doubled) if doubled and body and isinstance(body[0], For) else body

    def prefetches(self, hint: PrefetchHint, spread: Loop) -> list[Prefetch]:
        """A GPU has no prefetches, since it hides the wait for memory by running other threads."""
        return []

    def store(self, logical: Store, context: LoopContext) -> Body:
        return self._by_threads(self.on_buffers(logical), context)

    def _by_threads(self, body: Body, context: LoopContext) -> Body:
        """Guard a store so that only the right threads run it, and repeat it for each virtual thread."""
        for store in rewrite(body, Rewriter(context.replaced)):
            assert isinstance(store, Store)
            extents = {loop.thread: loop.var.extent for loop in context.bound}
            target = store.targets[0]
            guards = [*store.guards]
            sharers = {"local": (), "subgroup": ("lane",)}.get(target.args[0].scope, THREAD_AXES)
            for axis, var in self._axes.items():
                if axis in sharers and var not in target.uses:
                    guards.append(less_than(var.index, 1))
                elif axis in THREAD_AXES and extents.get(axis, var.extent) is not var.extent:
                    guards.append(less_than(var.index, extents[axis]))
            result: Body = (replace(store, guards=tuple(guards)),)
            for loop in reversed(_virtual(context)):
                if loop.var in uses(result):
                    result = (For(loop.var, loop.var.extent, LoopKind.UNROLLED, result),)
            return result
        return ()

    def _reduce_across_threads(self, top: TreeNode, block: Block, context: LoopContext) -> Body:
        """Each thread folds its own terms in registers, and then they all fold each other's."""
        assert block.reducer is not None
        reducing = block.reduction_loops
        around = loops_around(block)
        if around[around.index(reducing[0]) :] != reducing or context.lane is not None:
            raise Error(f"{block!r} reduces across threads, so its other loops must be outside, and none a vector")
        virtual = _virtual(context)
        count = as_index(volume(loop.extent for loop in virtual))
        which = ravel([loop.var.index for loop in virtual], [loop.extent for loop in virtual])
        registers = [Buffer(f"{block.name}.part", tensor.dtype, count, "local") for tensor in block.tensors]
        self._partials[block] = partials = tuple(expr.load(buffer, [which]) for buffer in registers)
        axes = [loop.thread for loop in reducing if loop.thread in self._axes]
        scratch, steps = all_reduce(block.reducer, partials, axes, self._axes, (which, count))

        # Threads that a shorter loop leaves idle still take part, with the identity.
        everyone = replace(context, bound=virtual)
        body = self._by_threads((Store(partials, block.reducer.identity),), everyone) + self.node(top, context)
        body += tuple(statement for step in steps for statement in self._by_threads((step,), everyone))
        targets = tuple(expr.load(tensor, block.written) for tensor in block.tensors)
        values = partials if block.initialises else block.reducer.combine(targets, partials)
        guards = tuple(guard for guard in block.guards if all(loop.var not in guard.uses for loop in reducing))
        return (Allocate((*registers, *scratch), body + self.store(Store(targets, values, guards), context)),)


def _is_apart(root: TreeNode) -> bool:
    """Whether no thread waits for another, as it is alone or has serial steps of its own from start to end.

    If not, all must run the same iterations.
    """
    blocks = blocks_in([root])
    bound = [loop for loop in loops_in([root]) if loop.thread in THREAD_AXES]
    if not isinstance(blocks[0], StepBlock):
        return not bound
    if all(blocks_in([loop]) == blocks and not any(o.is_ordered for o in loops_around(loop)) for loop in bound):
        return True
    for loop in bound:
        if any(inner.may_exit for inner in loops_in([loop])):
            raise Error(f"the threads of {loop!r} must wait for each other, but some may leave a loop early; bind less")
    return False


def _virtual(context: LoopContext) -> tuple[Loop, ...]:
    return tuple(loop for loop in context.bound if loop.thread == VIRTUAL)
