"""Attention a few query rows at a time, so that the scores never leave level 1.

    for each task, in parallel:       a head's block of row tiles
        pack the keys and the values into panels
        for each row tile:
            scores = q @ keys, scaled and masked
            weights = exp(scores - their row's largest)
            output = weights @ values / their row's sum

Rows are padded to whole tiles and the products to whole panels, so the sums have no tails.
"""

import math
from collections.abc import Callable, Sequence

from tilewright.backends.cpu.templates.copies import vectorize_copy
from tilewright.backends.cpu.templates.product import pack_panels, panel_sums, register_tile
from tilewright.backends.cpu.templates.rows import fold_lanes
from tilewright.backends.cpu.templates.tiles import TASKS_PER_THREAD, vectorize_by
from tilewright.backends.nests import expand
from tilewright.backends.sizes import even_tile, round_up
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.lower.functions import exp_up_to_zero
from tilewright.ops.broadcast import broadcast_positions, broadcast_shapes
from tilewright.ops.normalisation import largest
from tilewright.schedule import Schedule


class Fused(Template, op="attention", target="cpu", name="fused"):
    """Memory grows with the number of keys, and not with its square."""

    reads_moved = True

    def check(self, work: Workload) -> None:
        q, k, v, *mask = work.inputs
        scores = (*q.shape[:-1], k.shape[-1])
        if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
            raise Decline("its batches broadcast")
        if any(broadcast_shapes("attention", [scores, x.shape])[0] != scores for x in mask):
            raise Decline("the mask may be larger than the scores")
        if any(work.constant[:3]) or q.dtype.widened is not q.dtype or 0 in (*q.shape, *v.shape):
            raise Decline("it takes only float32 and float64 operands that are neither constant nor empty")

    def knobs(self, work: Workload) -> Knobs:
        (q, k, v, *_), target = work.inputs, work.target
        rows, most = 6, (target.vector_registers - 1) // 7

        def vectors(columns: Size) -> int:
            return even_tile(math.ceil(typical(columns) / target.lanes(q.dtype)), most)

        # Each task packs all the keys and values, so heads are cut only if there are too few to go round.
        cuts = math.ceil(TASKS_PER_THREAD * target.threads / typical(volume(q.shape[:-2]), 1))
        row_tiles = 128 if cuts == 1 else max(typical(q.shape[-2]) // (rows * cuts), 4)
        return {
            "rows": Choice(1, 2, 4, 6, 8, default=rows),
            "key_vectors": Choice(1, 2, 4, default=vectors(k.shape[-1])),
            "value_vectors": Choice(1, 2, 4, default=vectors(v.shape[-1])),
            "row_tiles": Choice(1, 4, 16, 128, default=row_tiles),
        }

    def compute(self, work: Workload, config: Config) -> Tensor:
        (q, k, v, *mask), lanes = work.inputs, work.target.lanes(work.inputs[0].dtype)
        batch, (queries, depth), (keys, width) = q.shape[:-2], q.shape[-2:], v.shape[-2:]
        task_rows = config["rows"] * config["row_tiles"]
        groups, rows = volume(batch), round_up(queries, task_rows)
        columns = round_up(keys, lanes)
        key_panel, value_panel = config["key_vectors"] * lanes, config["value_vectors"] * lanes
        d, j = reduction.reduce_axis(depth, "d"), reduction.reduce_axis(keys, "j")
        padded_j = reduction.reduce_axis(columns, "j")

        # The weights are divided by their sum only after the blend, which would overflow for values near the limit.
        headroom = _power_of_two_above(keys, q.dtype)

        def packed(name: str, x: Tensor, panel: int, factor: Expr | None = None) -> Tensor:
            def element(group: Index, at: Sequence[Index], column: Index) -> Expr:
                value = x[*unravel(group, batch), *at, column]
                return value if factor is None else value * factor

            return pack_panels(f"attention.{name}", groups, x.shape[-2:-1], x.shape[-1], panel, element)

        def stage(name: str, length: Size, element: Callable[[Index, Index, Index], Expr]) -> Tensor:
            return compute([rows, groups, length], element, name=f"attention.{name}", in_bounds=True)

        def query(row: Index) -> Index:
            return index.minimum(row, as_index(queries) - 1)

        def query_element(row: Index, group: Index) -> Expr:
            return q[*unravel(group, batch), query(row), d]

        def score(row: Index, group: Index, column: Index) -> Expr:
            value = expr.rounded(products[row, group, column] * work.attrs["scale"])
            for x in mask:
                at = [*unravel(group, batch), query(row), column]
                value += x[broadcast_positions(x.shape, (*batch, queries, keys), at)]
            return expr.where(column < keys, value, -math.inf)

        def unless_nan(row: Index, group: Index, value: Expr) -> Expr:
            """One NaN in a row makes all of its softmax NaN."""
            is_number = expr.equal(total[row, group, 0], total[row, group, 0])
            return expr.where(is_number, value, 0) if work.attrs["zero_nans"] else value

        packed_k, packed_v = packed("keys", k, key_panel), packed("values", v, value_panel, 1 / headroom)
        products = panel_sums("attention.products", rows, query_element, packed_k, [d])
        scores = stage("scores", columns, score)
        top = stage("top", 1, lambda i, g, _: largest(scores[i, g, padded_j], padded_j))
        weights = stage("weights", columns, lambda i, g, c: exp_up_to_zero(scores[i, g, c] - top[i, g, 0]))
        total = stage("total", 1, lambda i, g, _: reduction.sum(weights[i, g, padded_j], over=padded_j))
        # The total is under 1 only with no keys.
        share = stage("share", 1, lambda i, g, _: unless_nan(i, g, headroom / expr.extreme("max", total[i, g, 0], 1)))
        kept = weights
        if work.attrs["zero_nans"]:
            kept = stage("kept", columns, lambda i, g, c: unless_nan(i, g, weights[i, g, c]))
        blend = panel_sums("attention.blend", rows, lambda i, g: kept[i, g, j], packed_v, [j])

        def result(*at: Index) -> Expr:
            group = ravel(at[:-2], batch)
            return blend[at[-2], group, at[-1]] * share[at[-2], group, 0]

        return compute([*batch, queries, width], result, name="attention", in_bounds=True)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        lanes = work.target.lanes(work.inputs[0].dtype)
        *groups, row, column = s.loops(s.output)
        block, tile, row = s.split(row, [None, config["row_tiles"], config["rows"]])
        panel, vector, lane = s.split(column, [None, config["value_vectors"], lanes])
        s.reorder(panel, row)
        task = s.fuse(*groups, block)
        s.parallel(task)
        expand(s, row, vector, lane)
        register_tile(s, "attention.blend", panel, lanes)

        if work.attrs["zero_nans"]:
            vectorize_by(s, s.compute_at("attention.kept", tile)[-1], lanes)
        s.compute_at("attention.share", tile)
        s.compute_at("attention.total", tile)
        vectorize_by(s, s.compute_at("attention.weights", tile)[-1], lanes)
        s.compute_at("attention.top", tile)
        row, group, column = s.compute_at("attention.scores", tile)
        panel, vector, lane = s.split(column, [None, config["key_vectors"], lanes])
        s.reorder(group, panel, row)
        expand(s, row, vector, lane)
        register_tile(s, "attention.products", panel, lanes)
        for name in ("attention.total", "attention.top"):
            fold_lanes(s, s.block(name), lanes, 1)
        for name in ("attention.keys", "attention.values"):
            vectorize_copy(s, s.block(name), s.compute_at(name, task), lanes)


def _power_of_two_above(count: Size, dtype: DType) -> Expr:
    """It is at most four times the count, and scaling by it rounds nothing."""
    bits = expr.make("bitcast", DType.INT32, as_index(2 * count + 1).astype(DType.FLOAT32))
    return expr.make("bitcast", DType.FLOAT32, bits & 0x7F800000).astype(dtype)
