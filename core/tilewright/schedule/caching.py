"""Primitives about memory: staged copies, scopes, stored layouts and prefetching."""

from collections.abc import Sequence

from tilewright.ir import expr
from tilewright.ir.dtype import DType, DTypeLike, as_dtype
from tilewright.ir.expr import Expr
from tilewright.ir.index import Var
from tilewright.ir.rewrite import OperationRewriter
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Digit, Loop, PrefetchHint, Storage, blocks_in, loops_around, nest_of, path_to
from tilewright.schedule.base import BlockRef, ScheduleError, primitive
from tilewright.schedule.placement import PlacementPrimitives


class CachingPrimitives(PlacementPrimitives):
    @primitive
    def cache_read(
        self,
        block: BlockRef,
        tensor: Tensor | str,
        scope: str | None = None,
        at: Loop | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> Block:
        """Make `block` read a copy of `tensor`, and return the block that copies.

        The whole copy is made beforehand, unless `at` names a loop. Then each iteration copies the tile that it reads.
        If the block converts all that it reads of the tensor to one `dtype`, the copy can do that for it, once.
        """
        name = "cache_read"
        block = self._block_to_change(name, block)
        tensor = self._tensor(name, tensor)
        if not block.reads(tensor):
            options = [self.tree.names[read] for read in block.inputs]
            raise ScheduleError(name, block, f"it does not read '{tensor.name}'", options)
        if any(self.tree.in_one_nest(writer, block) for writer in self.tree.writers(tensor)):
            raise ScheduleError(name, block, f"it shares loops with the block that computes '{tensor.name}'")
        if at is not None:
            self._require_encloses(name, at, [block])
            reads = [load for load in block.loads if load.args[0] is tensor]
            self._require_old_values(name, block, reads, self._place_before(at, block))
        for writer in self.tree.writers(tensor):
            shared = [loop for loop in loops_around(block) if loop in loops_around(writer)]
            if shared and (at is None or shared[-1] not in path_to(at)):
                reason = f"'{tensor.name}' changes in each iteration of {shared[-1]!r}, so copy it there or further in"
                raise ScheduleError(name, block, reason, shared[-1:])
        converted = tensor.dtype if dtype is None else as_dtype(dtype)
        if converted is not tensor.dtype and not _always_converts(block, tensor, converted):
            raise ScheduleError(name, block, f"it does not convert all that it reads of '{tensor.name}' to {converted}")
        cache = self._cache_of(tensor, scope, converted)
        copy = self._copy([tensor], [cache], [f"{cache.name}.i{axis}" for axis in range(tensor.ndim)])
        copy.values = (copy.values[0].astype(converted),)

        def from_cache(node: Expr) -> Expr:
            read = node.args[0] if node.op == "cast" and converted is not tensor.dtype else node
            is_replaced = read.op == "load" and read.args[0] is tensor and node.dtype is converted
            return expr.load(cache, read.args[1:]) if is_replaced else node

        block.values = tuple(map(OperationRewriter(from_cache).expr, block.values))
        if at is None:
            self.tree.insert(self._plain_nest(copy), self.tree.body[self.tree.position(block)])
        else:
            self._place(copy, at)
        return copy

    @primitive
    def cache_write(self, block: BlockRef, scope: str | None = None, at: Loop | None = None) -> Block:
        """Make `block` write a cache, which is copied out afterwards, or a tile at a time `at` one of its loops.

        Returns the block that copies.
        """
        name = "cache_write"
        block = self._block_to_change(name, block)
        self._require_undecomposed(name, block)
        if any(self.tree.in_one_nest(user, block) for user in self.tree.consumers(block)):
            raise ScheduleError(name, block, "it shares loops with a consumer; set_scope moves such a tile")
        if at is not None:
            self._require_live(name, at)
            self._require_finished_in(name, block, at)
            self._require_stays_inside(name, block, at)
        elif (holder := nest_of(block).parent) is not None:
            raise ScheduleError(
                name, block, f"it works on the tiles or steps of {holder!r}; give a loop as at=", [holder]
            )
        results = block.tensors
        caches = tuple(self._cache_of(tensor, scope) for tensor in block.tensors)
        for loop in block.reduction_loops:
            loop.reduces = caches[0]
        block.tensors = caches
        copy = self._copy(caches, results, [axis.name for axis in block.axes])
        if at is None:
            self.tree.insert(self._plain_nest(copy), self.tree.body[self.tree.position(block)], after=True)
        else:
            self._place_after(
                copy, block, at, {own: axis.index for own, axis in zip(copy.axes, block.axes, strict=True)}
            )
        return copy

    @primitive
    def set_scope(self, block: BlockRef, scope: str) -> None:
        """Keep a block's result in "local" memory (registers or the stack), the "arena", or a scope of the target's.

        Without this, small tiles are local and the rest go to the arena, where each thread has a slice of its own. A
        GPU has "shared", the default for a tile that several threads fill, and may have "subgroup": the lanes'
        registers, which they read by shuffles.
        """
        block = self._block_to_change("set_scope", block)
        self._require_intermediate("set_scope", block)
        self.tree.change_storage(block, scope=scope)

    @primitive
    def transform_layout(self, block: BlockRef, order: Sequence[int | Sequence[int]], *, gap: int = 0) -> None:
        """Store a block's result, or its tile, with the axes in another order.

        An entry is an axis, or `(axis, size)` for the position within blocks of that size, in which case the plain
        entry counts the blocks. `[0, 1, 2, 3, (1, 8)]` stores NCHW as NCHW8c. The last block is padded. A `gap`
        of unused elements after each row keeps a column out of a single bank of shared memory.
        """
        name = "transform_layout"
        block = self._block_to_change(name, block)
        self._require_intermediate(name, block)
        inner = [tuple(entry) for entry in order if not isinstance(entry, int)]
        axes = sorted(entry for entry in order if isinstance(entry, int))
        if axes != list(range(len(block.axes))):
            raise ScheduleError(name, block, f"the order must name each of its {len(block.axes)} axes once: {order}")
        sizes = {entry[0]: entry[1] for entry in inner if len(entry) == 2 and entry[0] in axes and entry[1] > 0}
        if len(sizes) != len(inner):
            raise ScheduleError(name, block, f"a block is (axis, positive size), at most one per axis: {order}")
        if type(gap) is not int or gap < 0:
            raise ScheduleError(name, block, f"the gap must be a whole number of elements, got {gap!r}")
        layout = tuple(
            Digit(entry, sizes.get(entry, 1), None) if isinstance(entry, int) else Digit(entry[0], 1, entry[1])
            for entry in order
        )
        self.tree.change_storage(block, layout=layout, gap=gap)

    @primitive
    def double_buffer(self, block: BlockRef) -> None:
        """Fetch the next iteration's tile in shared memory while this one's is used. It takes twice the room."""
        name = "double_buffer"
        block = self._block_to_change(name, block)
        if not block.placed or self.tree.storage_of(block.tensors[0]).scope != "shared":
            raise ScheduleError(name, block, 'it is not a tile in "shared" memory; use set_scope, then compute_at')
        if block.reducer is not None:
            raise ScheduleError(name, block, "it is a reduction")
        self.tree.change_storage(block, is_double=True)

    @primitive
    def prefetch(
        self, tensor: Tensor | str, loop: Loop, distance: int = 1, *, spread: Loop | None = None, level: int = 1
    ) -> None:
        """During an iteration of `loop`, fetch into cache `level` what is used of `tensor`, `distance` iterations on.

        That part is taken as one run of memory, or as the same columns of some rows. It is fetched at once, or a
        share per iteration of the inner loop `spread`, which hides the wait behind the arithmetic.
        """
        name = "prefetch"
        tensor = self._tensor(name, tensor)
        spread = spread or loop
        self._require_live(name, loop, spread)
        if loop is not spread and loop not in loops_around(spread):
            raise ScheduleError(name, spread, f"it is not inside {loop!r}")
        if tensor not in (*self.tree.inputs, *self.tree.outputs):
            raise ScheduleError(name, loop, f"'{tensor.name}' is not an input or output of the kernel")
        if not any(block.accesses(tensor) for block in blocks_in([loop])):
            raise ScheduleError(name, loop, f"nothing in it uses '{tensor.name}'")
        if distance < 1 or level not in (1, 2, 3):
            raise ScheduleError(name, loop, "the distance must be positive, and the level 1, 2 or 3")
        spread.prefetches.append(PrefetchHint(tensor, loop, distance, level))

    def _cache_of(self, tensor: Tensor, scope: str | None, dtype: DType | None = None) -> Tensor:
        """A new tensor in `scope`, with the shape of this one, and by default with its dtype."""
        cache = self._register(Tensor(f"{tensor.name}.{scope or 'cache'}", tensor.shape, dtype or tensor.dtype))
        self.tree.storage[cache] = Storage(scope)
        return cache

    def _copy(self, sources: Sequence[Tensor], results: Sequence[Tensor], names: Sequence[str]) -> Block:
        """A new block that copies each of `sources` to the matching result. `names` are those of its axes."""
        axes = [Var(name, size) for name, size in zip(names, sources[0].shape, strict=True)]
        values = [expr.load(source, [axis.index for axis in axes]) for source in sources]
        return self._new_block(results, axes, values)


def _always_converts(block: Block, tensor: Tensor, dtype: DType) -> bool:
    """Whether each of the block's reads of a tensor serves only to be converted to this type."""
    reads = {load for load in block.loads if load.args[0] is tensor}
    users = [
        node for node in expr.walk(block.values) if any(arg in reads for arg in node.args if isinstance(arg, Expr))
    ]
    return reads.isdisjoint(block.values) and all(node.op == "cast" and node.dtype is dtype for node in users)
