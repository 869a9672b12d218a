"""Matrix products of float16 on the tensor cores, summed in float32."""

import functools
import itertools
import math
from dataclasses import replace

import tilewright as tw
from tilewright.plugin import gpu
from tilewright.plugin.backend import GPUTarget
from tilewright.plugin.ir import typical
from tilewright.plugin.templates import Knobs, require_float16, unroll_and_vectorize
from tilewright_cuda.instructions import MMA_K8, MMA_K16


class TensorCores(gpu.Tiled, target="cuda", name="tensor_cores"):
    """Tiles of float16 in shared memory, and for each warp a few of the instruction's tiles of sums."""

    run = 2

    def check(self, work: tw.Workload) -> None:
        require_float16(work)
        if work.attrs["out_dtype"] != "float32":
            raise tw.Decline("it takes float16 operands, and sums them in float32")
        super().check(work)
        if 1 in ((p := self.product(work)).left.size, p.right.size):
            raise tw.Decline("it has a single row or column")

    def estimate(self, work: tw.Workload) -> float:
        """Padding to the instruction's tile wastes little of a wide product, and most of a narrow one."""
        p = self.product(work)
        sizes = (typical(p.left.size), 16), (typical(p.right.size), 8), (typical(p.depth), 16)
        return 0.3 * math.prod(math.ceil(size / tile) * tile / size for size, tile in sizes)

    def product(self, work: tw.Workload) -> gpu.Contraction:
        def rounded(side: gpu.Side) -> gpu.Side:
            return replace(side, read=lambda *at: _as_float16(side.read(*at)))

        p = super().product(work)
        return replace(p, left=rounded(p.left), right=rounded(p.right))

    def knobs(self, work: tw.Workload) -> Knobs:
        p = self.product(work)
        sizes = typical(p.groups, 4), typical(p.left.size), typical(p.right.size), typical(p.depth)
        row_warps, column_warps, rows, columns, step, slices = _cheapest(*sizes, gpu.as_gpu(work.target))
        depths = [mma.loops[0] for mma in (MMA_K8, MMA_K16) if mma in work.target.intrinsics]
        return {
            "row_warps": tw.Choice(1, 2, 4, default=row_warps),
            "column_warps": tw.Choice(1, 2, 4, default=column_warps),
            "row_tiles": tw.Choice(1, 2, 4, default=rows),
            "column_tiles": tw.Choice(1, 2, 4, default=columns),
            "step": tw.Choice(16, 32, 64, default=step),
            "depth": tw.Choice(*depths, default=depths[-1]),
            "double_buffer": tw.Choice(False, True, default=sizes[3] > 2 * step * slices),
            "slices": tw.Choice(1, 2, 4, 8, default=slices),
        }

    def tile(self, config: tw.Config) -> tuple[int, int, int]:
        rows, columns = (config[f"{side}_warps"] * config[f"{side}_tiles"] for side in ("row", "column"))
        return 16 * rows, 8 * columns, config["step"]

    def multiply(
        self,
        s: tw.Schedule,
        p: gpu.Contraction,
        sums: tw.Tensor,
        groups: list[tw.Loop],
        row: tw.Loop,
        column: tw.Loop,
        config: tw.Config,
    ) -> tuple[tw.Loop, dict[str, int]]:
        rows = s.split(row, [None, config["row_warps"], config["row_tiles"], 8, 2])
        columns = s.split(column, [None, config["column_warps"], config["column_tiles"], 4, 2])
        s.reorder(*(loop for pair in zip(rows, columns, strict=True) for loop in pair))
        s.bind(s.fuse(*groups, rows[0], columns[0]), "block.x")
        s.bind(s.fuse(rows[1], columns[1]), "thread.x")
        s.bind(rows[2], "vthread")
        s.bind(columns[2], "vthread")
        s.bind(lane := s.fuse(rows[3], columns[3]), "lane")
        unroll_and_vectorize(s, rows[4], columns[4])

        group, row, column, k = s.compute_at(sums, lane)
        step, part, k = s.split(k, [None, config["step"] // config["depth"], config["depth"]])
        s.reorder(group, step, part, k, row, column)
        s.unroll(part)
        s.tensorize(k, MMA_K8 if config["depth"] == 8 else MMA_K16)
        return step, {"thread.x": config["row_warps"] * config["column_warps"], "lane": 32}

    def lay_out(self, s: tw.Schedule, tile: tw.Block, side: gpu.Side, along_depth: bool) -> None:
        """Pairs along k are the instruction's words. The gaps spread a warp's reads of them over the banks."""
        s.transform_layout(tile, [0, 1, 2], gap=16 if side.is_constant else 4)


def _as_float16(value: tw.Expr) -> tw.Expr:
    """Round a value to float16. One that was only just widened from float16 is taken as it was."""
    is_widened = value.op == "cast" and value.args[0].dtype is tw.DType.FLOAT16
    return value.args[0] if is_widened else value.astype(tw.DType.FLOAT16)


@functools.cache
def _cheapest(groups: int, rows: int, columns: int, depth: int, target: GPUTarget) -> tuple[int, ...]:
    """The warps, the tiles for each warp, the step and the slices that cost least.

    The instruction is so quick that the time goes to feeding it, so the cost counts mostly loads.
    """
    step = 32 if depth > 16 else 16

    def cost(row_warps: int, column_warps: int, row_tiles: int, column_tiles: int, slices: int) -> float:
        count = 32 * row_warps * column_warps
        tile = (16 * row_warps * row_tiles, 8 * column_warps * column_tiles)
        fetched = math.ceil(sum(tile) * step / count)
        if count > gpu.most_threads(target) or fetched > 48 or 4 * sum(tile) * (step + 8) > target.shared_bytes:
            return float("inf")
        each = step // 16 * (8 * row_tiles * column_tiles + 8 * row_tiles + 4 * column_tiles) + 10 * fetched + 24
        blocks = groups * slices * math.ceil(rows / tile[0]) * math.ceil(columns / tile[1])
        running = gpu.occupied_threads(blocks, count, target)
        adding = gpu.cost_of_adding_slices(slices, groups * rows * columns, target)
        return running * (math.ceil(depth / (slices * step)) * each + 16 * row_tiles * column_tiles) + adding

    *best, slices = min(itertools.product(*[(1, 2, 4)] * 4, (1, 2, 4, 8)), key=lambda config: cost(*config))
    return (*best, step, slices)
