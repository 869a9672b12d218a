"""Convolutions whose filters would leave most of a vector empty."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.backends.cpu.templates import conv
from tilewright.backends.cpu.templates.panels import pack_panels
from tilewright.backends.cpu.templates.tiles import lanes_for
from tilewright.backends.nests import inline, kept_and_reduced, unroll_and_vectorize
from tilewright.backends.sizes import even_tile
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, ceil_div, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ops.convolution import Convolution
from tilewright.schedule import Schedule

_FOLD_STEPS = 10
"""Adding up a vector's lanes takes about as long as this many multiply-adds."""
_SHUFFLING = 1.9
"""How much slower a strip runs when its loads are shuffled."""
_MOST_UNROLLED_TAPS = 11


@dataclass(frozen=True)
class DotOperands:
    """A convolution without groups, as `Dot` sees it."""

    shape: Sequence[Size]
    """The shape of the result, with its channels last."""
    spatial: str
    channels: Size
    dtype: DType
    """The type of the sums."""
    period: Sequence[int]
    """Outputs that are this far apart use the same weights."""
    window: Sequence[Size]
    data: Callable[[Index, Sequence[Index], Sequence[Index], Index], Expr]
    """Gives an element of the data, by image, output, tap and channel."""
    weight: Callable[[Sequence[Index], Sequence[Index], Index, Index], Expr]
    """Gives a weight, by place in the period, tap, channel and filter."""
    image: Callable[[], Tensor | None] = lambda: None
    """Gives the stage that pads the data, if there is one."""


class Dot(Template, target="cpu", name="dot"):
    """For few filters: vectors along the channels, a strip of outputs by all the filters, and the lanes added last."""

    def operands(self, work: Workload) -> DotOperands:
        c = Convolution(work.inputs, work.attrs)
        return DotOperands(
            [c.batch, *(axis.outputs for axis in c.axes), c.filters],
            c.spatial,
            c.group_channels,
            c.dtype,
            [1] * len(c.axes),
            [axis.window for axis in c.axes],
            c.data,
            lambda _, taps, channel, filter_: c.weight(filter_, taps, channel),
            c.padding_stage,
        )

    def check(self, work: Workload) -> None:
        t = self.operands(work)
        if not t.dtype.is_float or not isinstance(t.shape[-1], int) or not isinstance(t.channels, int):
            raise Decline("it takes only floats, with static numbers of channels and filters")
        if t.shape[-1] > work.target.vector_registers // 4 or 0 in (*t.shape, t.channels, *t.window):
            raise Decline("the filters do not fit a tile of registers, or the result or the weights are empty")

    def estimate(self, work: Workload) -> float:
        """The direct template takes a step for each channel, whatever the number of filters."""
        t = self.operands(work)
        taps = typical(volume(t.window))
        channels = typical(t.channels)
        steps = taps * math.ceil(channels / work.target.lanes(t.dtype))
        return typical(t.shape[-1]) * (steps + _FOLD_STEPS) / (taps * channels) + _packing(work)

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return {key: f"N{self.operands(work).spatial}C" for key in ("layout", "out_layout") if key in work.attrs}

    def knobs(self, work: Workload) -> Knobs:
        """In a strip of whole periods, each output's weights are known while compiling."""
        t = self.operands(work)
        most = _longest_dot_strip(typical(t.shape[-1]), work.target.vector_registers)
        period = t.period[-1]
        strip = even_tile(ceil_div(t.shape[-2], period), max(most // period, 1)) * (period if period <= 8 else 1)
        return {"strip": Choice(*range(1, 9), default=strip)}

    def compute(self, work: Workload, config: Config) -> Stages:
        t = self.operands(work)
        lanes = lanes_for(t.channels, t.dtype, work.target)
        rank = len(t.spatial)
        chunks = ceil_div(t.channels, lanes)

        def pack(*at: Index) -> Expr:
            channel = at[-3] * lanes + at[-1]
            return expr.where(channel < t.channels, t.weight(at[:rank], at[rank:-3], channel, at[-2]), 0)

        packed = compute([*t.period, *t.window, chunks, t.shape[-1], lanes], pack, name="conv.packed", in_bounds=True)
        over = [reduction.reduce_axis(size) for size in (*t.window, chunks)]
        *taps, chunk = over

        def accumulate(*at: Index) -> Expr:
            image, *outputs, filter_, lane = at
            channel = chunk * lanes + lane
            phases = [output % period for output, period in zip(outputs, t.period, strict=True)]
            data = expr.where(channel < t.channels, t.data(image, outputs, taps, channel), 0)
            return reduction.sum(data * packed[*phases, *over, filter_, lane], over=over)

        acc = compute([*t.shape, lanes], accumulate, name="conv.acc", in_bounds=True)
        sums = compute(acc.shape, lambda *at: acc[at], name="conv.sums", in_bounds=True)
        fold = Stages(sums, source=None)
        while lanes > 1:
            lanes //= min(lanes, 4)
            fold = Stages(_folded(fold.result, lanes), source=fold)
        dtype = work.attrs["out_dtype"] or work.inputs[0].dtype
        axes = f"n{t.spatial.lower()}c"
        result = compute(t.shape, lambda *at: fold.result[*at, 0].astype(dtype), name="conv", axes=axes, in_bounds=True)
        return Stages(result, image=t.image(), registers=acc, sums=sums, fold=fold)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        *rows, column, filter_ = s.loops(s.output)
        strip, column = s.split(column, [None, config["strip"]])
        task = s.fuse(*rows, strip)
        s.parallel(task)
        fold = work.stages.fold
        while fold.source is not None:
            unroll_and_vectorize(s, *s.compute_at(fold.result, task)[-2:])
            fold = fold.source
        unroll_and_vectorize(s, *s.compute_at(work.stages.sums, task)[-3:])
        s.compute_at(work.stages.registers, task)
        (*_, column, filter_, lane), (*taps, tap, chunk) = kept_and_reduced(s, s.block(work.stages.registers))
        s.reorder(*taps, chunk, tap, column, filter_, lane)
        if isinstance(tap.extent, int) and tap.extent <= _MOST_UNROLLED_TAPS:  # Neighbours then share their loads.
            s.unroll(tap)
        unroll_and_vectorize(s, column, filter_, lane)
        inline(s, work.stages.image)


class Strip(Template, target="cpu", name="strip"):
    """For one vector of filters, or several small groups in it: a strip of outputs, whose windows share their loads."""

    def check(self, work: Workload) -> None:
        c = Convolution(work.inputs, work.attrs)
        sizes = (c.group_filters, c.group_channels, c.axes[-1].window)
        lanes = work.target.lanes(c.dtype)
        if not c.dtype.is_float or not all(isinstance(size, int) for size in (*sizes, c.groups)):
            raise Decline("it takes only floats, with a static window and static numbers of channels and filters")
        filters, channels, window = map(typical, sizes)
        if volume(c.shape) == 0 or channels == 0 or filters > lanes or window > _MOST_UNROLLED_TAPS:
            raise Decline("it is empty, or a group has more than a vector of filters, or the window is too wide")
        if filters != lanes and (lanes % filters or channels != filters or typical(c.filters) < lanes):
            raise Decline("its filters do not fill a vector, alone or in groups with as many channels")

    def estimate(self, work: Workload) -> float:
        """The direct template does a multiply-add for each load, and has one group in a vector."""
        across = Convolution(work.inputs, work.attrs).axes[-1]
        strip = self.knobs(work)["strip"].default
        groups = self._groups(work)
        window = typical(across.window)
        loads = len({spot * across.stride + tap * across.dilation for spot in range(strip) for tap in range(window)})
        cost = 0.6 + 0.5 * (loads + window) / (int(strip) * window)
        return (cost if groups == 1 else _SHUFFLING * cost / groups) + _packing(work)

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return conv.Conv().layouts(work)

    def knobs(self, work: Workload) -> Knobs:
        """Vectors that are shuffled stay in registers, beside the sums."""
        across = Convolution(work.inputs, work.attrs).axes[-1]
        most = max(8 // across.stride, 4) if self._groups(work) > 1 else work.target.vector_registers // 2
        return {"strip": Choice(1, 2, 4, 7, 8, 14, 16, default=even_tile(across.outputs, most))}

    def compute(self, work: Workload, config: Config) -> Stages:
        c = Convolution(work.inputs, work.attrs)
        lanes = lanes_for(c.filters, c.dtype, work.target)
        taps = c.taps()
        channel = reduction.reduce_axis(c.group_channels, "kc")
        window = [axis.window for axis in c.axes]

        def rotated(filter_: Index, step: Index) -> Index:
            """The channel that a filter takes at a step. Rotations within and among fours are the quickest shuffles."""
            if self._groups(work) == 1:
                return step
            four = min(typical(c.group_channels), 4)
            return (filter_ // four + step // four) % (c.group_channels // four) * four + (filter_ + step) % four

        def weight(_: Index, at: Sequence[Index], filter_: Index) -> Expr:
            return c.weight(filter_, [*at[:-2], at[-1]], rotated(filter_, at[-2]))

        packed = pack_panels("conv.packed", 1, [*window[:-1], c.group_channels, window[-1]], c.filters, lanes, weight)
        over = [*taps[:-1], channel, taps[-1]]

        def accumulate(*at: Index) -> Expr:
            image, outputs, filter_ = c.roles(at)
            data = c.data(image, outputs, taps, c.group_of(filter_) * c.group_channels + rotated(filter_, channel))
            return reduction.sum(data * packed[0, filter_ // lanes, *over, filter_ % lanes], over=over)

        sums = compute(c.shape, accumulate, name="conv.acc", axes=c.out_layout.lower(), in_bounds=True)
        return Stages(sums, image=c.padding_stage())

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        *rows, column, filter_ = s.loops(s.output)
        strip, column = s.split(column, [None, config["strip"]])
        vector, lane = s.split(filter_, [None, lanes_for(filter_.extent, work.attrs["out_dtype"], work.target)])
        s.reorder(vector, column)
        s.parallel(s.fuse(*rows, strip))
        unroll_and_vectorize(s, column, lane)
        s.compute_at(work.stages.result, vector)
        (*_, column, lane), (*taps, channel, tap) = kept_and_reduced(s, s.block(work.stages.result))
        s.reorder(*taps, channel, column, tap, lane)
        if self._groups(work) > 1:  # Each channel of a group is then a fixed shuffle of one loaded vector.
            s.unroll(channel)
        unroll_and_vectorize(s, column, tap, lane)
        inline(s, work.stages.image)

    def _groups(self, work: Workload) -> int:
        """How many groups share a vector."""
        c = Convolution(work.inputs, work.attrs)
        return work.target.lanes(c.dtype) // typical(c.group_filters)


def _longest_dot_strip(filters: int, registers: int) -> int:
    """Each output of a strip takes a register for each filter and one for its data, and the weights take as many."""
    return min((registers - 1) // (filters + 1) - 1, 8)


def _packing(work: Workload) -> float:
    """Weights that arrive at run time are left to the templates that read NCHW in place."""
    return 0 if work.constant[1] else 1


def _folded(sums: Tensor, lanes: int) -> Tensor:
    """Add the parts of the last axis that have this many lanes each."""

    def element(*at: Index) -> Expr:
        first, *others = (sums[*at[:-1], start + at[-1]] for start in range(0, typical(sums.shape[-1]), lanes))
        return sum(others, first)

    return compute([*sums.shape[:-1], lanes], element, name=f"conv.fold{lanes}", in_bounds=True)
