"""The rule for kernels that work a row at a time, such as softmax and the norms."""

from tilewright.backends.gpu.templates.rules import bind_threads, fold_across, reduction_knobs
from tilewright.backends.nests import require_rows
from tilewright.dispatch.knobs import Config, Knobs
from tilewright.dispatch.template import Decline, Rule
from tilewright.ir.compute import MAX_DEPTH
from tilewright.ir.index import Site, volume
from tilewright.ir.tree import Block
from tilewright.schedule import Schedule
from tilewright.target import Target


class ThreadRows(Rule, target="gpu", name="rows"):
    """Some threads take a row through every stage. Only its statistics are kept, and the rest is worked out again."""

    def check(self, s: Schedule, block: Block, target: Target) -> None:
        require_rows(s, block)
        maps = [stage for stage in s.blocks if not _is_statistic(stage)]
        if sum(value.depth for stage in maps for value in stage.values) > MAX_DEPTH:
            raise Decline("its stages are too long to work out again")
        reads = (load for stage in s.blocks for load in stage.loads if load.args[0] not in s.tree.inputs)
        if any(isinstance(used, Site) for load in reads for used in load.uses):
            raise Decline("a stage is read at an index from data")

    def estimate(self, s: Schedule, block: Block, target: Target) -> float:
        return 0.5

    def knobs(self, s: Schedule, block: Block, target: Target) -> Knobs:
        *rows, length = s.output.tensors[0].shape
        return reduction_knobs(volume(rows), length, True, target)

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        for stage in reversed(s.blocks[:-1]):
            if not _is_statistic(stage):
                s.compute_inline(stage)
        *stages, output = s.blocks
        *rows, column = s.loops(output)
        blocks, row = s.split(s.fuse(*rows), [None, config["result_threads"]])
        s.bind(blocks, "block.x")
        s.bind(row, "thread.y")
        bind_threads(s, s.split(column, [None, config["term_threads"]])[1], "thread.x", target)
        for stage in reversed(stages):
            s.compute_at(stage, row)
            if stage.reducer is not None:
                fold_across(s, stage, config["term_threads"], "thread.x", target)


def _is_statistic(stage: Block) -> bool:
    return stage.tensors[0].shape[-1] == 1
