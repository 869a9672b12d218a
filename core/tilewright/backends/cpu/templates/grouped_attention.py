"""A decoder's attention, which reads its cache where it lies.

    for each task, in parallel:     a few tokens' queries for the heads of one group, and one piece of their keys
        find the chunks of keys that any of those tokens sees
        scores = queries @ those keys, masked by each token's span
        exponentials = exp(scores - their row's largest)
        blend = exponentials @ those values
    for each token and head: merge the pieces' blends, by their largest scores and their totals

The keys lie in tiles of positions, so each lane is one position and nothing is summed across lanes. The loops over
chunks end where the spans do, so a causal prompt skips its masked half, and a window skips all that is outside it.
The keys are cut into several pieces only if there would otherwise be too few tasks, as when one token is decoded.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.backends.cpu.templates.tiles import vectorize_by
from tilewright.backends.nests import unroll_and_vectorize
from tilewright.backends.sizes import even_tile, power_of_two
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Variant, Workload
from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, as_size, ceil_div, volume, vouched
from tilewright.ir.state_layout import CHUNK, TILE
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Loop
from tilewright.lower.functions import exp_up_to_zero
from tilewright.ops.grouped_attention import broadcast_element, capped, finite_top
from tilewright.ops.normalisation import largest
from tilewright.schedule import Schedule
from tilewright.target import Target

_FLOAT = DType.FLOAT32
_ENOUGH_TASKS_PER_THREAD = 8
_LEAST_CHUNKS_IN_A_PIECE = 2


class _Operands:
    """The inputs of a `tiled_attention`, and its sizes."""

    def __init__(self, work: Workload) -> None:
        arguments = work.call.definition.arguments(work.inputs)
        self.q: Tensor = arguments["q"]
        self.key_tiles: Tensor = arguments["key_tiles"]
        self.values: Tensor = arguments["values"]
        self.spans: Tensor = arguments["spans"]
        self.bias: Tensor | None = arguments["bias"]
        self.sinks: Tensor | None = arguments["sinks"]
        self.positions: Size = arguments["positions"]
        self.scale: float = arguments["scale"]
        self.softcap: float = arguments["softcap"]
        self.batch, self.tokens, self.heads, self.width = self.q.shape
        _, self.key_heads, _, self.value_width = self.values.shape
        self.group = as_index(as_index(self.heads) // self.key_heads).const


class _Row(NamedTuple):
    """The query that one row of a task holds."""

    entry: Index
    token: Index
    head: Index


class _Tasks:
    """How the work is cut. A task's rows are some tokens, each with some members of one group of heads."""

    def __init__(self, given: _Operands, config: Config, threads: int) -> None:
        self._given = given
        self._tokens: int = config["tokens"]
        self._members: int = config["members"]
        self.rows = self._tokens * self._members
        tiles = [given.key_heads, ceil_div(given.tokens, self._tokens), ceil_div(given.group, self._members)]
        all_chunks = ceil_div(given.positions, CHUNK)
        self.pieces = _pieces(volume([given.batch, *tiles]), tiles[0] * tiles[2], all_chunks, threads)
        self.chunks = ceil_div(all_chunks, self.pieces)
        """The most chunks of keys in one piece."""
        self._shape = [self.pieces, given.batch, *tiles]
        self.count = volume(self._shape)

    def piece(self, task: Index) -> Index:
        return unravel(task, self._shape)[0]

    def cache(self, task: Index) -> Sequence[Index]:
        """The entry of the batch and the head of keys that a task reads."""
        return unravel(task, self._shape)[1:3]

    def row(self, task: Index, row: Index) -> _Row:
        """The rows that pad a task repeat its last token, or its last member."""
        _, entry, key_head, block, part = unravel(task, self._shape)
        token = index.minimum(block * self._tokens + row // self._members, as_index(self._given.tokens) - 1)
        member = index.minimum(part * self._members + row % self._members, self._given.group - 1)
        return _Row(entry, token, key_head * self._given.group + member)

    def place(self, query: _Row, piece: Index) -> tuple[Index, Index]:
        """The task and the row that hold one piece of a query's result."""
        member = query.head % self._given.group
        at = [piece, query.entry, query.head // self._given.group, query.token // self._tokens, member // self._members]
        return ravel(at, self._shape), query.token % self._tokens * self._members + member % self._members


def _pieces(tasks: Size, tasks_of_one_token: Size, chunks: Size, threads: int) -> Size:
    """Into how many pieces to cut the keys: at most the fewest that give every thread as many tasks for one token."""
    balancing = threads // math.gcd(threads, as_index(tasks_of_one_token).const)
    wanted = ceil_div(_ENOUGH_TASKS_PER_THREAD * threads, index.maximum(tasks, 1))
    worthwhile = ceil_div(chunks, _LEAST_CHUNKS_IN_A_PIECE)
    return as_size(index.maximum(index.minimum(index.minimum(wanted, worthwhile), balancing), 1))


class Spans(Template, op="tiled_attention", target="cpu", name="spans"):
    """All the query heads of a group share one pass over the keys that their tokens see."""

    def check(self, work: Workload) -> None:
        given = _Operands(work)
        sizes = (given.heads, given.key_heads, given.width, given.value_width)
        if not all(isinstance(size, int) and size > 0 for size in sizes) or given.q.dtype.widened is not _FLOAT:
            raise Decline("it takes a fixed number of heads of a fixed width, and works in float32")
        if 0 in (given.batch, given.tokens, given.positions) or any(work.constant[:4]):
            raise Decline("it takes only operands that are neither constant nor empty")

    def knobs(self, work: Workload) -> Knobs:
        given = _Operands(work)
        defaults = _defaults(given, work.target, given.tokens)
        return {
            "tokens": Choice(1, 2, 4, 6, default=defaults["tokens"]),
            "members": Choice(1, 2, 4, default=defaults["members"]),
            "key_vectors": Choice(1, 2, 4, default=defaults["key_vectors"]),
            "value_vectors": Choice(1, 2, 4, default=defaults["value_vectors"]),
            "prefetch_chunks": Choice(0, 1, 2, 4, default=defaults["prefetch_chunks"]),
        }

    def variants(self, work: Workload, config: Config) -> Sequence[Variant]:
        given = _Operands(work)
        if isinstance(given.tokens, int) or config["tokens"] == 1:
            return []
        return [Variant(given.tokens, 1, _defaults(given, work.target, 1), recomputes=True)]

    def compute(self, work: Workload, config: Config) -> Stages:
        given = _Operands(work)
        tasks = _Tasks(given, config, work.target.threads)
        partial = _partial_results(given, tasks)
        return _merged(given, tasks, partial)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        lanes = work.target.lanes(_FLOAT)
        _schedule_merge(s, work.stages, lanes)
        _schedule_tasks(s, work, config, lanes)


def _defaults(given: _Operands, target: Target, tokens: Size) -> dict[str, int]:
    """Three quarters of the registers hold sums. Many rows come first, since they share each read of the cache.

    A task of one token does little arithmetic for each key, so it prefetches the next chunk.
    """
    lanes = target.lanes(_FLOAT)
    sums = target.vector_registers * 3 // 4
    most_rows = sums // max(2, TILE // lanes if target.vector_registers > 16 else 2)
    members = even_tile(given.group, most_rows)
    tile_tokens = even_tile(tokens, most_rows // members) if isinstance(tokens, int) else most_rows // members
    vectors = sums // (members * tile_tokens)
    return {
        "tokens": tile_tokens,
        "members": members,
        "key_vectors": min(power_of_two(vectors), CHUNK // lanes),
        "value_vectors": even_tile(ceil_div(given.value_width, lanes), vectors),
        "prefetch_chunks": 1 if tile_tokens == 1 else 0,
    }


def _stage(name: str, shape: Sequence[Size], element: Callable[..., Expr]) -> Tensor:
    return compute(shape, element, name=f"attention.{name}", in_bounds=True)


def _reach(given: _Operands, tasks: _Tasks) -> Stages:
    """The span of each row; and for each task, its first chunk and how many keys it reads from there."""
    row = reduction.reduce_axis(tasks.rows, "row")

    def bound(task: Index, row: Index, side: Index) -> Expr:
        entry, token, _ = tasks.row(task, row)
        value = broadcast_element(given.spans, [given.batch, given.tokens, 2], [entry, token, side])
        return expr.extreme("max", expr.extreme("min", value, as_index(given.positions).astype(value.dtype)), 0)

    def reach(task: Index, which: Index) -> Expr:
        first_chunk = lowest[task].astype(DType.INT64) / CHUNK
        keys = expr.extreme("max", highest[task].astype(DType.INT64) - first_chunk * CHUNK, 0)
        chunks = (keys + (tasks.pieces * CHUNK - 1)) / as_index(tasks.pieces * CHUNK).astype(DType.INT64)
        skipped = expr.extreme("min", chunks * tasks.piece(task), keys / CHUNK)
        is_past_end = chunks * tasks.piece(task) > skipped
        length = expr.where(is_past_end, 0, expr.extreme("min", chunks * CHUNK, keys - skipped * CHUNK))
        return expr.where(which < 1, first_chunk + skipped, length)

    bounds = _stage("bounds", [tasks.count, tasks.rows, 2], bound)
    lowest = _stage("lowest", [tasks.count], lambda task: reduction.min(bounds[task, row, 0], over=row))
    highest = _stage("highest", [tasks.count], lambda task: reduction.max(bounds[task, row, 1], over=row))
    return Stages(_stage("reach", [tasks.count, 2], reach), bounds=bounds, lowest=lowest, highest=highest)


def _partial_results(given: _Operands, tasks: _Tasks) -> Stages:
    """For each row of each task: its largest score, and the total and the blend of its exponentials."""
    reach = _reach(given, tasks)
    d = reduction.reduce_axis(given.width, "d")
    each_chunk = reduction.reduce_axis(tasks.chunks, "chunk")
    each_key = reduction.reduce_axis(CHUNK, "key")

    def first_key(task: Index, chunk: Index) -> Index:
        return (vouched(reach.result[task, 0], as_index(given.positions) // CHUNK + 1) + chunk) * CHUNK

    def is_read(task: Index, key: Index) -> Expr:
        return key < vouched(reach.result[task, 1], tasks.chunks * CHUNK + 1)

    def query(task: Index, row: Index, feature: Index) -> Expr:
        return given.q[*tasks.row(task, row), feature].astype(_FLOAT) * given.scale

    def product(task: Index, chunk: Index, row: Index, key: Index) -> Expr:
        position = first_key(task, chunk) + key
        element = given.key_tiles[*tasks.cache(task), position // TILE, d, position % TILE]
        return reduction.sum(queries[task, row, d] * element.astype(_FLOAT), over=d)

    def score(task: Index, chunk: Index, row: Index, key: Index) -> Expr:
        value = capped(products[task, chunk, row, key], given.softcap)
        if given.bias is not None:
            entry, token, head = tasks.row(task, row)
            position = first_key(task, chunk) + key
            shape = [given.batch, given.heads, given.tokens, given.positions]
            bias = broadcast_element(given.bias, shape, [entry, head, token, position])
            value += expr.where(position < given.positions, bias, 0).astype(_FLOAT)
        number = first_key(task, chunk).astype(DType.INT32) + key.astype(DType.INT32)
        is_seen = (number >= reach.bounds[task, row, 0]) & (number < reach.bounds[task, row, 1])
        return expr.where(is_seen, value, -math.inf)

    def over_chunks(task: Index, term: Expr, identity: float) -> Expr:
        return expr.where(is_read(task, each_chunk * CHUNK), term, identity)

    def top_score(task: Index, row: Index) -> Expr:
        return largest(over_chunks(task, scores[task, each_chunk, row, each_key], -math.inf), [each_chunk, each_key])

    def exponential(task: Index, chunk: Index, row: Index, key: Index) -> Expr:
        return exp_up_to_zero(scores[task, chunk, row, key] - finite_top(top[task, row]))

    def total_of(task: Index, row: Index) -> Expr:
        term = over_chunks(task, exponentials[task, each_chunk, row, each_key], 0)
        return reduction.sum(term, over=[each_chunk, each_key])

    def chunk_blend(task: Index, chunk: Index, row: Index, column: Index) -> Expr:
        value = given.values[*tasks.cache(task), first_key(task, chunk) + each_key, column].astype(_FLOAT)
        term = exponentials[task, chunk, row, each_key] * value
        # The values after the last one that is seen may be anything, and zero times that need not be zero.
        is_in_reach = is_read(task, chunk * CHUNK + each_key)
        return reduction.sum(expr.where(is_in_reach, term, 0), over=each_key)

    def blend_of(task: Index, row: Index, column: Index) -> Expr:
        return reduction.sum(over_chunks(task, chunk_blends[task, each_chunk, row, column], 0), over=each_chunk)

    by_row = [tasks.count, tasks.rows]
    by_chunk = [tasks.count, tasks.chunks, tasks.rows]
    queries = _stage("queries", [*by_row, given.width], query)
    products = _stage("products", [*by_chunk, CHUNK], product)
    scores = _stage("scores", [*by_chunk, CHUNK], score)
    top = _stage("top", by_row, top_score)
    exponentials = _stage("exponentials", [*by_chunk, CHUNK], exponential)
    total = _stage("total", by_row, total_of)
    chunk_blends = _stage("chunk_blends", [*by_chunk, given.value_width], chunk_blend)
    return Stages(
        _stage("blend", [*by_row, given.value_width], blend_of),
        reach=reach,
        queries=queries,
        products=products,
        scores=scores,
        top=top,
        exponentials=exponentials,
        total=total,
        chunk_blends=chunk_blends,
    )


def _merged(given: _Operands, tasks: _Tasks, partial: Stages) -> Stages:
    each_piece = reduction.reduce_axis(tasks.pieces, "piece")

    def sink(head: Index) -> Expr:
        return expr.const(-math.inf, _FLOAT) if given.sinks is None else given.sinks[head].astype(_FLOAT)

    def relative(score: Expr, query: _Row) -> Expr:
        top = highest[query] if given.sinks is None else expr.extreme("max", highest[query], sink(query.head))
        return exp_up_to_zero(score - finite_top(top))

    def weight(entry: Index, token: Index, head: Index, piece: Index) -> Expr:
        query = _Row(entry, token, head)
        return relative(partial.top[tasks.place(query, piece)], query)

    def highest_of(*at: Index) -> Expr:
        return largest(partial.top[tasks.place(_Row(*at), each_piece)], each_piece)

    def total_of(*at: Index) -> Expr:
        total = partial.total[tasks.place(_Row(*at), each_piece)]
        return reduction.sum(weights[*at, each_piece] * total, over=each_piece)

    def share_of(*at: Index) -> Expr:
        whole = total[at] if given.sinks is None else total[at] + relative(sink(at[2]), _Row(*at))
        return 1 / expr.extreme("max", whole, 1)  # It is under 1 only if nothing has any weight.

    def blend_of(*at: Index) -> Expr:
        blend = partial.result[*tasks.place(_Row(*at[:3]), each_piece), at[3]]
        return reduction.sum(weights[*at[:3], each_piece] * blend, over=each_piece)

    by_query = [given.batch, given.tokens, given.heads]
    highest = _stage("merge.highest", by_query, highest_of)
    weights = _stage("merge.weights", [*by_query, tasks.pieces], weight)
    total = _stage("merge.total", by_query, total_of)
    share = _stage("merge.share", by_query, share_of)
    blend = _stage("merge.blend", [*by_query, given.value_width], blend_of)
    result = _stage("result", blend.shape, lambda *at: (blend[at] * share[at[:3]]).astype(given.q.dtype))
    return Stages(result, partial=partial, highest=highest, weights=weights, total=total, share=share, blend=blend)


def _schedule_tasks(s: Schedule, work: Workload, config: Config, lanes: int) -> None:
    given = _Operands(work)
    partial = work.stages.partial
    blend = partial.result
    for stage in (blend, partial.chunk_blends, partial.total, partial.exponentials, partial.top, partial.scores):
        s.shorten(stage)
    s.shorten(partial.products)
    first = s.block(partial.reach.bounds)
    last = max(s.block(blend), s.block(partial.total), key=s.blocks.index)
    first = min(first, s.block(partial.queries), key=s.blocks.index)
    (task,) = s.tile_nests(first, last, [1, None, None])
    s.parallel(task)

    *_, row, column, chunk = s.loops(blend)
    panel, vector, lane = s.split(column, [None, config["value_vectors"], lanes])
    s.reorder(chunk, panel, row)
    unroll_and_vectorize(s, row, vector, lane)
    reading = [(given.values, chunk, _sum_in_registers(s, partial.chunk_blends, panel, lanes))]

    *_, chunk, row, key = s.loops(partial.scores)
    panel, vector, lane = s.split(key, [None, config["key_vectors"], lanes])
    s.reorder(panel, row)
    unroll_and_vectorize(s, row, vector, lane)
    reading.append((given.key_tiles, chunk, _sum_in_registers(s, partial.products, panel, lanes)))
    for cache, chunks, depth in reading:
        if config["prefetch_chunks"] and cache in s.tree.inputs:
            s.prefetch(cache, chunks, config["prefetch_chunks"], spread=depth)

    unroll_and_vectorize(s, *s.split(s.loops(partial.exponentials)[-1], [None, lanes]))
    vectorize_by(s, s.loops(partial.queries)[-1], lanes)
    for reduced in (partial.total, partial.top):
        _fold_chunks(s, reduced, lanes)


def _sum_in_registers(s: Schedule, sums: Tensor, at: Loop, lanes: int) -> Loop:
    """Sum one chunk's tile of rows and columns in registers, and return the loop of the sum."""
    *_, row, column, depth = s.compute_at(sums, at)
    vector, lane = s.split(column, [None, lanes])
    s.reorder(depth, row, vector, lane)
    unroll_and_vectorize(s, row, vector, lane)
    return depth


def _fold_chunks(s: Schedule, reduced: Tensor, lanes: int) -> None:
    """Reduce each row to one vector, and then that to ever shorter ones."""
    *_, row, chunk, key = s.loops(reduced)
    vector, lane = s.split(key, [None, lanes])
    s.reorder(chunk, vector, row, lane)
    s.rfactor(lane)
    unroll_and_vectorize(s, vector, row, lane)
    if lanes > 4:
        step, part = s.split(s.loops(reduced)[-1], [None, 4])
        s.rfactor(part)
        unroll_and_vectorize(s, step, part)
    s.unroll(s.loops(reduced)[-1])


def _schedule_merge(s: Schedule, stages: Stages, lanes: int) -> None:
    entry, token, head, column = s.loops(s.output)
    s.parallel(s.fuse(entry, token))
    vectorize_by(s, column, lanes)
    *_, column, piece = s.compute_at(stages.blend, head)
    s.reorder(piece, column)
    vectorize_by(s, column, lanes)
    for stage in (stages.share, stages.total, stages.weights, stages.highest):
        s.compute_at(stage, head)
