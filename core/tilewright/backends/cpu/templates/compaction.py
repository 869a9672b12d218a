"""The template for `argwhere`."""

from tilewright.dispatch.knobs import Config
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import reduction
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, where
from tilewright.ir.index import Index, as_index, ceil_div, volume
from tilewright.ir.serial import Steps
from tilewright.ir.tensor import Tensor
from tilewright.ops.sized import flag_at
from tilewright.schedule import Schedule

_CHUNK = 64


class InOrder(Template, op="argwhere", target="cpu", name="in_order"):
    """One pass over the chunks that are not all zeros, with no branch on an element.

    Every position is stored to the next free row, and only one that is wanted then moves on to the row after it.
    """

    def check(self, work: Workload) -> None:
        if not work.inputs[0].ndim or 0 in work.inputs[0].shape:
            raise Decline("the input is a scalar, or is empty")

    def compute(self, work: Workload, config: Config) -> Tensor:
        (x,) = work.inputs
        found = work.attrs["found"]
        length = as_index(volume(x.shape))
        k = reduction.reduce_axis(_CHUNK)

        def has_any(chunk: Index) -> Expr:
            position = chunk * _CHUNK + k
            return reduction.max(where(position < length, flag_at(x, position), 0).astype(DType.UINT8), over=k)

        occupied = compute([ceil_div(length, _CHUNK)], has_any, name="argwhere.occupied", in_bounds=True)
        s = Steps("argwhere", in_bounds=True)
        places = s.filled([found, x.ndim], 0)
        free = s.scalar(0, "free")
        with (
            s.loop(occupied.shape[0], "chunk") as chunk,
            s.when(occupied[chunk] > 0),
            s.loop(_CHUNK, until=lambda i: (free.value >= found) | (chunk * _CHUNK + i >= length)) as i,
        ):
            places[free.value, 0] = chunk * _CHUNK + i
            free.value += flag_at(x, chunk * _CHUNK + i)
        with s.loop(found, "row") as row:
            for axis in reversed(range(1, x.ndim)):
                outer = s.scalar(places[row, 0] / x.shape[axis], "outer").value
                places[row, axis] = places[row, 0] - outer * x.shape[axis]
                places[row, 0] = outer
        return s.result(places)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        """The rules schedule every stage."""
