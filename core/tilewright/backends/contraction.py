"""Convolutions, dense layers and batches of matrices, seen as matrix products for templates to tile."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.backends.sizes import round_up
from tilewright.backends.workloads import channels_last
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, as_size, ceil_div, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor, stages
from tilewright.ir.tree import Block, Loop
from tilewright.ops.convolution import Convolution
from tilewright.ops.linear import BatchProduct
from tilewright.schedule import Schedule


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a product, and the operand that has them."""

    axes: Sequence[int]
    """The result's axes that they run over."""
    size: Size
    read: Callable[..., Expr]
    """The operand's element, by group, row (or column) and k. If the depth has axes, k may be one index for each."""
    is_constant: bool = False
    holds_groups: bool = False
    """Whether those axes run over one group after another."""
    is_depth_contiguous: bool = False
    """Whether neighbours along the depth's innermost axis are neighbours in memory."""

    def element(self, group: Index, position: Index, depth: Sequence[Index]) -> Expr:
        """The operand's element in its own type, given an index for each axis of the depth."""
        return _unwidened(self.read(group, position, *depth))


@dataclass(frozen=True)
class Windows:
    """The left operand of a convolution, as the padded image whose overlapping windows are the rows."""

    pixels: Sequence[Size]
    """The image's shape, without its channels."""
    pixel: Callable[[Index, Sequence[Index]], Sequence[Index]]
    """The pixel that a row has at a tap."""
    element: Callable[[Index, Sequence[Index], Index], Expr]
    """The image's element in its own type, by group, pixel and channel."""


@dataclass(frozen=True)
class Contraction:
    """For each of `groups`: `result[row, column] = sum(left[row, k] * right[column, k])`."""

    shape: Sequence[Size]
    dtype: DType
    left: Side
    right: Side
    depth: Size
    groups: Size = 1
    batch_axes: Sequence[int] = ()
    """The result's axes that run over groups alone."""
    image: Callable[[], Tensor | None] = lambda: None
    """Gives the stage that a convolution's operand is read from, if it has one: the padded or the sampled image."""
    depth_axes: Sequence[Size] = ()
    """The extents of the axes that the depth runs over, if it has several: a window's, and last the channels."""
    windows: Windows | None = None

    @property
    def depth_shape(self) -> Sequence[Size]:
        """The extents of the depth's axes, of which there is at least one."""
        return self.depth_axes or [self.depth]

    def tiled(self, rows: int, columns: int, step: int, run: int = 1, name: str = "product") -> Stages:
        """The result, with the stages `image`, `left`, `right` and `sums`. The last three are padded to whole tiles.

        An operand has the axes (group, position, k). A constant one is packed ahead, and so is an input of the kernel,
        with the axes (group, k // run, position * run + k % run).
        """
        depth = round_up(self.depth, step)
        left = self._operand("product.left", self.left, rows, depth, run)
        right = self._operand("product.right", self.right, columns, depth, run)
        k = reduction.reduce_axis(depth, "k")
        wide = self.dtype.widened

        def factor(operand: Tensor, side: Side, group: Index, position: Index) -> Expr:
            at = [k // run, position * run + k % run] if side.is_constant else [position, k]
            return operand[group, *at].astype(wide)

        def accumulate(group: Index, row: Index, column: Index) -> Expr:
            return reduction.sum(factor(left, self.left, group, row) * factor(right, self.right, group, column), over=k)

        shape = [self.groups, round_up(self.left.size, rows), round_up(self.right.size, columns)]
        sums = compute(shape, accumulate, name="product.acc", in_bounds=True)
        result = compute(self.shape, lambda *at: sums[self.locate(at)].astype(self.dtype), name=name, in_bounds=True)
        return Stages(result, image=self.image(), left=left, right=right, sums=sums)

    def stages(self, rows: int, columns: int, step: int, run: int = 1, name: str = "product") -> Tensor:
        """The result of `tiled` alone, for a schedule that finds `product.left`, `.right` and `.acc` by name."""
        return self.tiled(rows, columns, step, run, name).result

    def _operand(self, name: str, side: Side, tile: int, depth: Size, run: int) -> Tensor:
        size = round_up(side.size, tile)

        def element(group: Index, position: Index, k: Index) -> Expr:
            return or_zero((position < side.size) & (k < self.depth), side.read(group, position, k))

        if not side.is_constant:
            return compute([self.groups, size, depth], element, name=name, in_bounds=True)
        shape = [self.groups, ceil_div(depth, run), size * run]
        return compute(shape, lambda g, k, n: element(g, n // run, k * run + n % run), name=name, in_bounds=True)

    def locate(self, at: Sequence[Index]) -> list[Index]:
        """The group, the row and the column of an element of the result."""

        def position(axes: Sequence[int]) -> Index:
            return ravel([at[n] for n in axes], [self.shape[n] for n in axes])

        group = position(self.batch_axes)
        sides = []
        for side in (self.left, self.right):
            here = position(side.axes)
            if side.holds_groups:
                group = group * self._groups_in(side) + here // side.size
                here -= here // side.size * side.size
            sides.append(here)
        return [group, *sides]

    def _groups_in(self, side: Side) -> Size:
        return as_size(as_index(volume(self.shape[n] for n in side.axes)) // side.size)

    def loops(self, s: Schedule, block: Block) -> tuple[list[Loop], Loop, Loop]:
        """Arrange the loops of the block that has the result's shape: those of the groups, the row and the column."""
        loops = s.loops(block)
        groups = [loops[n] for n in self.batch_axes]
        s.reorder(*groups, *(loops[n] for side in (self.left, self.right) for n in side.axes))
        row, column = (s.fuse(*(loops[n] for n in side.axes)) for side in (self.left, self.right))
        if self.left.holds_groups:
            group, row = s.split(row, [None, typical(self.left.size)])
            groups.append(group)
        if self.right.holds_groups:
            group, column = s.split(column, [None, typical(self.right.size)])
            groups.append(group)
        s.reorder(*groups, row, column)
        return groups, row, column

    def sliced(self, slices: int, step: int) -> Contraction:
        """With the depth cut into slices, whose partial sums are a new, first axis of the result."""
        share = round_up(ceil_div(self.depth, slices), step)

        def cut(side: Side) -> Side:
            def read(group: Index, position: Index, k: Index) -> Expr:
                which, group = unravel(group, [slices, self.groups])
                return or_zero(which * share + k < self.depth, side.read(group, position, which * share + k))

            return replace(side, axes=[n + 1 for n in side.axes], read=read)

        batch_axes = [0, *(n + 1 for n in self.batch_axes)]
        shape = [slices, *self.shape]
        dtype = self.dtype.widened
        left = cut(self.left)
        right = cut(self.right)
        return Contraction(shape, dtype, left, right, share, slices * self.groups, batch_axes, self.image)


class ProductTemplate(Template):
    """The base of templates that tile a `Contraction`. It takes any of the operators that are one."""

    reads_moved = True

    def check(self, work: Workload) -> None:
        p = self.product(work)
        if 0 in (*p.shape, p.depth):
            raise Decline("it is empty")
        if any(not isinstance(size, int) for s in (p.left, p.right) if s.holds_groups for size in (s.size, p.groups)):
            raise Decline("the number of groups, and of filters in each, must be static")

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return channels_last(work) if "layout" in work.attrs else {}

    def product(self, work: Workload) -> Contraction:
        return contraction_of(work)


def contraction_of(work: Workload) -> Contraction:
    """Describe `dense`, `batch_matmul` or any convolution that is not transposed."""
    adapters = {"dense": _dense, "batch_matmul": _batch, "deformable_conv2d": _deformable}
    return adapters.get(work.op, _convolution)(work)


def or_zero(inside: Expr, value: Expr) -> Expr:
    """Pad an operand with zeros, in its own type."""
    narrow = _unwidened(value)
    return expr.where(inside, narrow, expr.const(0, narrow.dtype))


def _unwidened(value: Expr) -> Expr:
    """An operand stays narrow until it is multiplied."""
    return value.args[0] if value.op == "cast" and value.args[0].dtype.bytes < value.dtype.bytes else value


def _dense(work: Workload) -> Contraction:
    x, w = work.inputs
    dtype = work.attrs["out_dtype"]
    rows = x.shape[:-1]
    left = Side(range(len(rows)), volume(rows), lambda _, row, k: x[*unravel(row, rows), k], is_depth_contiguous=True)
    right = Side([len(rows)], w.shape[0], lambda _, column, k: w[column, k], work.constant[1])
    return Contraction([*rows, w.shape[0]], dtype, left, right, w.shape[1])


def _batch(work: Workload) -> Contraction:
    p = BatchProduct(work.inputs, work.attrs)
    rank = len(p.batch)

    def left_element(group: Index, row: Index, k: Index) -> Expr:
        return p.left(unravel(group, p.batch), row, k)

    def right_element(group: Index, column: Index, k: Index) -> Expr:
        return p.right(unravel(group, p.batch), k, column)

    left = Side([rank], p.rows, left_element, is_depth_contiguous=not work.attrs["transpose_a"])
    right = Side([rank + 1], p.columns, right_element)
    return Contraction(p.shape, p.dtype, left, right, p.depth, volume(p.batch), range(rank))


def _convolution(work: Workload) -> Contraction:
    """The rows are the output pixels, the columns are the filters, and the depth is the window by the channels."""
    c = Convolution(work.inputs, work.attrs)
    pixels = [c.batch, *(axis.outputs for axis in c.axes)]
    depth = [*(axis.window for axis in c.axes), c.group_channels]

    def along_axes(k: Sequence[Index]) -> Sequence[Index]:
        return k if len(k) == len(depth) else unravel(k[0], depth)

    def data(group: Index, pixel: Index, *k: Index) -> Expr:
        image, *outputs = unravel(pixel, pixels)
        *taps, channel = along_axes(k)
        return c.data(image, outputs, taps, group * c.group_channels + channel)

    def weight(group: Index, filter_: Index, *k: Index) -> Expr:
        *taps, channel = along_axes(k)
        return c.weight(group * c.group_filters + filter_, taps, channel)

    letters = c.result.letters
    pixel_axes = [letters.index(letter) for letter in f"N{c.spatial}"]
    filter_axes = [n for n, letter in enumerate(letters) if letter in "Cc"]
    left = Side(pixel_axes, volume(pixels), data, is_depth_contiguous=c.layout.endswith("C"))
    right = Side(filter_axes, c.group_filters, weight, work.constant[1], c.groups != 1)
    windows = None if volume(depth[:-1]) == 1 else _windows(c, pixels)
    return Contraction(c.shape, c.dtype, left, right, volume(depth), c.groups, (), c.padding_stage, depth, windows)


def _windows(c: Convolution, outputs: Sequence[Size]) -> Windows:
    def pixel(row: Index, taps: Sequence[Index]) -> list[Index]:
        image, *output = unravel(row, outputs)
        return [image, *(axis.position(*at) for axis, *at in zip(c.axes, output, taps, strict=True))]

    def element(group: Index, at: Sequence[Index], channel: Index) -> Expr:
        by_letter = dict(zip(f"N{c.spatial}C", [*at, group * c.group_channels + channel], strict=True))
        return c.padded()[c.source.split(by_letter)]

    return Windows([c.batch, *(axis.before + axis.size + axis.overhang for axis in c.axes)], pixel, element)


def _deformable(work: Workload) -> Contraction:
    """The result is NCHW, so the pixels are the columns. The template must inline the stage `image`."""
    result = work.call.apply(work.inputs)
    w = work.inputs[2]
    groups = work.attrs["groups"]
    samples = stages([result], work.inputs)[0].tensors[0]
    pixels = [result.shape[0], *result.shape[2:]]
    depth = [*w.shape[2:], w.shape[1]]
    filters = as_size(as_index(w.shape[0]) // groups)

    def weight(group: Index, filter_: Index, k: Index) -> Expr:
        *taps, channel = unravel(k, depth)
        return w[group * filters + filter_, channel, *taps]

    def sample(group: Index, pixel: Index, k: Index) -> Expr:
        image, *outputs = unravel(pixel, pixels)
        *taps, channel = unravel(k, depth)
        return samples[image, group * w.shape[1] + channel, *taps, *outputs]

    left = Side([1], filters, weight, work.constant[2], groups != 1)
    right = Side([0, 2, 3], volume(pixels), sample)
    return Contraction(result.shape, result.dtype, left, right, volume(depth), groups, image=lambda: samples)
