"""Convolution as a matrix product whose rows are output pixels, read in place with no im2col copy."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from tilewright.backends.cpu.templates.product import SHORT_RUN, Product, pack_panels, panel_sums
from tilewright.backends.nests import inline
from tilewright.backends.workloads import FEW_CHANNELS, is_pointwise, require_static_groups
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Compute, Tensor
from tilewright.ops.convolution import Convolution
from tilewright.schedule import Schedule


class Conv(Template, target="cpu", name="direct"):
    """Channels last, packed weights, and register tiles of pixels by filters."""

    product: ClassVar[type[Product]] = Product

    def check(self, work: Workload) -> None:
        c = Convolution(work.inputs, work.attrs)
        require_static_groups(c)
        if volume(c.shape) == 0:
            raise Decline("the result is empty")

    def layouts(self, work: Workload) -> Mapping[str, str]:
        c = Convolution(work.inputs, work.attrs)
        # Data with few channels is read where it lies: a change of layout would cost more than it saves.
        is_few = typical(c.group_channels * c.groups) < FEW_CHANNELS
        return dict.fromkeys(["out_layout"] if is_few else ["layout", "out_layout"], f"N{c.spatial}C")

    def stages_input(self, work: Workload) -> bool:
        """Where each pixel is read by one task alone, its elementwise producers need no pass over memory."""
        c = Convolution(work.inputs, work.attrs)
        if not is_pointwise(c) or c.groups != 1 or c.layout != c.out_layout:
            return False
        product = self._product(c, work)
        return product.spans_columns({name: knob.default for name, knob in product.knobs().items()})

    def knobs(self, work: Workload) -> Knobs:
        c = Convolution(work.inputs, work.attrs)
        product, taps = self._product(c, work), typical(volume(axis.window for axis in c.axes))
        knobs = product.knobs()
        # With few channels, a tap is too little work to pay for a test of its padding; unless the tests are few too.
        has_few_tests = taps <= 9 and typical(c.filters) <= knobs["vectors"].default * product.lanes
        copy_padding = typical(c.group_channels) < SHORT_RUN and not has_few_tests
        return {**knobs, "copy_padding": Choice(False, True, default=copy_padding)}

    def compute(self, work: Workload, config: Config) -> Tensor:
        c = Convolution(work.inputs, work.attrs)
        product, pixels = self._product(c, work), c.shape[:-1]
        width = product.packed_width(config)

        def weight(group: Index, at: Sequence[Index], filter_: Index) -> Expr:
            return c.weight(group * c.group_filters + filter_, at[:-1], at[-1])

        depth = [*(axis.window for axis in c.axes), c.group_channels]
        packed = pack_panels("conv.packed", c.groups, depth, c.group_filters, width, weight)
        over = [*c.taps(), reduction.reduce_axis(c.group_channels, "kc")]

        def gather(pixel: Index, group: Index, *at: Index) -> Expr:
            image, *outputs = unravel(pixel, pixels)
            return c.data(image, outputs, at[:-1], group * c.group_channels + at[-1])

        shape = [volume(pixels), c.groups, *depth]
        is_staged = isinstance(c.x.source, Compute) and self.stages_input(work)
        rows = compute(shape, gather, name="conv.rows", in_bounds=True) if is_staged else None
        data = product.data(config, shape, gather if rows is None else lambda *at: rows[at])
        acc = panel_sums("conv.acc", product.rows, lambda pixel, group: data(pixel, group, *over), packed, over)

        def unpack(*at: Index) -> Expr:
            group = c.group_of(at[-1])
            return acc[ravel(at[:-1], pixels), group, at[-1] - group * c.group_filters]

        return compute(c.shape, unpack, name="conv", axes=c.out_layout.lower(), in_bounds=True)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        c = Convolution(work.inputs, work.attrs)
        self._product(c, work).schedule(s, config, "conv.acc", "conv.packed", "conv.rows")
        if not config["copy_padding"]:
            inline(s, "conv.pad")

    def _product(self, c: Convolution, work: Workload) -> Product:
        rows, depth = volume(c.shape[:-1]), volume([c.group_channels, *(axis.window for axis in c.axes)])
        return self.product(rows, c.group_filters, depth, c.group_channels, c.groups, c.dtype, work.target)
