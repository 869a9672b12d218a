"""Primitives that move a block next to its consumers or its producer, or inline it into them."""

import functools
from collections.abc import Sequence, Set

from tilewright.ir import expr
from tilewright.ir.expr import Expr, rounded
from tilewright.ir.guards import Guard, at_least, less_than
from tilewright.ir.index import ONE, ZERO, Index, Site, Var, is_size, minimum
from tilewright.ir.interval import Interval, covering, interval, is_negative
from tilewright.ir.rewrite import LoadRule, Rewriter
from tilewright.ir.tree import (
    SHARERS,
    VIRTUAL,
    Block,
    Loop,
    LoopKind,
    TreeNode,
    blocks_in,
    loops_around,
    loops_in,
    nest,
    nest_of,
    path_to,
)
from tilewright.schedule.base import BlockRef, ScheduleBase, ScheduleError, primitive
from tilewright.schedule.mirror import mirror


class PlacementPrimitives(ScheduleBase):
    @primitive
    def compute_at(self, block: BlockRef, loop: Loop, *, clamp: bool = False) -> list[Loop]:
        """In each iteration of a consumer's `loop`, compute just the tile of `block` that it reads, halo included.

        The tensor's storage shrinks to one tile. The block gets new loops, one per axis, which are returned. A tile
        whose scope is already "shared" or "subgroup" covers what all the threads that share it read. With `clamp`, a
        tile that overhangs the end of an axis repeats the last element there, and so needs no test.
        """
        name = "compute_at"
        block = self._block_to_change(name, block)
        self._require_intermediate(name, block)
        top = self._own_nest(name, block)
        consumers = self.tree.consumers(block)
        self._require_encloses(name, loop, consumers)
        self._require_stays_inside(name, block, loop)
        self._require_old_values(name, block, block.loads, self._place_before(loop, consumers[0]))
        self.tree.remove(top)
        return self._place(block, loop, clamp=clamp)

    @primitive
    def reverse_compute_at(self, block: BlockRef, loop: Loop) -> list[Loop]:
        """In each iteration of its producer's `loop`, run an elementwise `block` on the elements just finished.

        The block gets copies of the producer's spatial loops inside `loop`, which are returned.
        """
        name = "reverse_compute_at"
        block = self._block_to_change(name, block)
        self._require_live(name, loop)
        top = self._own_nest(name, block)
        inside = [producer for producer in self.tree.producers(block) if loop in loops_around(producer)]
        if not inside:
            raise ScheduleError(name, loop, f"it holds no producer of {block!r}")
        producer = inside[-1]
        self._require_pure(name, producer)
        self._require_uncarried(name, producer)
        self._require_stays_inside(name, block, loop)
        self._require_old_values(name, block, block.loads, producer)
        if any(other.tensors != producer.tensors for other in inside):
            raise ScheduleError(name, loop, f"it holds more than one producer of {block!r}")
        axes = self._elementwise_axes(name, block, producer)
        self._require_finished_in(name, producer, loop)
        self.tree.remove(top)
        return self._place_after(block, producer, loop, axes)

    @primitive
    def compute_inline(self, block: BlockRef) -> None:
        """Replace every read of a block's result by its expression."""
        name = "compute_inline"
        block = self._block_to_change(name, block)
        self._require_intermediate(name, block)
        top = self._own_nest(name, block)
        values = {consumer: self._inlined(name, block, consumer) for consumer in self.tree.consumers(block)}
        for consumer, inlined in values.items():
            self._require_stays_inside(name, block, consumer)
            self._require_old_values(name, block, expr.loads(inlined), consumer)
        self.tree.remove(top)
        for consumer, inlined in values.items():
            consumer.values = inlined

    @primitive
    def reverse_compute_inline(self, block: BlockRef) -> None:
        """Merge an elementwise block with its last producer. The merged block has the producer's loops."""
        name = "reverse_compute_inline"
        block = self._block_to_change(name, block)
        top = self._own_nest(name, block)
        if not (producers := self.tree.producers(block)):
            raise ScheduleError(name, block, "it reads only the kernel's inputs")
        producer = producers[-1]
        self._require_pure(name, producer)
        self._require_uncarried(name, producer)
        self._require_stays_inside(name, block, producer)
        self._require_old_values(name, block, block.loads, producer)
        self._require_intermediate(name, producer)
        if self.tree.consumers(producer) != [block]:
            raise ScheduleError(name, block, f"it is not the only consumer of {producer!r}")
        axes = self._elementwise_axes(name, block, producer)
        block.values = self._inlined(name, producer, block)
        block.steps = [Rewriter(axes), *producer.steps]
        block.guards = producer.guards
        self.tree.remove(top)
        self.tree.insert([block], producer)
        self.tree.remove(producer)

    def _place_before(self, loop: Loop, consumer: Block) -> TreeNode:
        """What a block that is put in `loop`, before a consumer, comes after: an earlier child, or the loop's start."""
        position = self.tree.position_in(loop, consumer)
        return loop.body[position - 1] if position else loop

    def _place(self, block: Block, loop: Loop, *, clamp: bool = False) -> list[Loop]:
        """Put a block inside `loop`, before its first consumer, in new loops over just the tile that is read there."""
        consumers = self.tree.consumers(block)
        reads = [at for consumer in consumers for tensor in block.tensors for at in consumer.accesses(tensor)]
        running = self._loops_served(block, loop)
        region = _bounding_box(block, reads, running)
        if clamp:
            _clamp_overhang(block, region)
        spatial = [self._new_loop(axis.name, part.span + 1) for axis, part in zip(block.axes, region, strict=True)]
        reducing = [self._new_loop(axis.name, axis.extent, block.tensors[0]) for axis in block.reduce_axes]
        bindings = {axis: new.var.index for axis, new in zip(block.reduce_axes, reducing, strict=True)}
        block.guards = []
        for axis, part, new in zip(block.axes, region, spatial, strict=True):
            bindings[axis] = position = part.first + new.var.index
            in_range = (at_least(position, 0), less_than(position, axis.extent))
            block.guards += [guard for guard in in_range if not is_negative(guard)]
        # An iteration in which a tail stops every consumer needs no tile. Lanes and virtual threads stay in step.
        running |= {outer.var for outer in path_to(loop) if outer.thread in ("lane", VIRTUAL)}
        needed = [_outer_guards(consumer.guards, running) for consumer in consumers]
        implied = _outer_guards(block.guards, {new.var for new in spatial})
        needed_by_all = [guard for guard in needed[0] if all(guard in each for each in needed)]
        block.guards += [guard for guard in needed_by_all if guard not in implied]
        block.steps = [Rewriter(bindings)]
        block.placed = True
        first_user = next(child for child in loop.body if consumers[0] in blocks_in([child]))
        self.tree.insert(nest([*spatial, *reducing], [block]), first_user)
        self.tree.change_storage(block, region=region)
        return [*spatial, *reducing]

    def _place_after(self, block: Block, producer: Block, loop: Loop, axes: dict[Var, Index]) -> list[Loop]:
        """Put an elementwise block inside `loop`, after its producer, in copies of the producer's spatial loops."""
        path: list[TreeNode] = [*loops_around(producer), producer]
        top = path[path.index(loop) + 1]
        block.steps = [Rewriter(axes)]
        nodes = mirror(producer, top, block, lambda name: self._unique_name("loop", name))
        self.tree.insert(nodes, top, after=True)
        is_output = any(tensor in self.tree.outputs for tensor in producer.tensors)
        if not is_output and self.tree.consumers(producer) == [block]:
            region = _bounding_box(producer, [producer.written], self._loops_served(producer, loop))
            self.tree.change_storage(producer, region=region)
        return loops_in(nodes)

    def _loops_served(self, block: Block, loop: Loop) -> set[Var]:
        """The variables of the loops that one tile of `block` at `loop` must serve.

        They are the loops inside `loop`, and the outer loops over threads that share the tile.
        """
        sharers = SHARERS.get(self.tree.storage_of(block.tensors[0]).scope or "", ())
        sharing = (outer for outer in path_to(loop) if outer.thread in sharers)
        return {other.var for other in (*loops_in(loop.body), *sharing)}

    def _inlined(self, name: str, producer: Block, consumer: Block) -> tuple[Expr, ...]:
        """The consumer's values, with each read of the producer replaced by the producer's expression."""
        if producer.reducer is not None:
            raise ScheduleError(name, producer, "a reduction cannot be inlined; use compute_at")

        def rule(value: Expr) -> LoadRule:
            return lambda indices: Rewriter(dict(zip(producer.axes, indices, strict=True))).expr(value)

        rules = (rule(rounded(value)) for value in producer.values)  # They round as they would if they were stored.
        rewriter = Rewriter(loads=dict(zip(producer.tensors, rules, strict=True)))
        values = tuple(map(rewriter.expr, consumer.values))
        if not _sites(consumer.values) <= _sites(values):
            raise ScheduleError(name, producer, f"the range check on an index in {consumer!r} would be lost")
        return values

    def _require_intermediate(self, name: str, block: Block) -> None:
        if any(tensor in self.tree.outputs for tensor in block.tensors):
            raise ScheduleError(name, block, "it is an output of the kernel, so all of it must be stored")

    def _require_stays_inside(self, name: str, block: Block, place: TreeNode) -> None:
        """Refuse to move a block's work out of the steps of its scan, or out of the loop over its tiles."""
        holder = nest_of(block).parent
        if holder is not None and holder is not place and holder not in loops_around(place):
            raise ScheduleError(name, block, f"it cannot leave {holder!r}, whose tiles or steps it works on")

    def _require_old_values(self, name: str, block: Block, loads: Sequence[Expr], place: TreeNode) -> None:
        """Refuse to read a carried tensor at a place where this step may have overwritten it already.

        The block that overwrites the tensor may still read each element as it does so.
        """
        for load in loads:
            tensor, *indices = load.args
            steps = self.tree.scan_carrying(tensor)
            if steps is None or steps not in loops_around(place):
                continue
            carry = self.tree.writers(tensor)[-1]
            in_place = place is carry and all(
                index is axis.index or (index is ZERO and axis.extent is ONE)
                for index, axis in zip(indices, carry.axes, strict=True)
            )
            if not in_place and self.tree.position_in(steps, place) >= self.tree.position_in(steps, carry):
                raise ScheduleError(name, block, f"it would read '{self.tree.names[tensor]}' as the step overwrites it")

    def _require_encloses(self, name: str, loop: Loop, consumers: Sequence[Block]) -> None:
        """Refuse a loop that does not enclose all the consumers."""
        self._require_live(name, loop)
        self._require_pure(name, *consumers)
        shared = [outer for outer in loops_around(consumers[0]) if all(outer in loops_around(c) for c in consumers)]
        for consumer in consumers:
            if loop not in loops_around(consumer):
                raise ScheduleError(name, loop, f"the consumer {consumer!r} is not inside it", shared)
        self._require_outside_vectors(name, loop)

    def _require_outside_vectors(self, name: str, loop: Loop) -> None:
        path = path_to(loop)
        for depth, outer in enumerate(path):
            if outer.kind is LoopKind.VECTOR:
                raise ScheduleError(name, loop, "no block can be placed inside a vector", path[:depth])

    def _require_finished_in(self, name: str, producer: Block, loop: Loop) -> None:
        """Refuse a loop unless each of its iterations finishes the elements of `producer` that it starts."""
        around = loops_around(producer)
        if loop not in around:
            raise ScheduleError(name, loop, f"{producer!r} is not inside it", around)
        if any(loop not in loops_around(writer) for writer in self.tree.writers(producer.tensors[0])):
            raise ScheduleError(name, loop, f"the identity of {producer!r} is stored outside it; decompose last")
        self._require_outside_vectors(name, loop)
        if reducing := producer.reduction_loops:
            finished = around[: around.index(reducing[0])]
            if loop not in finished:
                raise ScheduleError(name, loop, f"the reduction of {producer!r} is not complete in it", finished)

    def _elementwise_axes(self, name: str, block: Block, producer: Block) -> dict[Var, Index]:
        """Map each axis of `block` to an axis of `producer`. The block must read the producer once for each element."""
        if block.placed or block.reducer is not None:
            raise ScheduleError(name, block, "it is a reduction" if block.reducer else "it has already been placed")
        position = functools.partial(self.tree.position_in, nest_of(block).parent)
        for other in self.tree.producers(block):
            is_from_last_step = self.tree.scan_carrying(other.tensors[0]) in loops_around(block)
            if other.tensors != producer.tensors and position(other) >= position(producer) and not is_from_last_step:
                raise ScheduleError(name, block, f"it also reads {other!r}, which is not complete by then")
        reads = {load.args[1:] for load in block.loads if load.args[0] in producer.tensors}
        pairs = [(index.atom, axis) for index, axis in zip(next(iter(reads)), producer.axes, strict=True)]
        axes = {own: axis.index for own, axis in pairs if isinstance(own, Var) and own.extent is axis.extent}
        unmatched = [axis for axis in block.axes if axis not in axes]
        unmatched += [axis for axis in producer.axes if axis.index not in axes.values()]
        if len(reads) > 1 or any(axis.extent is not ONE for axis in unmatched):
            raise ScheduleError(name, block, f"it does not read {producer!r} element by element; use compute_at")
        return {axis: axes.get(axis, ZERO) for axis in block.axes}


def _bounding_box(block: Block, accesses: Sequence[Sequence[Index]], running: Set[object]) -> tuple[Interval, ...]:
    """The part of a block's result that `accesses` can touch while some loops run."""
    return tuple(covering([at[n] for at in accesses], running, axis.extent) for n, axis in enumerate(block.axes))


def _clamp_overhang(block: Block, region: Sequence[Interval]) -> None:
    """Lengthen each axis whose end the tile may pass. The added elements repeat the axis's last one."""
    longer = {
        axis: Var(axis.name, axis.extent + part.span)
        for axis, part in zip(block.axes, region, strict=True)
        if not part.span.terms and part.span.const and not is_negative(less_than(part.last, axis.extent))
    }
    rewriter = Rewriter({axis: minimum(new.index, axis.extent - 1) for axis, new in longer.items()})
    block.axes = tuple(longer.get(axis, axis) for axis in block.axes)
    block.values = tuple(map(rewriter.expr, block.values))
    block.domain = tuple(map(rewriter.index, block.domain))


def _outer_guards(guards: Sequence[Guard], running: Set[object]) -> list[Guard]:
    """Guards without the running variables. Where one of these fails, the given guards fail in every iteration."""
    ranges = (interval(guard, running) for guard in guards)
    firsts = (found.first for found in ranges if found is not None)
    return [first for first in firsts if not is_size(first) and not is_negative(first)]


def _sites(values: Sequence[Expr]) -> set[Site]:
    """The run-time checks in some expressions."""
    return {used for value in values for used in value.uses if isinstance(used, Site)}
