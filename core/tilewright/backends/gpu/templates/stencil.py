"""Convolution with no shared memory: each thread sums a small tile of pixels by filters in its registers."""

import itertools
import math
from collections.abc import Mapping
from typing import ClassVar

from tilewright.backends.contraction import or_zero
from tilewright.backends.gpu.templates.threads import (
    as_gpu,
    busy_threads,
    in_registers,
    thread_tiles,
    threads_knob,
    unroll_short,
)
from tilewright.backends.nests import has_block, inline
from tilewright.backends.sizes import round_up
from tilewright.backends.workloads import channels_last
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, ceil_div, volume
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import Loop
from tilewright.ops.convolution import Convolution
from tilewright.schedule import Schedule

_QUAD = 4


class Stencil(Template, target="gpu", name="direct"):
    """Channels last, with vectors of filters. Padding is never stored, and neighbouring outputs share their loads."""

    lanes: ClassVar[tuple[int, ...]] = (1, 2, 4)
    """The vectors that the device likes, shortest first."""
    run: ClassVar[int] = 1
    """How many channels lie together in the packed weights."""
    instruction: ClassVar[Intrinsic | None] = None
    """A dot product that takes a whole run at once, such as `DOT4`. With None, the sums are vector arithmetic."""

    def check(self, work: Workload) -> None:
        c = Convolution(work.inputs, work.attrs)
        if volume(c.shape) == 0:
            raise Decline("the result is empty")
        if c.groups != 1 and not isinstance(c.group_filters, int):
            raise Decline("the number of filters in a group must be static")

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return channels_last(work)

    def knobs(self, work: Workload) -> Knobs:
        c = Convolution(work.inputs, work.attrs)
        lanes = (c.result.blocks["C"],) if c.result.blocks else self.lanes
        best = min(self._tiles(c, lanes), key=lambda tile: _cost(c, work, *tile))
        count = typical(volume(c.shape)) // math.prod(best)
        rows = (1,) if len(c.axes) == 1 else (1, 2, 4)
        return {
            "rows": Choice(*rows, default=best[0]),
            "columns": Choice(1, 2, 3, 4, 7, default=best[1]),
            "vectors": Choice(1, 2, default=best[2]),
            "lanes": Choice(*lanes, default=best[3]),
            "threads": threads_knob(work.target, count),
        }

    def _tiles(self, c: Convolution, lanes: tuple[int, ...]) -> list[tuple[int, ...]]:
        """List tiles as (rows, columns, vectors, lanes), such that a vector reads one channel or neighbouring ones."""
        along = c.filters if c.groups == 1 or c.group_filters == 1 else c.group_filters
        whole = [n for n in lanes if c.groups == 1 or (isinstance(along, int) and along % n == 0)] or lanes[:1]
        tiles = itertools.product((1, 2)[: len(c.axes)], (1, 2, 3, 4, 7), (1, 2), whole[-2:])
        return [t for t in tiles if c.groups == 1 or t[2] == 1 or typical(c.group_filters) % (t[2] * t[3]) == 0]

    def _extents(self, c: Convolution, config: Config) -> tuple[list[int], int]:
        """What the outputs on each spatial axis, and the filters, are padded to multiples of."""
        return [1, config["rows"], config["columns"]][-len(c.axes) :], config["vectors"] * config["lanes"]

    def compute(self, work: Workload, config: Config) -> Stages:
        """The stages are the padded `image`, a `patch` of it or None, the `packed` weights and the `sums`."""
        c = Convolution(work.inputs, work.attrs)
        tile, width = self._extents(c, config)
        outputs = [round_up(axis.outputs, size) for axis, size in zip(c.axes, tile, strict=True)]
        filters = round_up(c.filters, width)
        window = [axis.window for axis in c.axes]
        shape = c.widen(outputs, filters)
        taps = c.taps()
        channel = reduction.reduce_axis(c.group_channels, "kc")
        rank = len(window)
        run = self.run

        def pack(*at: Index) -> Expr:
            return or_zero(at[-1] // run < c.filters, c.weight(at[-1] // run, at[:-2], at[-2] * run + at[-1] % run))

        def gather(image: Index, *at: Index) -> Expr:
            return or_zero(expr.TRUE, c.data(image, at[:rank], at[rank:-1], at[-1]))

        runs = ceil_div(c.group_channels, run)
        packed = compute([*window, runs, filters * run], pack, name="conv.packed", in_bounds=True)
        patch = None
        if _reads_quads(c, width):
            sizes: list[Size] = [c.batch, *outputs, *window, c.groups * c.group_channels]
            patch = compute(sizes, gather, name="conv.patch", in_bounds=True)

        def accumulate(*at: Index) -> Expr:
            image, position, filter_ = c.roles(at)
            place = [image, *position, *taps, c.group_of(filter_) * c.group_channels + channel]
            data = gather(*place) if patch is None else patch[place]
            weight = packed[*taps, channel // run, filter_ * run + channel % run]
            return reduction.sum(data.astype(c.dtype) * weight.astype(c.dtype), over=[*taps, channel])

        sums = compute(shape, accumulate, name="conv.acc", axes=c.result.letters.lower(), in_bounds=True)
        result = compute(c.shape, lambda *at: sums[at], name="conv", axes=c.result.letters.lower(), in_bounds=True)
        return Stages(result, image=c.padding_stage(), patch=patch, packed=packed, sums=sums)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        inline(s, work.stages.image)
        self.sum_in_registers(s, work, config)

    def _tile_outputs(self, s: Schedule, c: Convolution, config: Config) -> Loop:
        sizes = {"C": config["vectors"], **dict(zip(c.spatial, self._extents(c, config)[0], strict=True))}
        tile = [sizes.get(letter, 1) for letter in c.result.letters]
        return thread_tiles(s, s.loops(s.output), tile, config["lanes"], config["threads"])

    def sum_in_registers(self, s: Schedule, work: Workload, config: Config) -> None:
        """Schedule all but the padding: a tile of outputs for each thread, and its sums in registers."""
        stages = work.stages
        thread = self._tile_outputs(s, Convolution(work.inputs, work.attrs), config)
        if self.instruction is not None:
            _sum_by_instruction(s, stages, thread, self.instruction)
            return
        *taps, channel = in_registers(s, stages.sums, thread, config["lanes"])
        if has_block(s, stages.patch):
            quad, channel = s.split(channel, [None, _QUAD])
            s.unroll(channel)
            in_registers(s, stages.patch, quad, _QUAD)
        else:
            unroll_short(s, [*taps, channel], 9)


def _sum_by_instruction(s: Schedule, stages: Stages, thread: Loop, instruction: Intrinsic) -> None:
    """Add a run of channels to each of a thread's sums with one dot product, straight from global memory."""
    inline(s, stages.patch, stages.packed)
    loops = s.compute_at(stages.sums, thread)
    cells = [loop for loop in loops if not loop.is_reduction]
    *outer_taps, last_tap, channel = (loop for loop in loops if loop.is_reduction)
    runs, run = s.split(channel, [None, instruction.width])
    s.reorder(*outer_taps, runs, last_tap, *cells, run)
    for loop in cells:
        s.unroll(loop)
    unroll_short(s, [*outer_taps, runs, last_tap], 3)
    s.tensorize(run, instruction)


class Narrow(Stencil, name="narrow"):
    """For groups with too few filters to fill a block's tile: neighbouring threads take neighbouring groups."""

    def estimate(self, work: Workload) -> float:
        return typical(Convolution(work.inputs, work.attrs).group_filters) / 12


def _reads_quads(c: Convolution, width: int) -> bool:
    """Whether a thread can load its data four channels at a time."""
    in_one_group = c.groups == 1 or typical(c.group_filters) % width == 0
    is_whole = isinstance(c.group_channels, int) and c.group_channels % _QUAD == 0 and c.group_channels > 0
    return in_one_group and is_whole and c.source.letters[-1] in "Cc"


def _cost(c: Convolution, work: Workload, rows: int, columns: int, vectors: int, lanes: int) -> float:
    """Weighs each thread's products, loads and spilled registers against the threads that a large tile leaves idle."""
    width = vectors * lanes
    target = as_gpu(work.target)
    tile = [1, rows, columns][-len(c.axes) :]
    threads = typical(c.batch, 1) * math.ceil(typical(c.filters) / width)
    threads *= math.prod(math.ceil(typical(axis.outputs) / size) for axis, size in zip(c.axes, tile, strict=True))
    taps = typical(volume(axis.window for axis in c.axes))
    sums = math.prod(tile) * width
    if c.groups != 1 and c.group_channels == 1:  # The window is unrolled, so each input is loaded once.
        spans = (
            (size - 1) * min(a.stride, typical(a.window)) + typical(a.window)
            for a, size in zip(c.axes, tile, strict=True)
        )
        loads = (math.prod(spans) + taps) * width
        held = (columns + 3) * width
    else:
        loads = taps * (math.prod(tile) + width)
        held = _QUAD * math.prod(tile) + width
    spills = max(sums + held + 8 - target.registers, 0)
    work_each = taps * sums + 4 * loads * (1 + 1 / lanes) + 8 * taps * spills
    return max(threads, busy_threads(target) // 4) * work_each
