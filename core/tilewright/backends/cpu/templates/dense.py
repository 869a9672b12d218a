"""Dense layers and batches of matrix products."""

from collections.abc import Sequence
from typing import ClassVar

from tilewright.backends.cpu.templates.product import Product, pack_panels, panel_sums
from tilewright.backends.cpu.templates.tiles import lanes_for
from tilewright.backends.nests import expand
from tilewright.backends.sizes import even_tile
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ops.linear import BatchProduct
from tilewright.schedule import Schedule


class Dense(Template, op="dense", target="cpu", name="pack"):
    """Weights packed into panels, and register tiles of rows by columns."""

    product: ClassVar[type[Product]] = Product

    def check(self, work: Workload) -> None:
        if 0 in (*work.inputs[0].shape[:-1], work.inputs[1].shape[0]):
            raise Decline("the result is empty")

    def estimate(self, work: Workload) -> float:
        """Packing at run time costs about as much as multiplying by eight rows."""
        return 1 if work.constant[1] else 1 + 8 / typical(self._product(work).rows)

    def knobs(self, work: Workload) -> Knobs:
        return self._product(work).knobs()

    def compute(self, work: Workload, config: Config) -> Tensor:
        (x, w), product = work.inputs, self._product(work)
        rows, columns, dtype = x.shape[:-1], product.columns, product.dtype
        width, k = product.packed_width(config), reduction.reduce_axis(product.depth, "k")
        packed = pack_panels("dense.packed", 1, w.shape[1:], columns, width, lambda _, at, o: w[o, *at].astype(dtype))
        data = product.data(config, [product.rows, product.depth], lambda n, k: x[*unravel(n, rows), k].astype(dtype))
        acc = panel_sums("dense.acc", product.rows, lambda row, _: data(row, k), packed, [k])
        return compute([*rows, columns], lambda *at: acc[ravel(at[:-1], rows), 0, at[-1]], name="dense", in_bounds=True)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        self._product(work).schedule(s, config, "dense.acc", "dense.packed")

    def _product(self, work: Workload) -> Product:
        (x, w), dtype = work.inputs, work.attrs["out_dtype"]
        return self.product(volume(x.shape[:-1]), w.shape[0], w.shape[1], w.shape[1], 1, dtype, work.target)


class NoPack(Template, op="dense", target="cpu", name="nopack"):
    """Weights read in place, with vectors along K and a tile of rows by columns of partial sums."""

    def estimate(self, work: Workload) -> float:
        return 1.5

    def knobs(self, work: Workload) -> Knobs:
        side = 4 if work.target.vector_registers > 16 else 3
        rows = even_tile(work.inputs[0].shape[-2], side)
        return {"rows": Choice(1, 2, 3, 4, default=rows), "columns": Choice(1, 2, 4, 8, default=side)}

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        *rows, column = s.loops(s.output)
        column_tile, column = s.split(column, [None, config["columns"]])
        rows[-1], row = s.split(rows[-1], [None, config["rows"]])
        s.reorder(column_tile, *rows, row, column)
        tile = s.fuse(column_tile, *rows)
        s.parallel(tile)
        k = s.compute_at("dense", tile)[-1]
        partial = s.rfactor(s.split(k, [None, lanes_for(k.extent, work.attrs["out_dtype"], work.target)])[1])
        *cells, lane, k = s.compute_at(partial, tile)
        s.reorder(k, *cells, lane)
        expand(s, *cells, lane)


class BatchMatmul(Template, op="batch_matmul", target="cpu", name="pack"):
    """Each task packs a panel of the right operand, and runs the rows of the left one past it."""

    reads_moved = True
    product: ClassVar[type[Product]] = Product

    def check(self, work: Workload) -> None:
        if 0 in BatchProduct(work.inputs, work.attrs).shape:
            raise Decline("the result is empty")

    def knobs(self, work: Workload) -> Knobs:
        return self._product(work).knobs()

    def compute(self, work: Workload, config: Config) -> Tensor:
        p, product = BatchProduct(work.inputs, work.attrs), self._product(work)
        width, k = product.packed_width(config), reduction.reduce_axis(p.depth, "k")

        def left(row: Index, group: Index, k: Index) -> Expr:
            return p.left(unravel(group, p.batch), row, k)

        def right(group: Index, at: Sequence[Index], column: Index) -> Expr:
            return p.right(unravel(group, p.batch), at[0], column)

        packed = pack_panels("product.packed", product.groups, [p.depth], p.columns, width, right)
        data = product.data(config, [p.rows, product.groups, p.depth], left)
        acc = panel_sums("product.acc", p.rows, lambda row, group: data(row, group, k), packed, [k])
        return compute(
            p.shape, lambda *at: acc[at[-2], ravel(at[:-2], p.batch), at[-1]], name="product", in_bounds=True
        )

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        self._product(work).schedule(s, config, "product.acc", "product.packed")

    def _product(self, work: Workload) -> Product:
        p = BatchProduct(work.inputs, work.attrs)
        return self.product(p.rows, p.columns, p.depth, p.depth, volume(p.batch), p.dtype, work.target, len(p.batch))
