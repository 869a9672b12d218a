"""Inlines the stages of a fused kernel that are not worth storing, before a template or a rule schedules it."""

import contextlib
from collections.abc import Sequence

from tilewright.ir import expr
from tilewright.ir.compute import MAX_DEPTH, depth_of_functions
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ir.serial import Serial
from tilewright.ir.tensor import Compute, Tensor
from tilewright.ir.tree import Block, StepBlock
from tilewright.schedule import Schedule, ScheduleError

_FREE_OPERATIONS = ("load", "const", "index", "select", "cast")
_MOST_READS = 40
_MAX_INDEX_COMPLEXITY = 96


def inline_cheap_stages(s: Schedule, keep: Sequence[Compute], templated: Tensor | None) -> None:
    """Inline every stage that has no arithmetic, or whose arithmetic would not be repeated.

    A template needs its result, which is `templated`, and all of its epilogue in one block. Those stages go first, so
    that no other takes up the depth that they need.
    """
    epilogue = {templated}
    for block in s.blocks:
        if not epilogue.isdisjoint(block.inputs):
            epilogue.update(block.tensors)
    consumers_first = s.blocks[::-1]
    for block in sorted(consumers_first, key=lambda block: epilogue.isdisjoint(block.tensors)):
        if any(x in s.tree.outputs for x in block.tensors) or not s.tree.consumers(block):
            continue
        if block.reducer is None and block.tensors[0].source not in keep and not _stays_in_place(s, block):
            is_free = all(node.op in _FREE_OPERATIONS or node.dtype == "bool" for node in expr.walk(block.values))
            depth = _depth(block) + max(map(_depth, s.tree.consumers(block)))
            if depth <= MAX_DEPTH and (is_free or _is_read_once(s, block)) and not _has_compounded(s, block):
                with contextlib.suppress(ScheduleError):  # It then stays a stage, which is just as right.
                    s.compute_inline(block)


def _stays_in_place(s: Schedule, block: Block) -> bool:
    """Whether the block is part of a serial block, or fills a tensor that a scan carries."""
    is_serial = isinstance(block, StepBlock) or isinstance(block.tensors[0].source, Serial)
    return is_serial or s.tree.scan_carrying(block.tensors[0]) is not None


def _depth(block: Block) -> int:
    """A function counts for what lowering expands it to."""
    return max(value.depth for value in block.values) + depth_of_functions(block.values)


def _is_read_once(s: Schedule, block: Block) -> bool:
    consumer, *others = s.tree.consumers(block)
    reads = {load.args[1:] for load in consumer.loads if load.args[0] in block.tensors}
    visits = typical(volume(axis.extent for axis in (*consumer.axes, *consumer.reduce_axes)))
    for steps in (loop for loop in s.loops(consumer) if loop.carried and loop not in s.loops(block)):
        visits *= typical(steps.extent)
    return not others and len(reads) == 1 and visits < 2 * typical(volume(block.tensors[0].shape))


def _has_compounded(s: Schedule, block: Block) -> bool:
    """Whether inlining has already made the reads of a block so many, or their indices so long, that it must stop.

    Each stage that is inlined may multiply both, so a chain of them would grow exponentially.
    """
    for consumer in s.tree.consumers(block):
        reads = [load.args[1:] for load in expr.loads(consumer.values) if load.args[0] in block.tensors]
        if len(reads) > _MOST_READS and len(expr.loads(block.values)) > 1:
            return True
        if any(sum(index.complexity for index in indices) > _MAX_INDEX_COMPLEXITY for indices in reads):
            return True
    return False
