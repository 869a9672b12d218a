"""Dense layers."""

from tilewright.backends.cpu.product import Product
from tilewright.dispatch.knobs import Config, Knobs
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, ceil_div, volume
from tilewright.ir.tensor import Tensor
from tilewright.schedule import Schedule


class Pack(Template, op="dense", target="cpu", name="pack"):
    """Weights packed into panels, and register tiles of rows by columns."""

    def check(self, work: Workload) -> None:
        if work.inputs[0].ndim < 2:
            raise Decline("a single vector has no rows to tile")
        if 0 in (*work.inputs[0].shape[:-1], work.inputs[1].shape[0]):
            raise Decline("the result is empty")

    def knobs(self, work: Workload) -> Knobs:
        return _product(work).knobs()

    def compute(self, work: Workload, config: Config) -> Tensor:
        (x, w), product = work.inputs, _product(work)
        width, rows, dtype = product.panel(config), x.shape[:-1], product.dtype
        panels, k = ceil_div(product.columns, width), reduction.reduce_axis(product.depth, "k")

        def pack(panel: Index, depth: Index, column: Index) -> Expr:
            return expr.where(
                panel * width + column < product.columns, w[panel * width + column, depth].astype(dtype), 0
            )

        packed = compute([panels, product.depth, width], pack, name="dense.packed", in_bounds=True)

        def accumulate(row: Index, group: Index, column: Index) -> Expr:
            return reduction.sum(
                x[*unravel(row, rows), k].astype(dtype) * packed[column // width, k, column % width], over=k
            )

        acc = compute([product.rows, 1, panels * width], accumulate, name="dense.acc", in_bounds=True)
        return compute(
            [*rows, product.columns], lambda *at: acc[ravel(at[:-1], rows), 0, at[-1]], name="dense", in_bounds=True
        )

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        _product(work).schedule(s, config, "dense.acc", "dense.packed")


def _product(work: Workload) -> Product:
    x, w = work.inputs
    return Product(volume(x.shape[:-1]), w.shape[0], w.shape[1], w.shape[1], 1, work.attrs["out_dtype"], work.target)
