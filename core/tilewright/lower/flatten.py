"""Turns blocks into stores on flat buffers.

    for i in vector(8):                    c[lane8] = 0.0
        for k in range(5):          ->     for k in range(5):
            c[i] += a[k, i]                    c[lane8] = c[lane8] + a[k*8 + lane8]

Reductions get their identity, vector loops become lanes, loops of one iteration vanish, prefetch hints become
statements, and a sum that is not wanted is skipped.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.division import ravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ONE, ZERO, Dim, Index, Size, Var, as_index, ceil_div, maximum, minimum, volume
from tilewright.ir.interval import covering, is_negative
from tilewright.ir.kernel import Allocate, Body, Buffer, For, Lane, Prefetch, Statement, Store, lane, rewrite
from tilewright.ir.rewrite import LoadRule, Rewriter, typical
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop, LoopKind, PrefetchHint, StepBlock, TreeNode, blocks_in, loops_in, path_to
from tilewright.lower.buffers import Buffers
from tilewright.lower.skips import Skip, skip_for
from tilewright.schedule.intrinsics import instruction
from tilewright.schedule.mirror import initialiser, mirror

_MOST_PREFETCHES = 64


@dataclass(frozen=True)
class LoopContext:
    """What is known of the loops that enclose a node."""

    replaced: dict[Var, Index] = field(default_factory=dict)
    """The value of each variable whose loop leaves no `For` behind, such as a vector or a single iteration."""
    lane: Lane | None = None
    bound: tuple[Loop, ...] = ()

    def replacing(self, loop: Loop, value: Index) -> "LoopContext":
        return replace(self, replaced={**self.replaced, loop.var: value})


class Flattener:
    """Turns the nodes of a loop tree into the statements of a flat kernel."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self.tree = buffers.tree
        self.target = buffers.target
        self.to_buffers = Rewriter(loads={tensor: self._reads(tensor) for tensor in buffers.of})
        self.before: dict[TreeNode, list[TreeNode]] = {}
        for block in blocks_in(self.tree.body):
            if block.reducer is not None and block.initialises:
                top: TreeNode = next(iter(block.reduction_loops), block)
                self.before[top] = mirror(block, top, initialiser(block, block.name))
        self._skips = {block: skip for block in blocks_in(self.tree.body) if (skip := skip_for(block))}
        self._skipped_loops = {block.reduction_loops[0]: skip for block, skip in self._skips.items()}

    def _reads(self, tensor: Tensor) -> LoadRule:
        return lambda indices: self.buffers.read(tensor, indices)

    def whole(self) -> Body:
        return self.body(None, LoopContext())

    def body(self, owner: Loop | None, context: LoopContext) -> Body:
        statements = self.nodes(self.tree.body if owner is None else owner.body, context)
        allocated = self.buffers.allocated_in.get(owner)
        return (Allocate(tuple(allocated), statements),) if allocated else statements

    def nodes(self, nodes: Sequence[TreeNode], context: LoopContext) -> Body:
        statements: list[Statement] = []
        for node in nodes:
            for part in (*self.before.get(node, ()), node):
                statements += self.node(part, context)
        return tuple(statements)

    def node(self, node: TreeNode, context: LoopContext) -> Body:
        if isinstance(node, StepBlock):
            target, value = map(node.bind_expr, node.values)
            return self.store(Store((target,), (value,), node.conditions, context.lane, exits=node.exits), context)
        if isinstance(node, Block):
            targets = tuple(expr.load(tensor, node.written) for tensor in node.tensors)
            terms = (self._skips[node].term,) if node in self._skips else node.values
            values = tuple(map(node.bind_expr, terms))
            if node.reducer is not None:
                values = node.reducer.combine(targets, values)
            return self.store(Store(targets, values, node.conditions, context.lane), context)
        if node.thread is not None:
            raise Error(f"{node!r} is bound to '{node.thread}', but '{self.target}' is no GPU; use parallel instead")
        if node.intrinsic in self.target.intrinsics and node.intrinsic is not None and context.lane is None:
            return self.store(instruction(node, node.intrinsic), context)
        body = self.loop(node, context) if node.var.extent.hi > 0 else ()
        return self._skipping(self._skipped_loops[node], body, context) if node in self._skipped_loops else body

    def _skipping(self, skip: Skip, body: Body, context: LoopContext) -> Body:
        """The body, in a loop of one iteration that ends at once unless the condition holds."""
        flag = Buffer("test", DType.BOOL, ONE, "local")
        test = self.store(Store((expr.load(flag, [ZERO]),), (skip.condition,), skip.guards, exits=True), context)
        return (Allocate((flag,), (For(Var("once", 1), ONE, LoopKind.SERIAL, test + body),)),)

    def loop(self, loop: Loop, context: LoopContext) -> Body:
        if loop.var.extent.lo == loop.var.extent.hi == 1 and not loop.may_exit:
            context = context.replacing(loop, ZERO)
        elif loop.kind is LoopKind.VECTOR:
            lanes = lane(loop.var.extent.const)
            context = replace(context.replacing(loop, lanes.index), lane=lanes)
        hints = tuple(statement for hint in loop.prefetches for statement in self.prefetches(hint, loop))
        hints_on_buffers = rewrite(hints, self.to_buffers)
        body = rewrite(hints_on_buffers, Rewriter(dict.fromkeys(context.replaced, ZERO))) + self.body(loop, context)
        if loop.var in context.replaced or not body:
            return body
        return (For(loop.var, loop.var.extent, loop.kind, body),)

    def store(self, logical: Store, context: LoopContext) -> Body:
        return rewrite(self.on_buffers(logical), Rewriter(context.replaced))

    def on_buffers(self, logical: Store) -> Body:
        """Turn a store on tensors into one on their buffers, or into nothing if it can never run."""
        targets = tuple(
            self.buffers.element(target.args[0], target.args[1:]) if target.args[0] in self.buffers.of else target
            for target in logical.targets
        )
        values = logical.values
        if logical.intrinsic is None:
            values = tuple(_as_stored(value, target.dtype) for value, target in zip(values, targets, strict=True))
        guards = tuple(guard for guard in dict.fromkeys(logical.guards) if not is_negative(guard))
        return rewrite((replace(logical, targets=targets, values=values, guards=guards),), self.to_buffers)

    def prefetches(self, hint: PrefetchHint, spread: Loop) -> list[Prefetch]:
        buffer = self.buffers.of[hint.tensor]
        shape = hint.tensor.shape or (1,)
        accesses = [at or (ZERO,) for block in blocks_in([hint.ahead]) for at in block.accesses(hint.tensor)]
        running = {loop.var for loop in loops_in(hint.ahead.body)}
        without_units = Rewriter({var: ZERO for var in running if var.extent.hi == 1}).index
        accesses = [tuple(map(without_units, at)) for at in accesses]
        path = path_to(spread)
        steps = path[path.index(hint.ahead) + 1 :]
        packing = self.buffers.packing(hint.tensor)
        group, group_size = (1, 1) if packing is None else (packing.group, packing.group_bytes)
        line = max(self.target.cache_line // buffer.dtype.bytes, 1) * group // group_size
        ahead = Rewriter({hint.ahead.var: hint.ahead.var.index + hint.distance}).index
        across = covering([at[-1] for at in accesses], running, shape[-1])
        if across.span.terms or across.span + 1 is as_index(shape[-1]):
            run = covering([ravel(at, shape) for at in accesses], running, buffer.size * group // group_size)
            _, share = _shared_out(run.span + 1, {loop.var: loop.extent for loop in steps})
            # Where an open size ends a loop early, each iteration that runs takes a larger share.
            own_start, _ = _shared_out(run.span + 1, {loop.var: _iterations_run(loop, spread) for loop in steps})
            start = ahead(run.first) + own_start
            length = 1 if share.terms else min(share.const, _MOST_PREFETCHES * line)
            offsets = [start + n for n in range(0, length, line)]
        else:
            rows = covering([ravel(at[:-1], shape[:-1]) for at in accesses], running, volume(shape[:-1]))
            extents = [loop.extent for loop in steps]
            count = min(-(-typical(rows.span + 1) // typical(volume(extents))), _MOST_PREFETCHES)
            row = ahead(rows.first) + ravel([loop.var.index for loop in steps], extents) * count
            columns = range(0, across.span.const + 1, line)
            offsets = [(row + n) * shape[-1] + ahead(across.first) + k for n in range(count) for k in columns]
        return [Prefetch(buffer, offset // group * group_size, hint.level) for offset in offsets[:_MOST_PREFETCHES]]


def _as_stored(value: Expr, dtype: DType) -> Expr:
    """Convert a value to the dtype of the buffer that it is written to."""
    return expr.make("bitcast", dtype, value) if value.dtype.is_storage_only else value.astype(dtype)


def _shared_out(count: Index, extents: Mapping[Var, Size]) -> tuple[Index, Index]:
    """Divide `count` items among the iterations of a nest. Return one iteration's first item, and how many it has."""
    first = ZERO
    for var, extent in extents.items():
        count = as_index(ceil_div(count, maximum(extent, 1)))
        first += var.index * count
    return first, count


def _iterations_run(loop: Loop, inner: Loop) -> Size:
    """How many of a loop's iterations get as far as the last block in `inner`, given the tail of an open size."""
    inside = {other.var for other in loops_in(loop.body)}
    for guard in blocks_in([inner])[-1].guards:
        outer, _ = guard.partition(inside)
        stride = outer.coefficient(loop.var) or 0
        if stride > 0 and any(isinstance(used, Dim) for used in outer.uses):
            return minimum(loop.extent, ceil_div(loop.var.index * stride - outer, stride))
    return loop.extent
