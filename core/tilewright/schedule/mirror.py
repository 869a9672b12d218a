"""Gives a second block the same iteration space as part of another block's nest."""

from collections.abc import Callable

from tilewright.ir.index import Var
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tree import Block, Loop, TreeNode, loops_around, nest


def mirror(source: Block, top: TreeNode, follower: Block, rename: Callable[[str], str] = str) -> list[TreeNode]:
    """Nest `follower` in copies of the spatial loops from `top` down to `source`, so that it visits the same elements.

    `follower.steps` must already carry its axes to those of `source`.
    """
    around = loops_around(source)
    originals = [loop for loop in around[around.index(top) :] if not loop.is_reduction] if isinstance(top, Loop) else []
    copies = [Loop(Var(rename(loop.name), loop.var.extent), None, loop.kind, loop.thread) for loop in originals]
    step = Rewriter({original.var: copy.var.index for original, copy in zip(originals, copies, strict=True)})
    reducing = {loop.var for loop in source.reduction_loops}
    follower.steps = [*follower.steps, *source.steps, step]
    follower.guards = [step.index(guard) for guard in source.guards if guard.uses.isdisjoint(reducing)]
    return nest(copies, [follower])


def initialiser(block: Block, name: str) -> Block:
    """A new block that stores the identity of a reduction."""
    assert block.reducer is not None
    return Block(name, block.tensors, block.axes, block.reducer.identity, needed=block.needed)
