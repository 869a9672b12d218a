"""The template for scattering whole slices."""

from tilewright.dispatch.knobs import Config
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir.tensor import Tensor
from tilewright.ops.scatters import scattered_slices
from tilewright.schedule import Schedule


class Slices(Template, op="scatter_nd", target="cpu", name="slices"):
    """One slice after another, in the order of memory. Threads that each took a part of every slice would stride."""

    def check(self, work: Workload) -> None:
        x, indices, _ = work.inputs
        if indices.shape[-1] == x.ndim:
            raise Decline("each of its indices picks a single element")

    def compute(self, work: Workload, config: Config) -> Tensor:
        x, indices, updates = work.inputs
        return scattered_slices(x, indices, updates, work.attrs["reduction"], is_slice_innermost=True)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        """The rules schedule every stage."""
