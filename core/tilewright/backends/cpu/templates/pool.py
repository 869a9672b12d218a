"""Max and average pooling."""

import re

from tilewright.backends.cpu.templates import stencil
from tilewright.backends.workloads import PoolTemplate
from tilewright.dispatch.knobs import Config, Knobs
from tilewright.dispatch.template import Decline, Workload
from tilewright.ir.rewrite import typical
from tilewright.schedule import Schedule


class Pool(PoolTemplate, target="cpu", name="direct"):
    """Channels last, a vector of them by a strip of outputs; padding is never stored."""

    def check(self, work: Workload) -> None:
        super().check(work)
        if re.fullmatch(r"[A-Z]+|[A-Z]*[D-MO-Z]\d+[a-z]", work.attrs["layout"] or "N") is None:
            raise Decline("a blocked layout must end in a spatial axis and its one block")

    def knobs(self, work: Workload) -> Knobs:
        """Windows that shrink the map share few inputs, so those are read in the order of memory, with no strips."""
        width = work.call.apply(work.inputs).shape[-2]
        return stencil.knobs(1 if 3 * typical(width) < 2 * typical(work.inputs[0].shape[-2]) else width)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        stages = work.stages
        stencil.schedule(s, config, stages.windows, stages.padded, work.inputs[0].dtype, work.target)
