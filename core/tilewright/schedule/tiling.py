"""The primitive that runs several nests, such as those of a scan, on one tile at a time.

    for i in range(8): c[i] = 0                 for tile in range(2):
    for step in ordered(5):                         for i in range(4): c[tile*4 + i] = 0
        for i in range(8): c[i] += ...    ->        for step in ordered(5):
    for i in range(8): y[i] = c[i]                      for i in range(4): c[tile*4 + i] += ...
                                                    for i in range(4): y[tile*4 + i] = c[tile*4 + i]

That is legal along an axis on which the nests are independent: each block reads the others' results only at its own
position. Here `c` then needs room for only four elements.
"""

from collections.abc import Mapping, Sequence

from tilewright.ir.guards import at_least, less_than
from tilewright.ir.index import ZERO, Index, Var, as_index, ceil_div
from tilewright.ir.interval import Interval, is_negative
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop, LoopKind, LoopTree, TreeNode, blocks_in, loops_around, nest, nest_of
from tilewright.schedule.base import BlockRef, ScheduleError, primitive
from tilewright.schedule.loops import LoopPrimitives

SharedAxis = Mapping[Tensor, int]
"""Where one axis lies in each of the tensors that have it."""


class TilingPrimitives(LoopPrimitives):
    @primitive
    def tile_nests(
        self, first: BlockRef, last: BlockRef, sizes: Sequence[int | None], *, keep_whole: bool = False
    ) -> list[Loop]:
        """Run the nests from that of `first` to that of `last` on one tile at a time. Returns the loops over the tiles.

        `sizes` has the size of a tile along each axis of `first`, or None for an axis that stays whole. Each block's
        own loops shrink to the tile. So does the storage of each tensor that no other nest uses, unless `keep_whole`.
        A block that lacks one of the axes is computed again for each tile.
        """
        name = "tile_nests"
        lead = self._find(name, first)
        nests = self.tree.body[self.tree.position(lead) : self.tree.position(self._find(name, last)) + 1]
        if not nests:
            raise ScheduleError(name, lead, "it comes after the last block")
        is_list = isinstance(sizes, list | tuple) and len(sizes) == len(lead.axes)
        if not is_list or not any(sizes) or not all(n is None or (type(n) is int and n > 0) for n in sizes):
            reason = f"give a positive size or None for each of its {len(lead.axes)} axes, and not only None: {sizes}"
            raise ScheduleError(name, lead, reason)
        blocks = blocks_in(nests)
        self._require_pure(name, *blocks)
        for block in blocks:
            if block.placed or len(blocks_in([nest_of(block)])) > 1 or _is_tiled(block):
                raise ScheduleError(name, block, "it shares its loops with another block; tile the nests first")
        chosen = {axis: size for axis, size in enumerate(sizes) if size is not None}
        shared = {axis: shared_axis(self.tree, nests, lead, axis, keep_whole=keep_whole) for axis in chosen}
        own_loops = {axis: self._loops_along(name, blocks, shared[axis]) for axis in chosen}

        tile_loops = []
        tiles = []
        for axis, size in chosen.items():
            extent = lead.axes[axis].extent
            size = size if extent.terms else max(min(size, extent.const), 1)
            tile_loops.append(self._new_loop(f"{lead.axes[axis].name}.tile", ceil_div(extent, size)))
            tiles.append((shared[axis], Interval(tile_loops[-1].var.index * size, as_index(size - 1))))
            for block in blocks:
                if block in own_loops[axis]:
                    self._shrink(own_loops[axis][block], block, tile_loops[-1], size)
        if not keep_whole:
            for block in blocks:
                if _is_private(self.tree, block, blocks):
                    self.tree.change_storage(block, region=_region(block, tiles))
        start = self.tree.position(lead)
        self.tree.body[start : start + len(nests)] = nest(tile_loops, self.tree.body[start : start + len(nests)])
        tile_loops[-1].holds_nests = True
        return tile_loops

    def _loops_along(self, name: str, blocks: Sequence[Block], shared: SharedAxis) -> dict[Block, Loop]:
        """The loop that runs along a shared axis, for each block that has the axis."""
        found = {}
        for block in blocks:
            if (axis := _own_axis(block, shared)) is None:
                continue
            loop = next((loop for loop in loops_around(block) if loop.var.index is block.bind(axis.index)), None)
            if loop is None or loop.kind is not LoopKind.SERIAL or loop.var.extent is not axis.extent:
                raise ScheduleError(name, block, f"its loop over '{axis.name}' has been changed; tile the nests first")
            self._require_plain(name, loop)
            found[block] = loop
        return found

    def _shrink(self, loop: Loop, block: Block, tiles: Loop, size: int) -> None:
        """Make a block's loop run over one tile."""
        within = Loop(Var(loop.name, size))
        position = tiles.var.index * size + within.var.index
        self.tree.substitute(loop.body, {loop.var: position})
        if not is_negative(at_least(loop.extent, tiles.var.extent * size)):
            block.guards.append(less_than(position, loop.extent))
        self._replace([loop], [within])


def shared_axis(
    tree: LoopTree, nests: Sequence[TreeNode], lead: Block, axis: int, *, keep_whole: bool = False
) -> SharedAxis:
    """Follow one axis of `lead` through the reads among some nests. Raise an error unless they can be tiled on it."""
    blocks = blocks_in(nests)
    written = {tensor for block in blocks for tensor in block.tensors}
    reads = [
        (block, load.args[0], load.args[1:]) for block in blocks for load in block.loads if load.args[0] in written
    ]
    together = {tensor: block.tensors for block in blocks for tensor in block.tensors}
    shared = dict.fromkeys(lead.tensors, axis)
    known = 0
    while len(shared) > known:
        known = len(shared)
        for block, tensor, indices in reads:
            own = [var.index for var in block.axes]
            if tensor in shared and block.tensors[0] not in shared and indices[shared[tensor]] in own:
                shared |= dict.fromkeys(block.tensors, own.index(indices[shared[tensor]]))
            elif tensor not in shared and block.tensors[0] in shared and own[shared[block.tensors[0]]] in indices:
                shared |= dict.fromkeys(together[tensor], indices.index(own[shared[block.tensors[0]]]))

    along = lead.axes[axis]
    for block, tensor, indices in reads:
        if tensor in shared and not _is_at(indices[shared[tensor]], _own_axis(block, shared), along.extent):
            reason = f"along '{along.name}', it reads '{tree.names[tensor]}' at other positions than its own"
            raise ScheduleError("tile_nests", block, reason)
    for block in blocks:
        if (own_axis := _own_axis(block, shared)) is not None and own_axis.extent is not along.extent:
            raise ScheduleError("tile_nests", block, f"its axis '{own_axis.name}' is not as long as '{along.name}'")
        if own_axis is None and (keep_whole or not _is_private(tree, block, blocks)):
            reason = f"it lacks the axis '{along.name}', so every tile would write all of its result"
            raise ScheduleError("tile_nests", block, reason)
    return shared


def _own_axis(block: Block, shared: SharedAxis) -> Var | None:
    return block.axes[shared[block.tensors[0]]] if block.tensors[0] in shared else None


def _is_at(index: Index, axis: Var | None, extent: Index) -> bool:
    """Whether an index is the position on this axis. A read of an axis with one element may be written as 0."""
    return (axis is not None and index is axis.index) or (index is ZERO and extent.hi <= 1)


def _is_tiled(block: Block) -> bool:
    return any(loop.holds_nests and not loop.carried for loop in loops_around(block))


def _is_private(tree: LoopTree, block: Block, group: Sequence[Block]) -> bool:
    """Whether only a group of blocks uses the result of this one."""
    users = [*tree.writers(block.tensors[0]), *tree.consumers(block)]
    return all(user in group for user in users) and not any(tensor in tree.outputs for tensor in block.tensors)


def _region(block: Block, tiles: Sequence[tuple[SharedAxis, Interval]]) -> tuple[Interval, ...]:
    region = [Interval(ZERO, axis.extent - 1) for axis in block.axes]
    for shared, tile in tiles:
        if block.tensors[0] in shared:
            region[shared[block.tensors[0]]] = tile
    return tuple(region)
