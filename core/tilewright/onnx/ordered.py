"""Converters for the operators that scan, sort or scatter."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.ir import expr
from tilewright.ir.compute import compute, require, require_shape
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, volume
from tilewright.ir.tensor import Tensor, size_from
from tilewright.onnx.lists import read_integers, read_sizes
from tilewright.onnx.node import Node, converts
from tilewright.onnx.subgraphs import known_value
from tilewright.ops.definition import normalise_axis


@converts("CumSum", "CumProd")
def _scan(node: Node) -> Tensor:
    axes = read_integers(node, "axis", 1)
    if len(axes) != 1:
        raise Error(f"its axis must be one integer, not {axes}")
    scan = ops.cumsum if node.op_type == "CumSum" else ops.cumprod
    return scan(node[0], axes[0], **{flag: node.attribute(flag, bool, False) for flag in ("exclusive", "reverse")})


@converts("LogCumSumExp")
def _log_cumsum_exp(node: Node) -> Tensor:
    return ops.log_cumsum_exp(node[0], node.attribute("axis", int, 0))


@converts("TopK")
def _top_k(node: Node) -> tuple[Tensor, ...]:
    k = node.attribute("k", int) if node.opset < 10 else _count(node[1])
    node.ignore("sorted")  # Unsorted, any order will do.
    return ops.top_k(node[0], k, node.attribute("axis", int, -1), largest=node.attribute("largest", bool, True))


def _count(k: Tensor) -> Size:
    """The k of a TopK as a size. If it comes from data, each run reads it, so one compile serves every k."""
    if volume(k.shape) != 1 or k.dtype is not DType.INT64:
        raise Error(f"its k must be one int64, not {k}")
    try:
        return sizes_in(k)[0]
    except DependsOnData:
        return size_from(compute([], lambda: k[[0] * k.ndim], name="k"), f"TopK: its k, '{k.name}', is negative")


@converts("Unique")
def _unique(node: Node) -> tuple[Tensor, ...]:
    return ops.unique(node[0], node.attribute("axis", int, None), by_value=node.attribute("sorted", bool, True))


@converts("Compress")
def _compress(node: Node) -> Tensor:
    x = node[0]
    condition = node[1]
    axis = node.attribute("axis", int, None)
    if condition.ndim != 1 or condition.dtype is not DType.BOOL:
        raise Error(f"its condition must be a vector of bools, not {condition}")
    if axis is None:
        x = _flat(x)
    along = normalise_axis("compress", axis or 0, x.ndim)
    within = ops.slice(condition, [0], [x.shape[along]])  # ONNX Runtime ignores what lies past the end of the axis.
    return ops.take(x, _flat(ops.argwhere(within)), along)


@converts("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Tensor:
    most, overlap, score = map(node.optional, (2, 3, 4))
    centred = node.choice("center_point_box", 0, 1)
    limit: Tensor | int
    if most is not None and most.dtype.is_integer and most.is_constant and volume(most.shape) == 1:
        limit = known_value(most) or 0  # The room for the kept boxes is then no larger than this.
    else:
        limit = most or 0
    return ops.non_max_suppression(node[0], node[1], limit, overlap or 0.0, score, centred=bool(centred))


@converts("Scatter", "ScatterElements")
def _scatter_elements(node: Node) -> Tensor:
    return ops.scatter_along_axis(node[0], node[1], node[2], node.attribute("axis", int, 0), reduction=_reduction(node))


@converts("ScatterND")
def _scatter_nd(node: Node) -> Tensor:
    return ops.scatter_nd(node[0], node[1], node[2], reduction=_reduction(node))


def _reduction(node: Node) -> str | None:
    reduction = node.choice("reduction", "none", "add", "mul", "min", "max", "mean")
    return None if reduction == "none" else reduction


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Tensor:
    cache = node[0]
    update = node[1]
    starts = node.optional(2)
    axis = normalise_axis("the sequence", node.attribute("axis", int, -2), cache.ndim)
    is_circular = node.choice("mode", "linear", "circular") == "circular"
    room = cache.shape[axis]
    if axis == 0 or update.ndim != cache.ndim or (starts is not None and not starts.dtype.is_integer):
        raise Error(
            "its axis cannot be the batch's, its update needs the cache's rank, and its indices must be integers"
        )
    length = update.shape[axis]
    checks = require_shape(update.shape, [*cache.shape[:axis], length, *cache.shape[axis + 1 :]], "its update")
    checks += [require(as_index(length) <= room, f"an update of {length} steps does not fit a cache of {room}")]
    checks += require_shape(starts.shape, cache.shape[:1], "its write indices") if starts else []

    def position(*at: Index) -> Expr:
        start = expr.as_expr(0) if starts is None else starts[at[0]].astype(DType.INT64)
        if not is_circular:
            return expr.where(start < 0, room, start + at[axis])
        place = start - start / room * room + at[axis]
        return expr.where(place < room, place, place - room)

    positions = compute(update.shape, position, name="positions", checks=checks, in_bounds=True)
    return ops.scatter_along_axis(cache, positions, update, axis)


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Tensor:
    x = node[0]
    indices = node[1]
    rank = node[0].ndim - 2
    window = node.attribute("kernel_shape", list[int])
    strides = node.attribute("strides", list[int], [1] * rank)
    pads = node.attribute("pads", list[int], [0] * 2 * rank)
    is_in_range = all(size > 0 for size in (*window, *strides)) and all(width >= 0 for width in pads)
    if (len(window), len(strides), len(pads)) != (rank, rank, 2 * rank) or not is_in_range:
        raise Error(f"kernel_shape {window}, strides {strides} and pads {pads} do not suit an input of {list(x.shape)}")
    spans = zip(x.shape[2:], strides, window, pads, pads[rank:], strict=False)
    sides = [(size - 1) * step + cells - before - after for size, step, cells, before, after in spans]
    shape = read_sizes(node, "output_shape", 2) or [*x.shape[:2], *sides]
    if len(shape) != x.ndim or any(as_index(size).hi < 0 for size in shape) or indices.dtype is not DType.INT64:
        raise Error(f"it needs int64 indices and {x.ndim} sizes that are not negative, not {indices} and {shape}")

    def place(*at: Index) -> Expr:
        """The element to scatter to. A negative index is an error here, so it is moved out of range."""
        return expr.where(indices[at] < 0, volume(shape), indices[at])

    places = compute(x.shape, place, checks=require_shape(indices.shape, x.shape, "its indices"), in_bounds=True)
    zeros = compute(shape, lambda *_: expr.const(0, x.dtype), name="zeros")
    return ops.reshape(ops.scatter_along_axis(_flat(zeros), _flat(places), _flat(x)), shape)


def _flat(x: Tensor) -> Tensor:
    return ops.reshape(x, [volume(x.shape)])
