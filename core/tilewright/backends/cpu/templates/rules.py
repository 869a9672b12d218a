"""The rules of last resort. Between them they take any block, so every compute runs on a CPU."""

import contextlib
import math
from collections.abc import Sequence

from tilewright.backends.cpu.templates.tiles import lanes_for, parallel_knob
from tilewright.backends.nests import PIECE, cut_reduction, gathers, kept_and_reduced, sums_floats, unroll_and_vectorize
from tilewright.backends.sizes import even_tile
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Decline, Rule
from tilewright.ir import expr
from tilewright.ir.division import ravel, unravel
from tilewright.ir.index import Binary, Index, Var, volume
from tilewright.ir.rewrite import Rewriter, typical
from tilewright.ir.tree import Block, Loop
from tilewright.schedule import Schedule, ScheduleError
from tilewright.target import Target

_LONG_REDUCTION = 1 << 13
_TRANSPOSED_RUN = 256
"""A transpose reads so many elements in a row from each place, which is enough for the hardware to prefetch them."""


class Elementwise(Rule, target="cpu", name="elementwise"):
    """Vectors along the longest run of inner axes that all reads agree on, and threads over the rest."""

    def check(self, s: Schedule, block: Block, target: Target) -> None:
        if block.reducer is not None:
            raise Decline("it is a reduction")

    def knobs(self, s: Schedule, block: Block, target: Target) -> Knobs:
        return {"vectors": Choice(1, 2, 4, default=1), "parallel": parallel_knob(s.loops(block))}

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        if not (loops := s.loops(block)):
            return
        if period := _period(block, loops[-1], target):
            loops[-1:] = s.split(loops[-1], [None, period])
        run = _inner_run(block, loops)
        outer = loops[: -len(run)]
        across = _transposed_loop(block, loops, run)
        if across is not None:
            end = outer.index(across) + 1
            joined = _inner_run(block, outer[:end])
            outer[end - len(joined) : end] = [across := s.fuse(*joined)]
        inner = s.fuse(*run)
        lanes = _lanes(block, inner, target)
        steps = even_tile(math.ceil(typical(inner.extent) / (lanes * config["vectors"])), 1 if across else 64)
        chunk, step, vector, lane = s.split(inner, [None, steps, config["vectors"], lanes])
        if across is not None:  # A tile uses up each line that it gathers from, while that is still in the cache.
            outer[outer.index(across)], square, row = s.split(across, [None, max(_TRANSPOSED_RUN // lanes, 1), lanes])
            s.reorder(*outer, chunk, square, step, row)  # Lowering transposes each square in registers.
        unroll_and_vectorize(s, vector, lane)
        if config["parallel"]:
            s.parallel(s.fuse(*outer, chunk))


def _period(block: Block, loop: Loop, target: Target) -> int | None:
    """A number of a loop's iterations after which a read wraps around, as a tile's does, if that fills a vector."""
    for atom, _ in (term for index in _indices(block) for term in index.terms):
        if isinstance(atom, Binary) and atom.op == "mod" and atom.a is loop.var.index and not atom.b.terms:
            return atom.b.const if atom.b.const >= _lanes(block, loop, target) else None
    return None


def _transposed_loop(block: Block, loops: list[Loop], run: Sequence[Loop]) -> Loop | None:
    """If a read is scattered along the inner run, an outer loop along which it is contiguous."""
    offsets = [ravel([block.bind(index) for index in load.args[1:]], load.args[0].shape) for load in block.loads]
    moving = [loop for loop in run if loop.extent != 1]
    scattered = [offset for offset in offsets if moving and offset.coefficient(moving[-1].var) not in (0, 1)]
    for end, loop in enumerate(loops[: -len(run)], start=1):
        if scattered and all(offset.coefficient(loop.var) == 1 for offset in scattered):
            return loop if typical(volume(each.extent for each in _inner_run(block, loops[:end]))) >= 16 else None
    return None


class Reduction(Rule, target="cpu", name="reduction"):
    """Vectors along whichever of the kept and the reduced axes lies contiguous, with an elementwise consumer fused."""

    def check(self, s: Schedule, block: Block, target: Target) -> None:
        if block.reducer is None:
            raise Decline("it is not a reduction")

    def knobs(self, s: Schedule, block: Block, target: Target) -> Knobs:
        kept, reduced = kept_and_reduced(s, block)
        across = gathers(block, kept) <= gathers(block, reduced) and typical(volume(k.extent for k in kept)) > 1
        return {
            "along": Choice("kept", "reduced", default="kept" if across else "reduced"),
            "vectors": Choice(1, 2, 4, default=4 if len(block.values) == 1 else 1),
            "parallel": parallel_knob(s.loops(block)),
        }

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        kept, reduced = kept_and_reduced(s, block)
        if reduced and (config["along"] == "reduced" or not kept):
            tile = _along_reduced(s, block, target, config)
        else:
            tile = _along_kept(s, block, target, config) if kept else None
        if tile is not None:
            _write_back(s, block, tile)


def _along_kept(s: Schedule, block: Block, target: Target, config: Config) -> Loop:
    kept, _ = kept_and_reduced(s, block)
    moving = max((n for n, loop in enumerate(kept) if loop.extent != 1), default=len(kept) - 1)
    partial = _in_pieces(s, block)
    kept, reduced = kept_and_reduced(s, block)
    # A tile of the pieces must be a box, so then only one axis that moves can be in the vector.
    run = _inner_run(block, kept) if partial is None else kept[moving:]
    outer = kept[: -len(run)]
    inner = s.fuse(*run)
    lanes = _lanes(block, inner, target)
    vectors = even_tile(math.ceil(typical(inner.extent) / lanes), config["vectors"])
    chunk, vector, lane = s.split(inner, [None, vectors, lanes])
    _vectors_inside(s, reduced, vector, lane)
    tile = s.fuse(*outer, chunk)
    if config["parallel"]:
        s.parallel(tile)
    if partial is not None:
        own = s.compute_at(partial, reduced[0])
        kept = own[: len(partial.axes)]
        reduced = own[len(partial.axes) :]
        _vectors_inside(s, reduced, *s.split(s.fuse(*kept[moving:]), [None, lanes]))
    return tile


def _vectors_inside(s: Schedule, reduced: Sequence[Loop], vector: Loop, lane: Loop) -> None:
    s.reorder(*reduced, vector, lane)
    unroll_and_vectorize(s, vector, lane)


def _in_pieces(s: Schedule, block: Block) -> Block | None:
    """Have a long float sum add up pieces first, since one running total would stop taking in small terms."""
    reduced = kept_and_reduced(s, block)[1]
    count = volume(loop.extent for loop in reduced)
    is_long = not isinstance(count, int) or count > 2 * PIECE
    if not is_long or not sums_floats(block):
        return None
    run = _inner_run(block, reduced)
    outer = [*reduced[: -len(run)], s.fuse(*run)]
    room = PIECE
    while isinstance(extent := outer[-1].extent, int) and 0 < extent <= room and len(outer) > 1:
        room //= extent
        outer.pop()
    return s.rfactor(s.fuse(*outer[:-1], s.split(outer[-1], [None, room])[0]))


def _along_reduced(s: Schedule, block: Block, target: Target, config: Config) -> Loop | None:
    """Each lane keeps a partial result, and the lanes are folded at the end."""
    kept, reduced = kept_and_reduced(s, block)
    inner = s.fuse(*_inner_run(block, reduced))
    few = typical(volume(loop.extent for loop in kept)) < target.threads or not kept
    if typical(inner.extent) > (2 if config["parallel"] and few else 8) * _LONG_REDUCTION:
        _along_reduced(s, cut_reduction(s, inner, _LONG_REDUCTION), target, config)
        return None
    lanes = _lanes(block, inner, target)
    vectors = min(config["vectors"], max(typical(inner.extent) // (4 * lanes), 1))
    partial = s.rfactor(s.split(inner, [None, vectors * lanes])[1])
    tile = None
    if kept:
        tile = s.fuse(*kept_and_reduced(s, block)[0])
        s.compute_at(partial, tile)
        if config["parallel"]:
            s.parallel(tile)
    kept, reduced = kept_and_reduced(s, partial)
    _vectors_inside(s, reduced, *s.split(kept[-1], [None, lanes]))
    return tile


def _write_back(s: Schedule, block: Block, tile: Loop) -> None:
    """Keep the accumulators in registers: hand each tile to the consumer, or else copy it out."""
    consumers = s.tree.consumers(block)
    if len(consumers) == 1:
        with contextlib.suppress(ScheduleError):
            s.reverse_compute_at(consumers[0], tile)
            return
    s.cache_write(block, at=tile)


def _lanes(block: Block, loop: Loop, target: Target) -> int:
    """As many as fit a register, of the widest type that is read (or, if none is, written)."""
    dtypes = [tensor.dtype for tensor in block.inputs or block.tensors]
    return lanes_for(loop.extent, max(dtypes, key=lambda dtype: dtype.bytes), target)


def _indices(block: Block) -> list[Index]:
    """Every offset that the block reads, and every index that it tests or uses as a value."""
    nodes = list(expr.walk(map(block.bind_expr, block.values)))
    offsets = [ravel(node.args[1:], node.args[0].shape) for node in nodes if node.op == "load"]
    return offsets + [node.args[0] for node in nodes if node.op in ("index", "below_zero")]


def _inner_run(block: Block, loops: Sequence[Loop]) -> Sequence[Loop]:
    """The most inner loops that can be fused while every index stays linear in the fused loop."""
    indices = _indices(block)
    for first in range(len(loops) - 1):
        run = loops[first:]
        fused = Var("fused", volume(loop.extent for loop in run))
        positions = unravel(fused.index, [loop.extent for loop in run])
        rewriter = Rewriter({loop.var: position for loop, position in zip(run, positions, strict=True)})
        only_one_moves = sum(loop.extent != 1 for loop in run) <= 1
        if only_one_moves or all(rewriter.index(index).coefficient(fused) is not None for index in indices):
            return run
    return loops[-1:]
