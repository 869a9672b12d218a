"""A matrix product whose left operand is shared through the registers of a sub-group.

for each sub-group:                  a few rows by a vector of columns for each lane
    for each step of the depth:      as long as there are lanes
        lane k loads element k of each row
        for each k: sums += shuffle(row, k) * the lane's own columns of the right operand
"""

import math

import tilewright as tw
from tilewright.plugin import gpu
from tilewright.plugin.ir import typical
from tilewright.plugin.templates import Knobs, inline, unroll_and_vectorize


class Subgroups(gpu.ProductTemplate, target="intel_graphics", name="subgroup"):
    """Needs neither local memory nor barriers."""

    def check(self, work: tw.Workload) -> None:
        if not gpu.as_gpu(work.target).subgroup_sizes:
            raise tw.Decline("the device lacks the extensions cl_intel_subgroups and cl_intel_required_subgroup_size")
        if not work.inputs[0].dtype.is_float:
            raise tw.Decline("integers do better with a four-byte dot product")
        super().check(work)

    def estimate(self, work: tw.Workload) -> float:
        return gpu.estimate_for_any_rows(work)

    def knobs(self, work: tw.Workload) -> Knobs:
        p = self.product(work)
        target = gpu.as_gpu(work.target)
        lanes = max(target.subgroup_sizes)

        def cost(rows: int, columns: int) -> float:
            """Weighs a lane's products and loads against idle threads. A tile that spills costs ten times as much."""
            width = lanes * columns
            count = math.ceil(typical(p.left.size) / rows) * math.ceil(typical(p.right.size) / width) * lanes
            # Each row also keeps where its pixel is, and which taps fall outside the image.
            fits = (rows * (columns + 2) + 4 * columns) * max(p.dtype.bytes // 4, 1) <= target.registers
            loads = 4 * columns + rows * (1 + 8 / lanes)
            return max(count, gpu.busy_threads(target) // 2) * (rows * columns + loads) * (1 if fits else 10)

        best = min(((rows, columns) for rows in (1, 2, 4, 8) for columns in (1, 2, 4)), key=lambda tile: cost(*tile))
        return {
            "lanes": tw.Choice(*target.subgroup_sizes, default=lanes),
            "rows": tw.Choice(1, 2, 4, 8, default=best[0]),
            "columns": tw.Choice(1, 2, 4, default=best[1]),
        }

    def compute(self, work: tw.Workload, config: tw.Config) -> tw.Stages:
        return self.product(work).tiled(config["rows"], config["lanes"] * config["columns"], config["lanes"])

    def schedule(self, s: tw.Schedule, work: tw.Workload, config: tw.Config) -> None:
        stages = work.stages
        inline(s, stages.image, stages.right)
        _, row, column = self.product(work).loops(s, s.output)
        rows, row = s.split(row, [None, config["rows"]])
        columns, lane, column = s.split(column, [None, config["lanes"], config["columns"]])
        s.reorder(rows, columns, lane, row, column)
        s.bind(s.fuse(rows, columns), "block.x")
        s.bind(lane, "lane")
        unroll_and_vectorize(s, row, column)

        (k,) = gpu.in_registers(s, stages.sums, lane, config["columns"])
        step, k = s.split(k, [None, config["lanes"]])
        s.unroll(k)  # A shuffle from a fixed lane costs nothing: the multiply reads that register directly.
        s.set_scope(left := gpu.staged(s, stages.left, stages.sums), "subgroup")
        _, row, k = s.compute_at(left, step)
        s.unroll(row)
        s.bind(k, "lane")
