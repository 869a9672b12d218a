"""The steps that GPU schedules are made of: a tile for each thread, sums in its registers, and loads done together."""

from collections.abc import Mapping, Sequence

from tilewright.backends.gpu.target import GPUTarget
from tilewright.backends.nests import has_block, unroll_and_vectorize
from tilewright.backends.sizes import covering_power, power_of_two
from tilewright.dispatch.knobs import Choice
from tilewright.ir.division import ravel
from tilewright.ir.index import ZERO, Size, Var, ceil_div
from tilewright.ir.rewrite import Rewriter, typical
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop, LoopKind, nest_of
from tilewright.schedule import Schedule
from tilewright.schedule.base import BlockRef
from tilewright.target import Target


def as_gpu(target: Target) -> GPUTarget:
    """The same target, typed as the `GPUTarget` that it must be."""
    assert isinstance(target, GPUTarget), f"target '{target}' has the key 'gpu', so it must be a GPUTarget"
    return target


def most_threads(target: Target) -> int:
    """The largest block that is worth using. Blocks of more than 256 threads gain nothing."""
    return power_of_two(min(as_gpu(target).max_threads, as_gpu(target).max_extents[0], 256))


def busy_threads(target: Target) -> int:
    """How many threads it takes to keep the whole device at work."""
    return as_gpu(target).compute_units * as_gpu(target).simd_width * 8


def threads_knob(target: Target, count: Size) -> Choice:
    """The size of a block, for so many threads that have nothing in common. Small work is spread over more blocks."""
    share = covering_power(typical(count) // (2 * as_gpu(target).compute_units))
    default = min(max(share, as_gpu(target).simd_width), 4 * as_gpu(target).simd_width, most_threads(target))
    return Choice(*(n for n in (16, 32, 64, 128, 256) if n <= most_threads(target)), default=default)


def whole_vectors(size: Size) -> list[int]:
    """The lengths of vector, shortest first, that leave an axis of this size with no tail."""
    return [n for n in (1, 2, 4) if n == 1 or (isinstance(size, int) and size % n == 0)]


def thread_tiles(s: Schedule, loops: Sequence[Loop], tile: Sequence[int], lanes: int, threads: int) -> Loop:
    """Give each thread a `tile` of these loops, the last counted in vectors. Returns the loop over a block's threads.

    Tiles are dealt out in the order of the loops, so no thread is idle but in the last block.
    """
    parts = [s.split(loop, [None, size]) for loop, size in zip(loops[:-1], tile, strict=False)]
    parts.append(s.split(loops[-1], [None, tile[-1], lanes]))
    outer = [part[0] for part in parts]
    inner = [loop for part in parts for loop in part[1:]]
    s.reorder(*outer, *inner)
    block, thread = s.split(s.fuse(*outer), [None, threads])
    s.bind(block, "block.x")
    s.bind(thread, "thread.x")
    unroll_and_vectorize(s, *inner)
    return thread


def in_registers(s: Schedule, block: BlockRef, at: Loop, lanes: int, *, clamp: bool = False) -> list[Loop]:
    """Compute a block's tile in registers, with vectors along its last axis. Returns the loops of its reduction."""
    *cells, last = (loop for loop in s.compute_at(block, at, clamp=clamp) if not loop.is_reduction)
    depth = s.block(block).reduction_loops
    cells += s.split(last, [None, lanes])
    s.reorder(*depth, *cells)
    unroll_and_vectorize(s, *cells)
    return depth


def unroll_short(s: Schedule, loops: Sequence[Loop], most: int) -> None:
    """Unroll the innermost of `loops`, for as long as their iterations come to at most so many."""
    for loop in reversed(loops):
        if not isinstance(loop.extent, int) or not 0 < loop.extent <= most:
            break
        s.unroll(loop)
        most //= loop.extent


def fill_together(s: Schedule, loops: Sequence[Loop], threads: Mapping[str, int], lanes: int) -> None:
    """Share out the loops of a tile in shared memory. `threads` are slowest first, and neighbours take neighbours."""
    s.reorder(*loops)
    last, lane = s.split(loops[-1], [None, lanes])
    iteration, *parts = s.split(s.fuse(*loops[:-1], last), [None, *threads.values()])
    for part, axis in zip(parts, threads, strict=True):
        s.bind(part, axis)
    unroll_short(s, [iteration], 16)
    s.vectorize(lane)


def is_contiguous(block: Block, axis: Var, lanes: int) -> bool:
    """Whether each aligned run of `lanes` along an axis is one vector, or one element, in every tensor that is read."""
    run = Var("run", ceil_div(axis.extent, lanes))
    lane = Var("lane", lanes)
    cut = Rewriter({axis: run.index * lanes + lane.index})
    steps = [ravel([*map(cut.index, load.args[1:])], load.args[0].shape).coefficient(lane) for load in block.loads]
    return 1 in steps and set(steps) <= {0, 1}


def finisher(s: Schedule, block: Block) -> Block:
    """The block that will store a reduction's results: its elementwise consumer if it has one, or else a new copy."""
    consumers = s.tree.consumers(block)
    if len(consumers) == 1 and not any(tensor in s.tree.outputs for tensor in block.tensors):
        (user,) = consumers
        reads = (zip(load.args[1:], user.axes, strict=True) for load in user.loads if load.args[0] in block.tensors)
        is_plain = all(loop.kind is LoopKind.SERIAL for loop in s.loops(user)) and user.reducer is None
        if (
            is_plain
            and not s.tree.is_revised(user.tensors[0])
            and nest_of(user).parent is None
            and s.tree.scan_carrying(user.tensors[0]) is None
            and user.tensors[0].shape == block.tensors[0].shape
            and all(at is axis.index or (at is ZERO and axis.hi == 0) for read in reads for at, axis in read)
        ):
            return user
    return s.cache_write(block)


def staged(s: Schedule, stage: Tensor | str, reader: BlockRef) -> Block:
    """The block that computes a stage. If the stage ran while compiling, a new block that copies it for `reader`."""
    return s.block(stage) if has_block(s, stage) else s.cache_read(reader, stage)
