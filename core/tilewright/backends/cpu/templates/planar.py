"""Convolution of NCHW data with weights that arrive at run time. Nothing is transposed, and no weight is packed.

Each channel is copied once with its padding, into a plane for each phase of the stride. Along a flattened plane, a tap
is then a fixed shift, so a vector of outputs takes one plain load and one weight. A vector runs on past the end of a
row; those few sums are dropped when the rows are written out.
"""

from tilewright.backends.cpu.templates.tiles import vectorize_by
from tilewright.backends.nests import unroll_and_vectorize
from tilewright.backends.sizes import even_tile, round_up
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import unravel
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, as_index, ceil_div, minimum, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import Loop
from tilewright.ops.convolution import Convolution
from tilewright.schedule import Schedule

_MOST_UNROLLED_TAPS = 25


class _Planar(Template, target="cpu", name="planar"):
    def check(self, work: Workload) -> None:
        c = Convolution(work.inputs, work.attrs)
        if (c.layout, c.out_layout) != ("NCHW", "NCHW") or not all(isinstance(a.window, int) for a in c.axes):
            raise Decline("the data and the result must be NCHW, and the window static")
        if work.constant[0] or volume(c.shape) == 0 or volume(c.x.shape) == 0:
            raise Decline("the data is constant or empty, or the result is empty")

    def estimate(self, work: Workload) -> float:
        """Constant weights cost nothing to pack, and their neighbours in a model are channels-last."""
        return 2.0 if work.constant[1] else 0.7

    def compute(self, work: Workload, config: Config) -> Stages:
        """The stages are the padded `planes`, the `sums` of a register tile, and `flat`, which holds a task's sums."""
        c = Convolution(work.inputs, work.attrs)
        width = config.get("vectors", config.get("strip")) * work.target.lanes(c.dtype)
        tall = config.get("rows", 1)
        reaches = [(typical(axis.window) - 1) * axis.dilation for axis in c.axes]
        down, across = c.axes
        pitch = as_index(across.outputs) + reaches[1] // across.stride
        tiles = ceil_div((down.outputs - 1) * pitch + across.outputs, width)
        rows = ceil_div(tiles * width + reaches[1] // across.stride, pitch) + reaches[0] // down.stride

        def plane(n: Index, channel: Index, *at: Index) -> Expr:
            cells = [spot * a.stride + phase - a.before for a, phase, spot in zip(c.axes, at[:2], at[2:], strict=True)]
            inside = expr.all_of((cell >= 0) & (cell < a.size) for a, cell in zip(c.axes, cells, strict=True))
            return expr.where(inside, c.x[n, channel, *cells], 0).astype(c.dtype)

        phases = [min(axis.stride, reach + 1) for axis, reach in zip(c.axes, reaches, strict=True)]
        planes = compute([*c.x.shape[:2], *phases, rows, pitch], plane, name="conv.planes", in_bounds=True)
        taps = c.taps()
        channel = reduction.reduce_axis(c.group_channels, "kc")

        def accumulate(n: Index, filter_: Index, tile: Index, lane: Index) -> Expr:
            i = taps[0] * down.dilation
            j = taps[1] * across.dilation
            spot = unravel(tile * width + lane + i // down.stride * pitch + j // across.stride, [rows, pitch])
            source = c.group_of(filter_) * c.group_channels + channel
            data = planes[n, source, i % down.stride, j % across.stride, *spot]
            weight = c.weight(filter_ if tall == 1 else minimum(filter_, c.filters - 1), taps, channel)
            return reduction.sum(data * weight, over=[channel, *taps])

        # The last tile of filters repeats the last one, so that no register tile has an edge.
        shape = [c.batch, round_up(c.filters, tall), tiles, width]
        sums = compute(shape, accumulate, name="conv.acc", in_bounds=True)
        flat = compute(shape, lambda *at: sums[at], name="conv.sums", in_bounds=True)

        def unpack(n: Index, o: Index, h: Index, w: Index) -> Expr:
            return flat[n, o, (h * pitch + w) // width, (h * pitch + w) % width]

        return Stages(compute(c.shape, unpack, name="conv", in_bounds=True), planes=planes, sums=sums, flat=flat)


class Conv(_Planar, op="conv2d"):
    """NCHW and plain weights, with register tiles of filters by vectors of pixels."""

    def knobs(self, work: Workload) -> Knobs:
        c = Convolution(work.inputs, work.attrs)
        needed = ceil_div(typical(volume(c.shape[2:])), work.target.lanes(c.dtype))
        return {
            "rows": Choice(*range(1, 9), default=even_tile(c.filters, 6)),
            "vectors": Choice(1, 2, 3, 4, 6, default=min(work.target.vector_registers // 8, typical(needed))),
            "band": Choice(4, 8, 16, 32, default=16),
        }

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        lanes = work.target.lanes(Convolution(work.inputs, work.attrs).dtype)
        image, filter_, row, column = s.loops(s.output)
        block, filter_ = s.split(filter_, [None, config["rows"]])
        band, row = s.split(row, [None, config["band"]])
        s.reorder(band, block, filter_, row)
        s.parallel(task := s.fuse(image, band, block))
        vectorize_by(s, column, lanes)
        _sum_tiles(s, work.stages, task, lanes)
        *planes, _, column = s.loops(work.stages.planes)
        vectorize_by(s, column, lanes)
        s.parallel(s.fuse(*planes[:2]))


class Depthwise(_Planar, op="depthwise_conv2d"):
    """NCHW and plain weights, a channel at a time, with a strip of vectors of pixels."""

    def knobs(self, work: Workload) -> Knobs:
        return {"strip": Choice(1, 2, 4, 7, 8, 14, default=2), "band": Choice(4, 8, 16, 32, default=32)}

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        lanes = work.target.lanes(Convolution(work.inputs, work.attrs).dtype)
        image, filter_, row, column = s.loops(s.output)
        band, row = s.split(row, [None, config["band"]])
        s.parallel(task := s.fuse(image, filter_, band))
        vectorize_by(s, column, lanes)
        taps = _sum_tiles(s, work.stages, task, lanes)
        while taps and typical(volume(tap.extent for tap in taps)) > _MOST_UNROLLED_TAPS:
            taps.pop(0)
        for tap in taps:
            s.unroll(tap)
        vectorize_by(s, s.compute_at(work.stages.planes, task)[-1], lanes)
        s.set_scope(work.stages.planes, "arena")  # Small planes run slower from the stack.


def _sum_tiles(s: Schedule, stages: Stages, task: Loop, lanes: int) -> list[Loop]:
    """Sum each tile of a task in registers. Returns the loops of the taps."""
    _, filter_, tile, pixel = s.compute_at(stages.flat, task)
    s.reorder(tile, filter_)
    unroll_and_vectorize(s, filter_, *s.split(pixel, [None, lanes]))
    _, filter_, one, pixel, channel, *taps = s.compute_at(stages.sums, tile)
    vector, lane = s.split(pixel, [None, lanes])
    s.reorder(one, channel, *taps, filter_, vector, lane)
    unroll_and_vectorize(s, filter_, vector, lane)
    return taps
