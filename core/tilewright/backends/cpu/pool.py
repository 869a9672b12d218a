"""Max and average pooling."""

from collections.abc import Mapping

from tilewright.backends.cpu import stencil
from tilewright.dispatch.knobs import Config, Knobs
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ops.windows import default_layout, spatial_letters
from tilewright.schedule import Schedule


class Direct(Template, target="cpu", name="direct"):
    """Channels last, a vector of them by a strip of outputs; padding is never stored."""

    def check(self, work: Workload) -> None:
        if 0 in work.inputs[0].shape:
            raise Decline("the input is empty")

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return {"layout": f"N{spatial_letters(work.attrs['layout'] or default_layout(work.op, work.inputs[0]))}C"}

    def knobs(self, work: Workload) -> Knobs:
        return stencil.knobs(work.call.apply(work.inputs).shape[-2])

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        acc = next(block for block in s.blocks if block.reducer is not None)
        stencil.schedule(s, config, acc.name, "pool.pad", work.inputs[0].dtype, work.target)
