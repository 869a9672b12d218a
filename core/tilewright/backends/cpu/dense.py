"""Dense layers and batches of matrix products."""

from collections.abc import Sequence
from typing import ClassVar

from tilewright.backends.cpu.product import Product, pack_panels
from tilewright.backends.cpu.tiles import even_tile, lanes_for
from tilewright.backends.nests import expand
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


class Pack(Template, op="dense", target="cpu", name="pack"):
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
        width, rows, dtype = product.packed_width(config), x.shape[:-1], product.dtype
        k = reduction.reduce_axis(product.depth, "k")
        packed = pack_panels(
            "dense.packed", 1, w.shape[1:], w.shape[0], width, lambda _, at, o: w[o, *at].astype(dtype)
        )

        data = product.data(config, [product.rows, product.depth], lambda n, k: x[*unravel(n, rows), k].astype(dtype))

        def accumulate(row: Index, group: Index, column: Index) -> Expr:
            return reduction.sum(data(row, k) * packed[0, column // width, k, column % width], over=k)

        acc = compute([product.rows, 1, packed.shape[1] * width], accumulate, name="dense.acc", in_bounds=True)
        return compute(
            [*rows, product.columns], lambda *at: acc[ravel(at[:-1], rows), 0, at[-1]], name="dense", in_bounds=True
        )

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
        x, columns = work.inputs[0], 4 if work.target.vector_registers > 16 else 3
        rows = even_tile(x.shape[-2], 4 if work.target.vector_registers > 16 else 3)
        return {"rows": Choice(1, 2, 3, 4, default=rows), "columns": Choice(1, 2, 4, 8, default=columns)}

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


class BatchPack(Template, op="batch_matmul", target="cpu", name="pack"):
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

        def right(group: Index, at: Sequence[Index], column: Index) -> Expr:
            return p.right(unravel(group, p.batch), at[0], column)

        packed = pack_panels("product.packed", volume(p.batch), [p.depth], p.columns, width, right)
        data = product.data(
            config, [p.rows, product.groups, p.depth], lambda n, g, k: p.left(unravel(g, p.batch), n, k)
        )

        def accumulate(row: Index, group: Index, column: Index) -> Expr:
            return reduction.sum(data(row, group, k) * packed[group, column // width, k, column % width], over=k)

        acc = compute(
            [p.rows, volume(p.batch), packed.shape[1] * width], accumulate, name="product.acc", in_bounds=True
        )
        return compute(
            p.shape, lambda *at: acc[at[-2], ravel(at[:-2], p.batch), at[-1]], name="product", in_bounds=True
        )

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        self._product(work).schedule(s, config, "product.acc", "product.packed")

    def _product(self, work: Workload) -> Product:
        p = BatchProduct(work.inputs, work.attrs)
        return self.product(p.rows, p.columns, p.depth, p.depth, volume(p.batch), p.dtype, work.target, len(p.batch))
