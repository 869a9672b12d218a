"""Max and average pooling."""

from collections.abc import Mapping

from tilewright.backends.gpu.threads import in_registers, thread_tiles, threads_knob, unroll_short
from tilewright.backends.nests import inline, require_short_pool
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Template, Workload
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ops.windows import default_layout, spatial_letters
from tilewright.schedule import Schedule


class Pool(Template, target="gpu", name="direct"):
    """Channels last, and a vector of them for each thread; padding is never stored."""

    def check(self, work: Workload) -> None:
        require_short_pool(work)

    def layouts(self, work: Workload) -> Mapping[str, str]:
        """A block of channels serves as it is."""
        layout = work.attrs["layout"] or default_layout(work.op, work.inputs[0])
        return {"layout": f"N{spatial_letters(layout)}C"} if layout.isalpha() else {}

    def knobs(self, work: Workload) -> Knobs:
        shape = work.call.apply(work.inputs).shape
        lanes = [n for n in (1, 2, 4) if n == 1 or (isinstance(shape[-1], int) and shape[-1] % n == 0)]
        return {
            "strip": Choice(1, 2, 4, default=1),
            "lanes": Choice(*lanes, default=lanes[-1]),
            "threads": threads_knob(work.target, typical(volume(shape)) // lanes[-1]),
        }

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        inline(s, "pool.pad")
        acc, loops = next(block for block in s.blocks if block.reducer is not None), s.loops(s.output)
        thread = thread_tiles(
            s, loops, [*[1] * (len(loops) - 2), config["strip"], 1], config["lanes"], config["threads"]
        )
        unroll_short(s, in_registers(s, acc, thread, config["lanes"], clamp=True), 9)
