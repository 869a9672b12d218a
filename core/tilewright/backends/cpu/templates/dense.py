"""Dense layers and batches of matrix products."""

from functools import partial
from typing import Any

from tilewright import ops
from tilewright.backends.cpu.templates.contractions import DrivenTemplate, Int8Template, SmallWeightsTemplate
from tilewright.backends.cpu.templates.tiles import lanes_for
from tilewright.backends.nests import unroll_and_vectorize
from tilewright.backends.sizes import even_tile
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Template, Workload
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.schedule import Schedule


class Dense(DrivenTemplate, op="dense", target="cpu", name="pack"):
    """Weights packed into panels, and register tiles of rows by columns."""

    stage_name = "dense"

    def estimate(self, work: Workload) -> float:
        """Packing at run time costs about as much as multiplying by eight rows."""
        packing = 0 if work.constant[1] else 8 / typical(volume(work.inputs[0].shape[:-1]))
        return super().estimate(work) * (1 + packing)


class Int8Dense(Int8Template, Dense, name="int8"):
    """Weights packed into panels, and exact sums by the processor's best instruction for 8-bit integers."""


class SmallWeightsDense(SmallWeightsTemplate, Dense, name="int8_small"):
    """As `int8`, by a faster instruction that is exact because the weights are small."""

    def workload(self, draw: Any) -> Tensor:
        """A layer for the conformance kit, whose own weights take the whole range."""
        depth = draw.size(1, 4, 18, 131)
        x = draw.data([draw.size(1, 7, 30), depth], "uint8", [0], partial(draw.rng.integers, 0, 256))
        w = draw.constant([draw.size(1, 16, 37), depth], "int8", partial(draw.rng.integers, -64, 65))
        return ops.dense(x, w, out_dtype="int32")


class NoPack(Template, op="dense", target="cpu", name="nopack"):
    """Weights read in place, with vectors along K and a tile of rows by columns of partial sums."""

    def estimate(self, work: Workload) -> float:
        return 1.5

    def knobs(self, work: Workload) -> Knobs:
        side = 4 if work.target.vector_registers > 16 else 3
        rows = even_tile(work.inputs[0].shape[-2], side)
        return {"rows": Choice(1, 2, 3, 4, default=rows), "columns": Choice(1, 2, 4, 8, default=side)}

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        *rows, column = s.loops(s.output)
        column_tile, column = s.split(column, [None, config["columns"]])
        rows[-1], row = s.split(rows[-1], [None, config["rows"]])
        s.reorder(column_tile, *rows, row, column)
        tile = s.fuse(column_tile, *rows)
        s.parallel(tile)
        k = s.compute_at(work.stages.result, tile)[-1]
        by_lane = s.rfactor(s.split(k, [None, lanes_for(k.extent, work.attrs["out_dtype"], work.target)])[1])
        *cells, lane, k = s.compute_at(by_lane, tile)
        s.reorder(k, *cells, lane)
        unroll_and_vectorize(s, *cells, lane)


class BatchMatmul(DrivenTemplate, op="batch_matmul", target="cpu", name="pack"):
    """Each task packs a panel of the right operand, and runs the rows of the left one past it."""

    reads_moved = True
    multiplies_bytes = True
    stage_name = "product"
