"""Max and average pooling."""

import re
from collections.abc import Mapping

from tilewright.backends.cpu import stencil
from tilewright.backends.nests import require_short_pool
from tilewright.dispatch.knobs import Config, Knobs
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir.rewrite import typical
from tilewright.ops.windows import default_layout, spatial_letters
from tilewright.schedule import Schedule


class Direct(Template, target="cpu", name="direct"):
    """Channels last, a vector of them by a strip of outputs; padding is never stored."""

    def check(self, work: Workload) -> None:
        require_short_pool(work)
        if re.fullmatch(r"[A-Z]+|[A-Z]*[D-MO-Z]\d+[a-z]", work.attrs["layout"] or "N") is None:
            raise Decline("a blocked layout must end in a spatial axis and its one block")

    def layouts(self, work: Workload) -> Mapping[str, str]:
        """A block of channels serves as it is."""
        layout = work.attrs["layout"] or default_layout(work.op, work.inputs[0])
        return {"layout": f"N{spatial_letters(layout)}C"} if layout.isalpha() else {}

    def knobs(self, work: Workload) -> Knobs:
        """Windows that shrink the map share few inputs, so those are read in the order of memory, with no strips."""
        width = work.call.apply(work.inputs).shape[-2]
        return stencil.knobs(1 if 3 * typical(width) < 2 * typical(work.inputs[0].shape[-2]) else width)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        acc = next(block for block in s.blocks if block.reducer is not None)
        stencil.schedule(s, config, acc.name, "pool.pad", work.inputs[0].dtype, work.target)
