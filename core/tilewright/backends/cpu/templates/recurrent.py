"""The template for the steps of an RNN, a GRU or an LSTM."""

from tilewright.backends.cpu.templates.scan import schedule_block
from tilewright.backends.nests import unroll_and_vectorize
from tilewright.backends.scans import own_loops, scan_group
from tilewright.backends.sizes import even_tile
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Template, Workload
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import Block
from tilewright.ops.recurrence import PANEL, PRODUCT
from tilewright.schedule import Schedule
from tilewright.target import Target

_MOST_ITEMS = 6
"""The items of a batch that one register tile holds."""


class Tiles(Template, op="recurrent", target="cpu", name="tiles"):
    """Each step multiplies the states of several items at once, so that they share each read of the weights.

    If the weights stay in one core's cache, each thread takes a few items through all the steps. Otherwise the threads
    share each step, and each takes its own panels of the weights for the whole batch.
    """

    def knobs(self, work: Workload) -> Knobs:
        products, r = work.inputs[:2]
        weight_bytes = typical(volume(r.shape[1:])) * r.dtype.bytes
        return {
            "items": Choice(*range(1, _MOST_ITEMS + 1), default=even_tile(products.shape[1], _MOST_ITEMS)),
            "shares_steps": Choice(False, True, default=2 * weight_bytes > work.target.cache_bytes[1]),
        }

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        first = next(block for block in s.blocks if s.tree.scan_carrying(block.tensors[0]) is not None)
        group = scan_group(s, first)
        axes = [axis for axis in group.axes if axis < 2]
        if axes and not config["shares_steps"]:
            sizes = [size if axis in axes else None for axis, size in enumerate([1, config["items"], None])]
            s.parallel(s.fuse(*s.tile_nests(first, group.blocks[-1], sizes)))
        for block in group.blocks:
            if block.tensors[0].name == PRODUCT:
                _schedule_product(s, block, work.target, config)
            else:
                schedule_block(s, block, work.target, is_parallel=config["shares_steps"])


def _schedule_product(s: Schedule, block: Block, target: Target, config: Config) -> None:
    way, item, column, k = own_loops(block)
    lanes = min(target.lanes(block.tensors[0].dtype), PANEL)
    vectors = min(target.vector_registers // 8, PANEL // lanes)
    strip, vector, lane = s.split(column, [None, vectors, lanes])
    tile, row = s.split(item, [None, config["items"]])
    s.reorder(way, strip, tile, k, row, vector, lane)
    unroll_and_vectorize(s, row, vector, lane)
    task = s.fuse(way, strip)
    if config["shares_steps"]:
        s.parallel(task)
    s.cache_write(block, at=tile)
