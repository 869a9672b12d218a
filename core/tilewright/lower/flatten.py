"""Turns blocks into stores on flat buffers.

    for i in vector(8):                    c[lane8] = 0.0
        for k in range(5):          ->     for k in range(5):
            c[i] += a[k, i]                    c[lane8] = c[lane8] + a[k*8 + lane8]

Reductions get their identity, vector loops become lanes, loops of one iteration vanish, and prefetch hints become
statements.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.index import ONE, ZERO, Index, Var, as_index, ceil_div, maximum
from tilewright.ir.interval import covering, is_negative
from tilewright.ir.kernel import Allocate, Body, For, Lane, Prefetch, Statement, Store, lane, rewrite
from tilewright.ir.rewrite import LoadRule, Rewriter
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop, LoopKind, LoopTree, Node, PrefetchHint, blocks_in, loops_around, loops_in
from tilewright.lower.buffers import Buffers
from tilewright.schedule.mirror import initialiser, mirror
from tilewright.target import Target

_MOST_PREFETCHES = 64


def flatten(tree: LoopTree, buffers: Buffers, target: Target) -> Body:
    return _Flattener(tree, buffers, target).body(None, tree.body, _Context({}, None))


@dataclass(frozen=True)
class _Context:
    """The variables of the enclosing loops that leave no loop behind."""

    replaced: dict[Var, Index]
    lane: Lane | None


class _Flattener:
    def __init__(self, tree: LoopTree, buffers: Buffers, target: Target) -> None:
        self.buffers, self.target = buffers, target
        self.to_buffers = Rewriter(loads={tensor: self.element_of(tensor) for tensor in buffers.of})
        self.before: dict[Node, list[Node]] = {}
        for block in blocks_in(tree.body):
            if block.reducer is not None and block.initialises:
                top: Node = next(iter(block.reduction_loops), block)
                self.before[top] = mirror(block, top, initialiser(block, block.name))

    def element_of(self, tensor: Tensor) -> LoadRule:
        return lambda indices: expr.load(self.buffers.of[tensor], [self.buffers.offset(tensor, indices)])

    def body(self, owner: Loop | None, nodes: Sequence[Node], context: _Context) -> Body:
        statements: list[Statement] = []
        for node in nodes:
            for part in (*self.before.get(node, ()), node):
                statements += self.loop(part, context) if isinstance(part, Loop) else self.store(part, context)
        allocated = self.buffers.allocated_in.get(owner)
        return (Allocate(tuple(allocated), tuple(statements)),) if allocated else tuple(statements)

    def loop(self, loop: Loop, context: _Context) -> Body:
        if loop.thread is not None and loop.thread not in self.target.thread_axes:
            axes = ", ".join(self.target.thread_axes) or "none; use parallel instead"
            raise Error(f"{loop!r} is bound to '{loop.thread}', but the thread axes of '{self.target}' are {axes}")
        if loop.var.extent.hi <= 0:
            return ()
        if loop.var.extent is ONE and loop.thread is None:
            context = _Context({**context.replaced, loop.var: ZERO}, context.lane)
        elif loop.kind is LoopKind.VECTOR:
            lanes = lane(loop.var.extent.const)
            context = _Context({**context.replaced, loop.var: lanes.index}, lanes)
        hints = tuple(statement for hint in loop.prefetches for statement in self.prefetches(hint, loop))
        body = rewrite(hints, Rewriter(dict.fromkeys(context.replaced, ZERO))) + self.body(loop, loop.body, context)
        if loop.var in context.replaced or not body:
            return body
        return (For(loop.var, loop.var.extent, loop.kind, body, loop.thread),)

    def store(self, block: Block, context: _Context) -> Body:
        targets = tuple(expr.load(tensor, block.written) for tensor in block.tensors)
        values = tuple(map(block.bind_expr, block.values))
        if block.reducer is not None:
            values = block.reducer.combine(targets, values)
        guards = tuple(guard for guard in dict.fromkeys(block.conditions) if not is_negative(guard))
        logical = (Store(targets, values, guards, context.lane),)
        return rewrite(rewrite(logical, self.to_buffers), Rewriter(context.replaced))

    def prefetches(self, hint: PrefetchHint, spread: Loop) -> list[Prefetch]:
        buffer = self.buffers.of[hint.tensor]
        accesses = [at for block in blocks_in([hint.ahead]) for at in block.accesses(hint.tensor)]
        offsets = [self.buffers.offset(hint.tensor, at) for at in accesses]
        run = covering(offsets, {loop.var for loop in loops_in(hint.ahead.body)}, buffer.size)
        start = Rewriter({hint.ahead.var: hint.ahead.var.index + hint.distance}).index(run.first)
        share = run.span + 1
        path = [*loops_around(spread), spread]
        for loop in path[path.index(hint.ahead) + 1 :]:
            share = as_index(ceil_div(share, maximum(loop.extent, 1)))
            start += loop.var.index * share
        line = max(self.target.cache_line // buffer.dtype.bytes, 1)
        lines = 1 if share.terms else min(-(-share.const // line), _MOST_PREFETCHES)
        return [Prefetch(buffer, start + n * line, hint.level) for n in range(lines)]
