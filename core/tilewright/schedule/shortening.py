"""The primitive that leaves out the iterations which cannot affect a kernel's result.

    for i, k in grid(8, 8): p[i, k] = exp(a[i, k])               for i: for k in range(i + 1): p[i, k] = exp(a[i, k])
    for i, k in grid(8, 8): y[i] += where(k <= i, p[i, k], 0)    for i: for k in range(i + 1): y[i] += p[i, k]

It only gives the blocks guards. Lowering makes those end their loops.
"""

from tilewright.ir import expr
from tilewright.ir.guards import Guard
from tilewright.ir.index import VOUCHED, Site, Var
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tree import Block
from tilewright.schedule.base import BlockRef, ScheduleBase, ScheduleError, primitive


class ShorteningPrimitives(ScheduleBase):
    @primitive
    def shorten(self, block: BlockRef) -> None:
        """Leave out the terms that a reduction masks, and the elements that no consumer reads.

        A term is masked by `where(condition, term, identity)`, if the condition compares indices. A consumer does not
        read where it has been shortened itself, so shorten consumers first.
        """
        name = "shorten"
        block = self._block_to_change(name, block)
        self._require_undecomposed(name, block)
        masks = _masks(block)
        unread = [] if any(x in self.tree.outputs for x in block.tensors) else self._guards_of_all_reads(block)
        if not masks and not unread:
            raise ScheduleError(name, block, "it masks no terms by their indices, and its consumers read all of it")
        if masks:
            block.values = (block.values[0].args[1],)
        block.domain = (*block.domain, *masks)
        block.needed = tuple(dict.fromkeys((*block.needed, *unread)))

    def _guards_of_all_reads(self, block: Block) -> list[Guard]:
        """The guards, in terms of a block's own axes, under which each read of its result stands."""
        shared: list[Guard] | None = None
        for consumer in self.tree.consumers(block):
            for load in (load for load in consumer.loads if load.args[0] in block.tensors):
                own = {index.atom: axis.index for index, axis in zip(load.args[1:], block.axes, strict=True)}
                rewriter = Rewriter({atom: axis for atom, axis in own.items() if isinstance(atom, Var)})
                guards = [
                    rewriter.index(guard)
                    for guard in (*consumer.domain, *consumer.needed)
                    if all(used in own for used in guard.uses if isinstance(used, Var))
                ]
                shared = guards if shared is None else [guard for guard in shared if guard in guards]
        return shared or []


def _masks(block: Block) -> list[Guard]:
    """The guards outside which a reduction's term is its identity."""
    value, *others = block.values
    if block.reducer is None or others or value.op != "select" or value.args[2] is not block.reducer.identity[0]:
        return []
    parts = expr.conjuncts(value.args[0])
    can_fail = any(isinstance(used, Site) and used is not VOUCHED for used in value.args[0].uses)
    return [] if can_fail or any(part.op != "below_zero" for part in parts) else [part.args[0] for part in parts]
