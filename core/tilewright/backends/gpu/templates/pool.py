"""Max and average pooling."""

from tilewright.backends.gpu.templates.threads import (
    in_registers,
    thread_tiles,
    threads_knob,
    unroll_short,
    whole_vectors,
)
from tilewright.backends.nests import inline
from tilewright.backends.workloads import PoolTemplate
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Workload
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.schedule import Schedule


class Pool(PoolTemplate, target="gpu", name="direct"):
    """Channels last, and a vector of them for each thread; padding is never stored."""

    def knobs(self, work: Workload) -> Knobs:
        shape = work.call.apply(work.inputs).shape
        lanes = whole_vectors(shape[-1])
        return {
            "strip": Choice(1, 2, 4, default=1),
            "lanes": Choice(*lanes, default=lanes[-1]),
            "threads": threads_knob(work.target, typical(volume(shape)) // lanes[-1]),
        }

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        inline(s, work.stages.padded)
        loops = s.loops(s.output)
        tile = [1] * (len(loops) - 2) + [config["strip"], 1]
        thread = thread_tiles(s, loops, tile, config["lanes"], config["threads"])
        unroll_short(s, in_registers(s, work.stages.windows, thread, config["lanes"], clamp=True), 9)
