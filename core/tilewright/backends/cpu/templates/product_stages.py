"""The second part of the driver in `product.py`: the computes that pack the operands and sum their products."""

import functools
from collections.abc import Callable, Sequence

from tilewright.backends.contraction import Contraction
from tilewright.backends.cpu.templates import panels
from tilewright.backends.cpu.templates.product_knobs import ProductKnobs
from tilewright.backends.sizes import round_up
from tilewright.dispatch.knobs import Config
from tilewright.dispatch.stages import Stages
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, ceil_div, minimum
from tilewright.ir.tensor import Tensor
from tilewright.target.micro_kernel import Encoding

ReadData = Callable[..., Expr]
"""Gives an element of the left operand, by its row, its group and its place along each axis of the depth."""


class ProductStages(ProductKnobs):
    """Computes a `Contraction` in the stages that its micro-kernel needs."""

    def sums(self, c: Contraction, config: Config, name: str, *, stages_rows: bool = False) -> Stages:
        """Compute the sums as (row, group, column), in whole panels. With `stages_rows`, each task copies its rows.

        The stages are `packed`, the weights; `converted`, the data's image in the micro-kernel's form; `rows`, the
        same as a row for each window; `patch`, the data of a few steps in registers; and `excess`, what an offset in
        the data adds to the sums. All but the first may be None.
        """
        *window, channels = c.depth_shape
        taps = [reduction.reduce_axis(size, "tap") for size in window]
        step = reduction.reduce_axis(ceil_div(channels, self.kernel.depth), "k")
        within = [reduction.reduce_axis(self.kernel.depth, "j")] if self.kernel.instruction else []
        over = [*taps, step, *within]
        channel = step * self.kernel.depth + sum(within)

        packed, read_packed = self._packed(c, config, f"{name}.packed")
        shape = [round_up(self.rows, self.kernel.rows), c.groups, *window, round_up(channels, self.kernel.depth)]
        converted = None
        rows = None
        read: ReadData
        if stages_rows or self._packs_rows or (self.data_encoding and c.windows is None):
            rows = self._gathered_rows(c, shape, f"{name}.rows")
            read = functools.partial(self._decoded, rows)
        elif self.data_encoding:
            converted, read = self._converted_image(c, f"{name}.converted")
        else:
            read = functools.partial(self._read_in_place, c)
        read, patch = self.by_lane(config, shape, read)

        def accumulate(row: Index, group: Index, column: Index) -> Expr:
            data = read(row, group, *taps, channel)
            weight = self._weight_encoding.decode(read_packed(group, over, column), self.kernel.factors[1])
            return reduction.sum(data.astype(self.dtype) * weight.astype(self.dtype), over=over)

        columns = round_up(self.columns, self._packed_width(config))
        sums = compute([shape[0], c.groups, columns], accumulate, name=f"{name}.acc", in_bounds=True)
        excess = self._excess(c, f"{name}.excess") if self._data_encoding.offset else None
        return Stages(sums, packed=packed, converted=converted, rows=rows, patch=patch, excess=excess)

    def result(self, c: Contraction, sums: Stages, name: str) -> Stages:
        """Lay the sums out as the contraction's result, less what the offset of the data has added to them."""

        def element(*at: Index) -> Expr:
            group, row, column = c.locate(at)
            total = sums.result[row, group, column]
            return total if sums.excess is None else total - sums.excess[group, column]

        return Stages(compute(c.shape, element, name=name, in_bounds=True), sums=sums, image=c.image())

    def data(self, config: Config, shape: Sequence[Size], element: ReadData) -> ReadData:
        """A subclass may have the sums read their left operand through a stage of its own, of this shape."""
        return element

    def by_lane(self, config: Config, shape: Sequence[Size], element: ReadData) -> tuple[ReadData, Tensor | None]:
        """How the sums read their left operand; and, if they multiply by lane, the stage with a few steps of it."""
        read = self.data(config, shape, element)
        if read is not element or config.get("step", 1) == 1:
            return read, None
        patch = compute(shape, element, name="product.patch", in_bounds=True)
        return lambda *at: patch[at], patch

    @property
    def _data_encoding(self) -> Encoding:
        return self.data_encoding or Encoding(self.kernel.factors[0])

    @property
    def _weight_encoding(self) -> Encoding:
        return self.weight_encoding or Encoding(self.dtype)

    def _packed_width(self, config: Config) -> int:
        """Where weights are used once, each vector has a run of its own: several streams come faster than one."""
        return self.lanes if config["prefetch"] == "streams" else self.panel(config)

    def _packed(self, c: Contraction, config: Config, name: str) -> tuple[Tensor, panels.ReadWeight]:
        def weight(group: Index, at: Sequence[Index], column: Index) -> Expr:
            return self._weight_encoding.encode(c.right.element(group, column, at))

        sizes = (c.groups, c.depth_shape, self.columns, self._packed_width(config))
        if self.kernel.instruction is not None:
            return panels.pack_operands(name, *sizes, weight, self.kernel.instruction)
        packed = panels.pack_panels(name, *sizes, weight)
        return packed, functools.partial(panels.panel_element, packed)

    def _excess(self, c: Contraction, name: str) -> Tensor:
        """What the offset of the data adds to the sums of each group and column."""
        over = [reduction.reduce_axis(size, "k") for size in c.depth_shape]

        def element(group: Index, column: Index) -> Expr:
            weight = c.right.element(group, column, over).astype(self.dtype)
            return reduction.sum(weight * self._data_encoding.offset, over=over)

        return compute([c.groups, self.columns], element, name=name, in_bounds=True)

    def _read_in_place(self, c: Contraction, row: Index, group: Index, *at: Index) -> Expr:
        return c.left.element(group, row, at)

    def _decoded(self, stage: Tensor, *at: Index) -> Expr:
        return self._data_encoding.decode(stage[at], self.kernel.factors[0])

    def _encoded(self, value: Expr, channel: Index) -> Expr:
        """Zeros fill the last step, if the channels do not."""
        if self.kernel.depth > 1:
            value = expr.where(channel < self.run, value, 0)
        return self._data_encoding.encode(value)

    def _gathered_rows(self, c: Contraction, shape: Sequence[Size], name: str) -> Tensor:
        """Rows past the last repeat it, and their sums are dropped."""

        def element(row: Index, group: Index, *at: Index) -> Expr:
            row = minimum(row, as_index(self.rows) - 1) if self._packs_rows else row
            return self._encoded(c.left.element(group, row, at), at[-1])

        return compute(shape, element, name=name, in_bounds=True)

    def _converted_image(self, c: Contraction, name: str) -> tuple[Tensor, ReadData]:
        """Convert each pixel once, however many windows hold it. The axes are (*pixel, group, channel)."""
        assert c.windows is not None
        windows = c.windows

        def element(*at: Index) -> Expr:
            *pixel, group, channel = at
            return self._encoded(windows.element(group, pixel, channel), channel)

        shape = [*windows.pixels, c.groups, round_up(self.run, self.kernel.depth)]
        image = compute(shape, element, name=name, in_bounds=True)
        return image, lambda row, group, *at: self._decoded(image, *windows.pixel(row, at[:-1]), group, at[-1])
