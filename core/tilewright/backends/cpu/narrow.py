"""Convolutions whose filters would leave most of a vector empty."""

from collections.abc import Mapping, Sequence

from tilewright.backends.cpu import conv
from tilewright.backends.cpu.product import expand, pack_panels
from tilewright.backends.cpu.tiles import even_tile, lanes_for
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, ceil_div, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ops.convolution import Convolution
from tilewright.schedule import Schedule

_FOLD_STEPS = 10
"""Adding up a vector's lanes takes about as long as this many multiply-adds."""
_SHUFFLING = 1.9
"""How much slower a strip runs when its loads are shuffled."""
_MOST_UNROLLED_TAPS = 11


class Dot(Template, target="cpu", name="dot"):
    """For few filters: vectors along the channels, a strip of outputs by all the filters, and the lanes added last."""

    def check(self, work: Workload) -> None:
        c = Convolution(work.inputs, work.attrs)
        if not c.dtype.is_float or not isinstance(c.filters, int) or not isinstance(c.group_channels, int):
            raise Decline("it takes only floats, with static numbers of channels and filters")
        if c.filters > work.target.vector_registers // 4 or volume(c.shape) == 0 or volume(c.w.shape) == 0:
            raise Decline("the filters do not fit a tile of registers, or the result or the weights are empty")

    def estimate(self, work: Workload) -> float:
        """The direct template takes a step for each channel, whatever the number of filters."""
        c = Convolution(work.inputs, work.attrs)
        taps, channels = typical(volume(axis.window for axis in c.axes)), typical(c.group_channels)
        steps = taps * typical(ceil_div(channels, work.target.lanes(c.dtype)))
        return typical(c.filters) * (steps + _FOLD_STEPS) / (taps * channels) + _packing(work)

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return dict.fromkeys(("layout", "out_layout"), f"N{Convolution(work.inputs, work.attrs).spatial}C")

    def knobs(self, work: Workload) -> Knobs:
        c = Convolution(work.inputs, work.attrs)
        most = min((work.target.vector_registers - 1) // (typical(c.filters) + 1) - 1, 8)
        return {"strip": Choice(*range(1, 9), default=even_tile(c.axes[-1].outputs, most))}

    def compute(self, work: Workload, config: Config) -> Tensor:
        c = Convolution(work.inputs, work.attrs)
        lanes, taps = lanes_for(c.group_channels, c.dtype, work.target), c.taps()
        chunks = ceil_div(c.group_channels, lanes)

        def pack(*at: Index) -> Expr:
            *window, chunk, filter_, lane = at
            channel = chunk * lanes + lane
            return expr.where(channel < c.group_channels, c.weight(filter_, window, channel), 0)

        shape = [*(axis.window for axis in c.axes), chunks, c.filters, lanes]
        packed, chunk = compute(shape, pack, name="conv.packed", in_bounds=True), reduction.reduce_axis(chunks, "kc")

        def accumulate(*at: Index) -> Expr:
            (image, outputs, filter_), channel = c.roles(at[:-1]), chunk * lanes + at[-1]
            data = expr.where(channel < c.group_channels, c.data(image, outputs, taps, channel), 0)
            return reduction.sum(data * packed[*taps, chunk, filter_, at[-1]], over=[*taps, chunk])

        acc = compute([*c.shape, lanes], accumulate, name="conv.acc", in_bounds=True)
        sums = compute(acc.shape, lambda *at: acc[at], name="conv.sums")
        while lanes > 1:
            lanes //= min(lanes, 4)
            sums = _folded(sums, lanes)
        return compute(c.shape, lambda *at: sums[*at, 0], name="conv", axes=c.out_layout.lower())

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        *rows, column, filter_ = s.loops(s.output)
        strip, column = s.split(column, [None, config["strip"]])
        s.parallel(task := s.fuse(*rows, strip))
        for block in reversed([block for block in s.blocks if block.name.startswith("conv.fold")]):
            *_, column, filter_, lane = s.compute_at(block, task)
            s.unroll(filter_)
            s.vectorize(lane)
        expand(s, *s.compute_at("conv.sums", task)[-3:])
        loops = s.compute_at("conv.acc", task)
        (*_, column, filter_, lane), depth = (
            [x for x in loops if not x.is_reduction],
            s.block("conv.acc").reduction_loops,
        )
        *taps, tap, chunk = depth
        s.reorder(*taps, chunk, tap, column, filter_, lane)
        if isinstance(tap.extent, int) and tap.extent <= _MOST_UNROLLED_TAPS:  # Neighbours then share their loads.
            s.unroll(tap)
        expand(s, column, filter_, lane)
        _inline_padding(s)


class Strip(Template, target="cpu", name="strip"):
    """For one vector of filters, or several small groups in it: a strip of outputs, whose windows share their loads."""

    def check(self, work: Workload) -> None:
        c = Convolution(work.inputs, work.attrs)
        sizes, lanes = (c.group_filters, c.group_channels, c.axes[-1].window), work.target.lanes(c.dtype)
        if not c.dtype.is_float or not all(isinstance(size, int) for size in (*sizes, c.groups)):
            raise Decline("it takes only floats, with a static window and static numbers of channels and filters")
        filters, channels, window = map(typical, sizes)
        if volume(c.shape) == 0 or channels == 0 or filters > lanes or window > _MOST_UNROLLED_TAPS:
            raise Decline("it is empty, or a group has more than a vector of filters, or the window is too wide")
        if filters != lanes and (lanes % filters or channels != filters or typical(c.filters) < lanes):
            raise Decline("its filters do not fill a vector, alone or in groups with as many channels")

    def estimate(self, work: Workload) -> float:
        """The direct template does a multiply-add for each load, and has one group in a vector."""
        c, strip = Convolution(work.inputs, work.attrs), self.knobs(work)["strip"].default
        across, groups = c.axes[-1], self._groups(work)
        window = typical(across.window)
        loads = len({spot * across.stride + tap * across.dilation for spot in range(strip) for tap in range(window)})
        cost = 0.6 + 0.5 * (loads + window) / (int(strip) * window)
        return (cost if groups == 1 else _SHUFFLING * cost / groups) + _packing(work)

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return conv.Direct().layouts(work)

    def knobs(self, work: Workload) -> Knobs:
        """Vectors that are shuffled stay in registers, beside the sums."""
        across = Convolution(work.inputs, work.attrs).axes[-1]
        most = max(8 // across.stride, 4) if self._groups(work) > 1 else work.target.vector_registers // 2
        return {"strip": Choice(1, 2, 4, 7, 8, 14, 16, default=even_tile(across.outputs, most))}

    def compute(self, work: Workload, config: Config) -> Tensor:
        c = Convolution(work.inputs, work.attrs)
        lanes, taps = lanes_for(c.filters, c.dtype, work.target), c.taps()
        channel, window = reduction.reduce_axis(c.group_channels, "kc"), [axis.window for axis in c.axes]

        def turned(filter_: Index, step: Index) -> Index:
            """The channel that a filter takes at a step. Rotations within and among fours are the quickest shuffles."""
            if self._groups(work) == 1:
                return step
            four = min(typical(c.group_channels), 4)
            return (filter_ // four + step // four) % (c.group_channels // four) * four + (filter_ + step) % four

        def weight(_: Index, at: Sequence[Index], filter_: Index) -> Expr:
            return c.weight(filter_, [*at[:-2], at[-1]], turned(filter_, at[-2]))

        packed = pack_panels("conv.packed", 1, [*window[:-1], c.group_channels, window[-1]], c.filters, lanes, weight)
        over = [*taps[:-1], channel, taps[-1]]

        def accumulate(*at: Index) -> Expr:
            image, outputs, filter_ = c.roles(at)
            data = c.data(image, outputs, taps, c.group_of(filter_) * c.group_channels + turned(filter_, channel))
            return reduction.sum(data * packed[0, filter_ // lanes, *over, filter_ % lanes], over=over)

        return compute(c.shape, accumulate, name="conv.acc", axes=c.out_layout.lower(), in_bounds=True)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        *rows, column, filter_ = s.loops(s.output)
        strip, column = s.split(column, [None, config["strip"]])
        vector, lane = s.split(filter_, [None, lanes_for(filter_.extent, work.attrs["out_dtype"], work.target)])
        s.reorder(vector, column)
        s.parallel(s.fuse(*rows, strip))
        expand(s, column, lane)
        loops, (*taps, channel, tap) = s.compute_at("conv.acc", vector), s.block("conv.acc").reduction_loops
        *_, column, lane = (loop for loop in loops if not loop.is_reduction)
        s.reorder(*taps, channel, column, tap, lane)
        # With several groups, each channel of a group is a fixed shuffle of one loaded vector.
        expand(s, *[channel] * (self._groups(work) > 1), column, tap, lane)
        _inline_padding(s)

    def _groups(self, work: Workload) -> int:
        """How many share a vector."""
        c = Convolution(work.inputs, work.attrs)
        return work.target.lanes(c.dtype) // typical(c.group_filters)


def _packing(work: Workload) -> float:
    """Weights that arrive at run time are left to the templates that read NCHW in place."""
    return 0 if work.constant[1] else 1


def _inline_padding(s: Schedule) -> None:
    if any(block.name == "conv.pad" for block in s.blocks):
        s.compute_inline("conv.pad")


def _folded(sums: Tensor, lanes: int) -> Tensor:
    """Add the parts of the last axis that have this many lanes each."""

    def element(*at: Index) -> Expr:
        first, *others = (sums[*at[:-1], start + at[-1]] for start in range(0, typical(sums.shape[-1]), lanes))
        return sum(others, first)

    return compute([*sums.shape[:-1], lanes], element, name=f"conv.fold{lanes}")
