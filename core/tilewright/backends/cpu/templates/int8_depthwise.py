"""Depthwise convolution of 8-bit integers, with exact sums.

Each channel has one 32-bit lane. The lane holds a word of neighbouring taps, as four bytes or as two int16, which one
instruction multiplies by a word of weights. The words are put together in registers, and a strip's outputs share them.
"""

import functools
import operator
from collections.abc import Callable, Sequence

from tilewright.backends.cpu.llvm.integer_idioms import word_depths
from tilewright.backends.cpu.templates.depthwise import Depthwise
from tilewright.backends.cpu.templates.panels import pack_panels
from tilewright.backends.cpu.templates.tiles import lanes_for
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Workload
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, as_index, ceil_div, minimum
from tilewright.ir.rewrite import typical
from tilewright.ops.convolution import Convolution
from tilewright.ops.quantisation import BYTES, dot_of_words

_MOST_UNROLLED_WORDS = 15


class Int8Depthwise(Depthwise, name="int8"):
    """Channels last, a vector of them by a strip of outputs, and several taps to each instruction."""

    multiplies_bytes = True

    def check(self, work: Workload) -> None:
        if any(x.dtype not in BYTES for x in work.inputs) or work.attrs["out_dtype"] is not DType.INT32:
            raise Decline("it takes only int8 and uint8 operands, and an int32 result")
        if not all(isinstance(axis.window, int) and axis.window for axis in Convolution(work.inputs, work.attrs).axes):
            raise Decline("the window must be static, and not empty")
        if not _depths(work):
            raise Decline("the processor has no instruction for it")
        super().check(work)

    def estimate(self, work: Workload) -> float:
        """It takes about as many instructions as floats do, and a quarter of their memory."""
        return 0.9

    def knobs(self, work: Workload) -> Knobs:
        is_short = typical(_Words(work).count) <= _MOST_UNROLLED_WORDS
        return {**super().knobs(work), "unroll_window": Choice(False, True, default=is_short)}

    def compute(self, work: Workload, config: Config) -> Stages:
        words = _Words(work)
        c = words.c
        lanes = lanes_for(c.filters, c.dtype, work.target)
        steps = [reduction.reduce_axis(size, "k") for size in words.shape]
        packed = pack_panels("conv.packed", 1, words.shape, c.filters, lanes, lambda _, at, o: words.weights(o, at))

        def accumulate(*at: Index) -> Expr:
            image, outputs, filter_ = c.roles(at)
            data = words.data(image, outputs, steps, c.group_of(filter_))
            weights = packed[0, filter_ // lanes, *steps, filter_ % lanes]
            return reduction.sum(dot_of_words(data, weights, words.depth), over=steps)

        sums = compute(c.shape, accumulate, name="conv.acc", axes=c.out_layout.lower(), in_bounds=True)
        return Stages(sums, image=c.padding_stage(), packed=packed, sums=sums)


def _depths(work: Workload) -> list[int]:
    """How many taps a word may hold. Four must be unsigned data with signed weights."""
    c = Convolution(work.inputs, work.attrs)
    depths = word_depths(work.target, lanes_for(c.filters, c.dtype, work.target))
    return [depth for depth in depths if depth == 2 or (c.x.dtype, c.w.dtype) == (DType.UINT8, DType.INT8)]


class _Words:
    """A window, with the taps along its first long axis gathered into words. `shape` counts the words on each axis."""

    def __init__(self, work: Workload) -> None:
        self.c = Convolution(work.inputs, work.attrs)
        self.depth = _depths(work)[0]
        window = [axis.window for axis in self.c.axes]
        self._axis = next((n for n, size in enumerate(window) if size != 1), 0)
        self._length = typical(window[self._axis])
        self.shape = [ceil_div(size, self.depth) if n == self._axis else size for n, size in enumerate(window)]
        self.count = functools.reduce(operator.mul, self.shape)

    def data(self, image: Index, outputs: Sequence[Index], at: Sequence[Index], channel: Index) -> Expr:
        return self._word(self.c.x.dtype, at, lambda taps: self.c.data(image, outputs, taps, channel))

    def weights(self, filter_: Index, at: Sequence[Index]) -> Expr:
        return self._word(self.c.w.dtype, at, lambda taps: self.c.weight(filter_, taps, ZERO))

    def _word(self, dtype: DType, at: Sequence[Index], read: Callable[[Sequence[Index]], Expr]) -> Expr:
        """Zeros fill the last word, if the taps do not."""
        bits = 32 // self.depth
        parts = []
        for part in range(min(self.depth, self._length)):
            tap = at[self._axis] * self.depth + part
            taps = [*at[: self._axis], minimum(tap, as_index(self._length - 1)), *at[self._axis + 1 :]]
            value = read(taps) & (1 << bits) - 1 if dtype.is_signed else read(taps)
            parts.append(expr.where(tap < self._length, value << bits * part, 0))
        return functools.reduce(operator.or_, parts)
