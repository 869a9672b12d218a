"""Attention a few query rows at a time, so that the scores never leave the L1 cache.

    for each task, in parallel:       a head's block of row tiles
        pack the keys and the values into panels
        for each row tile:
            scores = q @ keys, with whatever the model does to each: a scale, masks, a bias, a softcap
            exponentials = exp(scores - their row's largest)
            output = exponentials @ values / their row's sum

If the model also edits the softmax's result, the division comes before that, and not after the second product.
Rows are padded to whole tiles and the products to whole panels, so the sums have no tails.
"""

import math
from collections.abc import Callable, Sequence

from tilewright.backends.cpu.templates.copies import vectorize_copy
from tilewright.backends.cpu.templates.panels import pack_panels, panel_sums, register_tile
from tilewright.backends.cpu.templates.rows import fold_lanes
from tilewright.backends.cpu.templates.tiles import TASKS_PER_THREAD, balanced_tile, has_many_threads, vectorize_by
from tilewright.backends.nests import unroll_and_vectorize
from tilewright.backends.sizes import even_tile, round_up
from tilewright.dispatch.knobs import Choice, Config, Count, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Variant, Workload
from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, Size, as_index, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor, placeholder
from tilewright.lower.functions import exp_up_to_zero
from tilewright.ops.attention import Attention
from tilewright.ops.normalisation import largest
from tilewright.schedule import Schedule
from tilewright.target import Target

_ROWS = 6
_DEEPEST_EDIT = 60
"""Leaves room in an expression's depth for what the template adds to it."""


class Fused(Template, op="attention", target="cpu", name="fused"):
    """Memory grows with the number of keys, and not with its square. It takes `flex_attention` too."""

    reads_moved = True

    def check(self, work: Workload) -> None:
        parts = Attention(work.call, work.inputs)
        if parts.scores.shape[-2:] != parts.products.shape[-2:] or volume(parts.first.batch) != volume(
            parts.second.batch
        ):
            raise Decline("the mask or the values may have more rows, columns or batches than the scores")
        if any(work.constant[:3]) or 0 in (*parts.first.shape, parts.first.depth, parts.second.columns):
            raise Decline("it takes only operands that are neither constant nor empty")
        anywhere = [ZERO] * parts.scores.ndim, [ZERO] * parts.weights.ndim
        number = placeholder([], parts.first.dtype)[()]
        if max(parts.score(number, anywhere[0]).depth, parts.weight(number, anywhere[1]).depth) > _DEEPEST_EDIT:
            raise Decline("the steps around its softmax are too many for one expression")

    def knobs(self, work: Workload) -> Knobs:
        parts = Attention(work.call, work.inputs)
        target = work.target
        most_vectors = (target.vector_registers - 1) // (_ROWS + 1)

        def vectors(columns: Size) -> int:
            return even_tile(math.ceil(typical(columns) / target.lanes(parts.first.dtype)), most_vectors)

        return {
            "rows": Choice(1, 2, 4, 6, 8, default=1 if parts.first.rows == 1 else _ROWS),
            "key_vectors": Choice(1, 2, 4, default=vectors(parts.first.columns)),
            "value_vectors": Choice(1, 2, 4, default=vectors(parts.second.columns)),
            "row_tiles": Count(1, 4, 16, 128, default=_tiles_in_a_task(parts, target)),
        }

    def variants(self, work: Workload, config: Config) -> Sequence[Variant]:
        """A decoder's step has a single query. It is told by its keys, whose number is not that of the queries."""
        first = Attention(work.call, work.inputs).first
        may_decode = not isinstance(first.rows, int) and first.rows != first.columns
        return [Variant(first.rows, 1, {"rows": 1})] if may_decode else []

    def compute(self, work: Workload, config: Config) -> Stages:
        parts = Attention(work.call, work.inputs)
        first = parts.first
        second = parts.second
        dtype = parts.first.dtype
        lanes = work.target.lanes(dtype)
        groups = volume(second.batch)
        keys = first.columns
        rows = round_up(first.rows, config["rows"] * config["row_tiles"])
        columns = round_up(keys, lanes)
        d = reduction.reduce_axis(first.depth, "d")
        j = reduction.reduce_axis(keys, "j")
        padded_j = reduction.reduce_axis(columns, "j")
        edits_weights = parts.weights is not parts.probabilities
        # A blend that is divided by the sum only afterwards would overflow for values near the limit.
        headroom = expr.const(1, dtype) if edits_weights else _power_of_two_above(keys, dtype)

        def stage(name: str, length: Size, element: Callable[[Index, Index, Index], Expr]) -> Tensor:
            return compute([rows, groups, length], element, name=f"attention.{name}", in_bounds=True)

        def query_of(row: Index) -> Index:
            """The rows that pad a tile repeat the last query."""
            return index.minimum(row, as_index(first.rows) - 1)

        def place_in(x: Tensor, row: Index, group: Index, column: Index) -> list[Index]:
            return [*unravel(group, x.shape[:-2]), query_of(row), column]

        def query(row: Index, group: Index, k: Index) -> Expr:
            return parts.query(unravel(group, first.batch), query_of(row), k)

        def key(group: Index, at: Sequence[Index], column: Index) -> Expr:
            return parts.key(unravel(group, first.batch), at[0], column)

        def value(group: Index, at: Sequence[Index], column: Index) -> Expr:
            element = parts.value(unravel(group, second.batch), at[0], column)
            return element if edits_weights else element * (1 / headroom)

        def score(row: Index, group: Index, column: Index) -> Expr:
            edited = parts.score(products[row, group, column], place_in(parts.scores, row, group, column))
            return expr.where(column < keys, edited, -math.inf)

        def weight(row: Index, group: Index, column: Index) -> Expr:
            probability = expr.rounded(exponentials[row, group, column] * share[row, group, 0])
            return expr.where(column < keys, parts.weight(probability, place_in(parts.weights, row, group, column)), 0)

        def result(*at: Index) -> Expr:
            row = at[-2]
            group = ravel(at[:-2], second.batch)
            blended = blend[row, group, at[-1]]
            return (blended if edits_weights else blended * share[row, group, 0]).astype(parts.result.dtype)

        key_panel, value_panel = config["key_vectors"] * lanes, config["value_vectors"] * lanes
        packed_keys = pack_panels("attention.keys", groups, [first.depth], keys, key_panel, key)
        packed_values = pack_panels("attention.values", groups, [keys], second.columns, value_panel, value)
        # Queries that need any arithmetic are worked out once, and not for each panel of keys.
        queries = None if query(ZERO, ZERO, ZERO).op == "load" else stage("queries", first.depth, query)
        read_query = query if queries is None else lambda *at: queries[at]
        products = panel_sums("attention.products", rows, lambda i, g: read_query(i, g, d), packed_keys, [d])
        scores = stage("scores", columns, score)
        top = stage("top", 1, lambda i, g, _: largest(scores[i, g, padded_j], padded_j))
        exponentials = stage("exponentials", columns, lambda i, g, c: exp_up_to_zero(scores[i, g, c] - top[i, g, 0]))
        total = stage("total", 1, lambda i, g, _: reduction.sum(exponentials[i, g, padded_j], over=padded_j))
        # The total is under 1 only with no keys.
        share = stage("share", 1, lambda i, g, _: headroom / expr.extreme("max", total[i, g, 0], 1))
        weights = stage("weights", columns, weight) if edits_weights else None
        blend = panel_sums("attention.blend", rows, lambda i, g: (weights or exponentials)[i, g, j], packed_values, [j])
        return Stages(
            compute(parts.result.shape, result, name="attention", in_bounds=True),
            keys=packed_keys,
            values=packed_values,
            queries=queries,
            products=products,
            scores=scores,
            top=top,
            exponentials=exponentials,
            total=total,
            share=share,
            weights=weights,
            blend=blend,
        )

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        stages = work.stages
        lanes = work.target.lanes(stages.products.dtype)
        *groups, row, column = s.loops(s.output)
        block, tile, row = s.split(row, [None, config["row_tiles"], config["rows"]])
        panel, vector, lane = s.split(column, [None, config["value_vectors"], lanes])
        s.reorder(panel, row)
        task = s.fuse(*groups, block)
        s.parallel(task)
        unroll_and_vectorize(s, row, vector, lane)
        register_tile(s, stages.blend, panel, lanes)

        if stages.weights:
            vectorize_by(s, s.compute_at(stages.weights, tile)[-1], lanes)
        s.compute_at(stages.share, tile)
        s.compute_at(stages.total, tile)
        vectorize_by(s, s.compute_at(stages.exponentials, tile)[-1], lanes)
        s.compute_at(stages.top, tile)
        row, group, column = s.compute_at(stages.scores, tile)
        panel, vector, lane = s.split(column, [None, config["key_vectors"], lanes])
        s.reorder(group, panel, row)
        unroll_and_vectorize(s, row, vector, lane)
        register_tile(s, stages.products, panel, lanes)
        if stages.queries:
            vectorize_by(s, s.compute_at(stages.queries, tile)[-1], lanes)
        for reduced in (stages.total, stages.top):
            fold_lanes(s, s.block(reduced), lanes, 1)
        if config["rows"] == 1:  # Nothing is read twice, so only a panel of keys at a time is worth a copy.
            vectorize_copy(s, s.block(stages.keys), s.compute_at(stages.keys, panel), lanes)
            s.compute_inline(stages.values)
            return
        for packed in (stages.keys, stages.values):
            vectorize_copy(s, s.block(packed), s.compute_at(packed, task), lanes)


def _tiles_in_a_task(parts: Attention, target: Target) -> int:
    """A head is cut only if there are too few heads to go round.

    Each task packs all the keys and the values, which takes about as long as one row tile does.
    """
    heads = typical(volume(parts.second.batch), 1)
    rows = typical(parts.first.rows)
    cuts = math.ceil(TASKS_PER_THREAD * target.threads / heads)
    if cuts == 1:
        return 128
    tiles = max(rows // (_ROWS * cuts), 4)
    if not has_many_threads(target):
        return tiles
    return balanced_tile(math.ceil(rows / _ROWS), tiles * 3 // 2, target, copies=heads, overhead=1)


def _power_of_two_above(count: Size, dtype: DType) -> Expr:
    """It is at most four times the count, and scaling by it rounds nothing."""
    bits = expr.make("bitcast", DType.INT32, as_index(2 * count + 1).astype(DType.FLOAT32))
    return expr.make("bitcast", DType.FLOAT32, bits & 0x7F800000).astype(dtype)
