"""The rule for a scan."""

from tilewright.backends.gpu.templates.threads import as_gpu, most_threads
from tilewright.backends.scans import ScanGroup, own_loops, scan_group
from tilewright.backends.sizes import covering_power, fitted, power_of_two
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Rule
from tilewright.ir.index import Size, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import Block, blocks_in
from tilewright.schedule import Schedule
from tilewright.schedule.tiling import shared_axis
from tilewright.target import Target


class ThreadScan(Rule, target="gpu", name="scan"):
    """A block of threads carries a tile through all the steps, in shared memory if it fits, or else in global memory.

    Blocks cannot wait for each other, so a scan that has no independent axis runs on a single one.
    """

    is_for_scans = True

    def knobs(self, s: Schedule, block: Block, target: Target) -> Knobs:
        sizes = (volume(member.tensors[0].shape) for member in scan_group(s, block).blocks)
        most = max(fitted(most_threads(target), size) for size in sizes)
        return {"threads": Choice(min(most, 16), most, default=min(most, 128))}

    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        group = scan_group(s, block)
        room = _points_that_fit(s, group, as_gpu(target).shared_bytes)
        if not room:
            group = scan_group(s, block, keep_whole=True)
        if group.axes:
            size = _tile_size(group, config["threads"])
            sizes = group.sizes(min(size, power_of_two(room)) if room else size)
            s.bind(s.fuse(*s.tile_nests(block, group.blocks[-1], sizes, keep_whole=not room)), "block.x")
        for member in group.blocks:
            if kept := [loop for loop in own_loops(member) if not loop.is_reduction]:
                s.bind(s.split(s.fuse(*kept), [None, config["threads"]])[1], "thread.x")


def _tile_size(group: ScanGroup, threads: int) -> int:
    """How many points of the last independent axis it takes to give every thread an element to carry."""
    shape = group.blocks[0].tensors[0].shape
    elements = typical(volume(size for axis, size in enumerate(shape) if axis not in group.axes))
    return fitted(covering_power(threads // elements), shape[group.axes[-1]])


def _points_that_fit(s: Schedule, group: ScanGroup, shared_bytes: int) -> int:
    """For how many points of the independent axes the group's tensors fit shared memory. It is 0 if a size is open."""
    first = group.blocks[0]
    nests = s.tree.body[s.tree.position(first) : s.tree.position(group.blocks[-1]) + 1]
    shared = [shared_axis(s.tree, nests, first, axis) for axis in group.axes]
    total: Size = 0
    for tensor in {tensor for block in blocks_in(nests) for tensor in block.tensors}.difference(s.tree.outputs):
        tiled = {positions.get(tensor) for positions in shared}
        total += volume(size for axis, size in enumerate(tensor.shape) if axis not in tiled) * tensor.dtype.bytes
    return shared_bytes // max(total, 1) if isinstance(total, int) and group.axes else 0
