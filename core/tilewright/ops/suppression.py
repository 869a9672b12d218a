"""Non-maximum suppression."""

from tilewright.errors import Error
from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute, require_equal
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, as_index, ceil_div, volume
from tilewright.ir.serial import Steps
from tilewright.ir.tensor import Tensor, size_from
from tilewright.ops.definition import operator
from tilewright.ops.heaps import Heap, by_key, sort_key

_OP = "non_max_suppression"
_CHUNK = 32
"""A box is compared with so many of the kept ones at once."""


def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | int,
    iou_threshold: Tensor | float,
    score_threshold: Tensor | float | None = None,
    *,
    centred: bool = False,
) -> Tensor:
    """An int64 row of (image, class, box) for each box that is kept, of boxes (B, N, 4) with scores (B, C, N).

    Each class of each image keeps up to `most` of those that score over `score_threshold`, best first. It skips any
    whose intersection over union with a kept one is over `iou_threshold`. A box is two opposite corners, or if
    `centred` its centre and its size.
    """
    chosen = _choose(boxes, scores, most, iou_threshold, score_threshold, centred)
    (images, classes, length) = scores.shape
    s = Steps(_OP, in_bounds=True)
    b, c = reduction.reduce_axis(images), reduction.reduce_axis(classes)
    total = compute([], lambda: reduction.sum(chosen[b, c, length], over=[b, c]), name="boxes")
    rows = s.filled([size_from(total), 3], 0)
    row = s.scalar(0, "row")
    with s.loops([images, classes]) as at, s.loop(length, until=lambda i: i >= chosen[*at, length]) as i:
        rows[row.value, 0], rows[row.value, 1], rows[row.value, 2] = *at, chosen[*at, length - 1 - i]
        row.value += 1
    return s.result(rows)


@operator(_OP)
def _choose(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | int,
    iou_threshold: Tensor | float,
    score_threshold: Tensor | float | None,
    centred: bool,
) -> Tensor:
    """Choose the boxes, as a tensor of (B, C, N + 1).

    The last element of a row is the number of boxes that are kept. Their positions come before it, backwards.
    """
    message = f"{_OP}: it takes float boxes (B, N, 4) and scores (B, C, N), got {boxes} and {scores}"
    if (boxes.ndim, scores.ndim) != (3, 3) or not (boxes.dtype.is_float and scores.dtype.is_float):
        raise Error(message)
    (images, classes, length) = scores.shape
    s = Steps(_OP, in_bounds=True)
    checks = [require_equal(a, b, message) for a, b in zip(boxes.shape, (images, length, 4), strict=True)]
    edges = compute([images, length], lambda b, i: _edges(boxes, b, i, centred), name="edges", in_bounds=True)
    slots = s.filled([images, classes, length + 1], 0, "heap")
    room = as_index(length) if isinstance(most, Tensor) else index.minimum(length, max(most, 0))
    kept_shape = [images, classes, ceil_div(room, _CHUNK), _CHUNK]
    kept_edges = [s.filled(kept_shape, expr.const(0, edge.dtype), "kept") for edge in edges]
    hits = s.filled([images, classes, _CHUNK], False, "hits")
    with s.loops([images, classes]) as row:
        heap = Heap(s, slots, row, 2, by_key(lambda i: sort_key(scores[*row, i]), descending=True))
        waiting = s.scalar(0, "waiting")
        kept = s.scalar(0, "kept")
        wide = scores.dtype.widened
        with s.loop(length) as i:
            score = scores[*row, i].astype(wide)
            with s.when(expr.TRUE if score_threshold is None else score > _number(score_threshold, wide)):
                heap[waiting.value] = i
                waiting.value += 1
        heap.build(waiting.value)
        with s.loop(length, until=(waiting.value < 1) | (kept.value >= _number(most, DType.INT64))):
            best = s.scalar(heap[0], "best")
            waiting.value -= 1
            heap.sink(heap[waiting.value], waiting.value)
            box = [s.scalar(edge[row[0], best.value], "edge").value for edge in edges]
            limit = s.scalar(_number(iou_threshold, box[0].dtype), "limit").value
            with s.loop(_CHUNK, "other") as other:
                hits[*row, other] = False
            # The places that no kept box has filled yet hold empty boxes, which overlap nothing.
            with (
                s.loop(kept_shape[2], "chunk", until=lambda i: kept.value <= i * _CHUNK) as chunk,
                s.loop(_CHUNK, "other") as other,
            ):
                hits[*row, other] |= _overlaps([edge[*row, chunk, other] for edge in kept_edges], box, limit)
            is_hidden = s.scalar(False, "is_hidden")
            with s.loop(_CHUNK, "other") as other:
                is_hidden.value |= hits[*row, other]
            with s.when(~is_hidden.value):
                for edge, value in zip(kept_edges, box, strict=True):
                    edge[*row, kept.value / _CHUNK, kept.value & _CHUNK - 1] = value
                kept.value += 1
                heap[length - kept.value] = best.value  # The heap has shrunk past this slot.
        heap[length] = kept.value
    return s.result(slots, checks=checks)


def _number(value: Tensor | float, dtype: DType) -> Expr:
    if not isinstance(value, Tensor):
        return expr.const(value, dtype)
    if volume(value.shape) != 1:
        raise Error(f"{_OP}: a limit or a threshold must have one element, got {value}")
    return value[[0] * value.ndim].astype(dtype)


def _edges(boxes: Tensor, image: Index, box: Index, centred: bool) -> tuple[Expr, ...]:
    """A box as its low corner, its high corner and its area."""
    a, b, c, d = (boxes[image, box, n].astype(boxes.dtype.widened) for n in range(4))
    if centred:
        corners = [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    else:
        corners = [expr.extreme(op, *pair) for op in ("min", "max") for pair in ((a, c), (b, d))]
    return (*corners, (corners[2] - corners[0]) * (corners[3] - corners[1]))


def _overlaps(a: list[Expr], b: list[Expr], limit: Expr) -> Expr:
    height, width = (expr.extreme("min", a[n + 2], b[n + 2]) - expr.extreme("max", a[n], b[n]) for n in range(2))
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (a[4] + b[4] - shared) > limit)
