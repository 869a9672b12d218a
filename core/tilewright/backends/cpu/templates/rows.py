"""The rule for kernels that work a row at a time, such as softmax and the norms."""

from tilewright.backends.cpu.templates.tiles import lanes_for, parallel_knob, vectorize_by
from tilewright.backends.nests import require_rows, unroll_and_vectorize
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Rule
from tilewright.ir.tree import Block, Loop
from tilewright.schedule import Schedule
from tilewright.target import Target


class Rows(Rule, target="cpu", name="rows"):
    """Every stage runs for one row before any runs for the next, so that only the result leaves the L1 cache."""

    def check(self, s: Schedule, block: Block, target: Target) -> None:
        require_rows(s, block)

    def estimate(self, s: Schedule, block: Block, target: Target) -> float:
        return 0.5

    def knobs(self, s: Schedule, block: Block, target: Target) -> Knobs:
        return {"vectors": Choice(1, 2, 4, default=2), "parallel": parallel_knob(s.loops(s.output))}

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        *stages, output = s.blocks
        *rows, column = s.loops(output)
        row = s.fuse(*rows)
        if config["parallel"]:
            s.parallel(row)
        lanes = lanes_for(column.extent, stages[0].tensors[0].dtype.widened, target)
        _vectorize(s, column, lanes)
        for stage in reversed(stages):
            inner = s.compute_at(stage, row)[-1]
            if stage.reducer is None:
                _vectorize(s, inner, lanes)
            else:
                fold_lanes(s, stage, lanes, config["vectors"])


def _vectorize(s: Schedule, loop: Loop, lanes: int) -> None:
    if loop.extent != 1:
        vectorize_by(s, loop, lanes)


def fold_lanes(s: Schedule, stage: Block, lanes: int, vectors: int) -> None:
    """Reduce each row of a placed block's tile to a few vectors, and then those to ever shorter ones."""
    width = vectors * lanes
    (*rows, run) = s.loops(stage)[-len(stage.axes) - 1 :]
    step, part = s.split(run, [None, width])
    s.reorder(step, *rows, part)
    for row in rows:
        s.unroll(row)
    s.rfactor(part)
    unroll_and_vectorize(s, *s.split(part, [None, lanes]))
    while width > 4:
        width = lanes if width > lanes else width // 4
        step, part = s.split(s.loops(stage)[-1], [None, width])
        s.rfactor(part)
        unroll_and_vectorize(s, step, part)
    s.unroll(s.loops(stage)[-1])
