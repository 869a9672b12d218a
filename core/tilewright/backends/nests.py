"""What CPUs and GPUs alike ask of a plain loop nest, and the steps that their schedules share."""

from collections.abc import Sequence

from tilewright.dispatch.template import Decline
from tilewright.ir.division import ravel
from tilewright.ir.index import ZERO
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop, StepBlock, loops_in
from tilewright.schedule import Schedule, ScheduleError
from tilewright.schedule.base import BlockRef

PIECE = 256
"""At most so many floats go into one running total, which would otherwise stop taking in small terms."""
_OPTIONAL_STAGES = (
    "conv.pad",
    "conv.patch",
    "conv.samples",
    "pool.pad",
    "product.left",
    "product.right",
)
"""The names of the built-in stages that only some workloads have."""


def unroll_and_vectorize(s: Schedule, *loops: Loop) -> None:
    """Make the last loop a vector, and unroll the others."""
    for loop in loops[:-1]:
        s.unroll(loop)
    s.vectorize(loops[-1])


def inline(s: Schedule, *stages: Tensor | str | None) -> None:
    """Inline each of these stages that the kernel computes. One that is None, or ran while compiling, is left alone.

    A stage may also be given by its name. A name that no stage of the kernel has is an error.
    """
    for stage in stages:
        if isinstance(stage, str):
            _require_stage_named(s, stage)
        elif not isinstance(stage, Tensor | Block | None):
            raise ScheduleError("inline", stage, "expected a stage from work.stages, or the name of one")
    for block in s.blocks:
        if any(_computes(block, stage) for stage in stages):
            s.compute_inline(block)


def _require_stage_named(s: Schedule, name: str) -> None:
    if name not in (*_OPTIONAL_STAGES, *s.tree.names.values(), *(block.name for block in s.blocks)):
        raise ScheduleError("inline", name, "this kernel has no such stage", s.blocks)


def _computes(block: Block, stage: BlockRef | None) -> bool:
    return stage is block or stage == block.name or stage in block.tensors


def has_block(s: Schedule, stage: BlockRef | None) -> bool:
    """Whether the kernel computes this stage in a block of its own."""
    return any(_computes(block, stage) for block in s.blocks)


def is_packed(s: Schedule, stage: Tensor | None) -> bool:
    """Whether this stage ran while compiling, and so is an input of the kernel."""
    return stage in s.tree.inputs


def kept_and_reduced(s: Schedule, block: Block) -> tuple[list[Loop], list[Loop]]:
    """The loops around a block that run over its results, and those that it reduces."""
    loops = s.loops(block)
    return [loop for loop in loops if not loop.is_reduction], [loop for loop in loops if loop.is_reduction]


def cut_reduction(s: Schedule, loop: Loop, length: int) -> Block:
    """Have a new block reduce each run of so many iterations. Returns it, with its reduction innermost."""
    runs = s.rfactor(s.split(loop, [None, length])[0])
    kept, reduced = kept_and_reduced(s, runs)
    s.reorder(*kept, *reduced)
    return runs


def sums_floats(block: Block) -> bool:
    """Whether it is a sum that must be added in pieces if it is long, however its reducer was spelled."""
    return block.reducer is not None and block.reducer.is_sum and block.tensors[0].dtype.is_float


def step_loops(s: Schedule, block: Block) -> tuple[list[Loop], list[Loop]]:
    """The independent loops that hold all of a serial nest, and its other independent loops that have no exit."""
    nodes = [s.tree.body[s.tree.position(block)]]
    outer = []
    while len(nodes) == 1 and isinstance(nodes[0], Loop) and not nodes[0].is_ordered:
        outer.append(nodes[0])
        nodes = nodes[0].body
    return outer, [loop for loop in loops_in(nodes) if not loop.is_ordered and not has_exit(loop)]


def has_exit(loop: Loop) -> bool:
    return any(inner.may_exit for inner in loops_in([loop]))


def gathers(block: Block, loops: Sequence[Loop]) -> int:
    """How many reads would be scattered if the innermost of `loops` that moves were a vector."""
    moving = [loop for loop in loops if loop.extent != 1]
    if not moving:
        return len(block.loads) + 1
    offsets = [ravel([block.bind(index) for index in load.args[1:]], load.args[0].shape) for load in block.loads]
    return sum(offset.coefficient(moving[-1].var) not in (0, 1) for offset in offsets)


def require_rows(s: Schedule, block: Block) -> None:
    """Decline unless `block` starts a kernel that works a row at a time, as softmax and the norms do."""
    blocks = s.blocks
    (*rows, length) = s.output.tensors[0].shape or (1,)
    if block is not blocks[0] or not rows or s.output.reducer or not any(other.reducer for other in blocks):
        raise Decline("it does not start a kernel that reduces rows and then maps them")
    if any(isinstance(other, StepBlock) for other in blocks):
        raise Decline("the kernel has a serial block")
    if any(loop.carried for loop in loops_in(s.tree.body)):
        raise Decline("the kernel has a scan")
    if length == 1 or len(s.tree.body) < len(blocks):
        raise Decline("the result has no rows left, or some stages are placed already")
    for other in blocks:
        shape = other.tensors[0].shape
        if list(shape[:-1]) != rows or (other.reducer and (shape[-1], len(other.reduce_axes)) != (1, 1)):
            raise Decline(f"{other!r} has other rows than the result, or reduces more than one axis")
        for load in other.loads:
            pairs = zip(load.args[1:-1], other.axes, strict=False)
            stays = all(at is axis.index or (at is ZERO and axis.hi == 0) for at, axis in pairs)
            if load.args[0] not in s.tree.inputs and not stays:
                raise Decline(f"{other!r} reads across rows")
